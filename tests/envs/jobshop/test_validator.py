import pytest

from tests.envs.jobshop.validator import find_optimal_makespan, validate_schedule

SHOP = [[(0, 5), (1, 2)], [(0, 1), (1, 3)]]


def test_validate_schedule_accepts_optimal_schedule():
    validate_schedule(SHOP, [[1, 6], [0, 1]], 8)
    assert find_optimal_makespan(SHOP) == 8


@pytest.mark.parametrize(
    ("starts", "makespan", "violation"),
    [
        ([[1, 5], [0, 1]], 7, "order"),
        ([[1, 6], [-1, 1]], 8, "order"),
        ([[0, 6], [0, 1]], 8, "overlap"),
        ([[1, 6], [0, 4]], 8, "overlap"),
        ([[1, 6], [0, 1]], 7, "makespan"),
    ],
)
def test_validate_schedule_rejects_each_violation(starts, makespan, violation):
    with pytest.raises(AssertionError, match=violation):
        validate_schedule(SHOP, starts, makespan)
