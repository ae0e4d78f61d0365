import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlx
from tests.adapters.helpers import KEY

SQUARE = np.array([[0, 0], [0, 0.5], [0.5, 0.5], [0.5, 0]])
SIZES = {"TSP": {"num_cities": 4}, "CVRP": {"num_nodes": 3}, "Knapsack": {"num_items": 2}}


def make_problem(problem, instance, **arguments):
    return rlx.make(f"jumanji:{problem}-v1", instance=instance, **SIZES[problem], **arguments)


@pytest.mark.parametrize(
    ("problem", "instance", "message"),
    [
        ("CVRP", {"demands": [0, 1, 2.5, 3]}, "demands[2] is 2.5, but must be an integer"),
        ("CVRP", {"demands": [0, 1, 31, 3]}, "demands[2] is 31, but must be from 0 to max_capa"),
        ("CVRP", {"demands": [0, -1, 2, 3]}, "demands[1] is -1"),
        ("CVRP", {"demands": [0, 2**32 + 1, 2, 3]}, "within the range of int32"),
        ("CVRP", {"demands": [4, 1, 2, 0]}, "node 0 is the depot"),
        ("CVRP", {"demands": [1, 2, 3]}, "num_nodes, which excludes the depot"),
        ("CVRP", {"capacity": 50}, "capacity is 50, but must be equal to max_capacity=30"),
        ("CVRP", {"coordinates": SQUARE - 1}, "coordinates range from -1 to -0.5"),
        ("CVRP", {"position": 2}, "field of a CVRP instance 'position'"),
        ("TSP", {"coordinates": SQUARE * 3400}, "from 0 to 1700, but TSP generates them in the"),
        ("TSP", {"coordinates": SQUARE * np.nan}, "coordinates[0, 0] is nan"),
        ("TSP", {"coordinates": SQUARE * 1j}, "coordinates must contain real numbers"),
        ("TSP", {"coordinates": SQUARE.astype(str)}, "coordinates must contain real numbers"),
        ("TSP", {"coordinates": [[0, 1], [1]]}, "coordinates must be an array"),
        ("TSP", {"coordinates": SQUARE[None]}, "pass a set of instances to --instances"),
        ("TSP", {"coords": SQUARE}, "did you mean 'coordinates'"),
        ("TSP", "cities.tsp", "a dict of arrays or a .npz file, not cities.tsp"),
        ("Knapsack", {"weights": [0.5, -0.5]}, "weights range from -0.5 to 0.5"),
        ("Knapsack", {"values": [60, 100]}, "values range from 60 to 100"),
        ("Knapsack", {"weights": [0.5, 1], "remaining_budget": 0.25}, "no item fits"),
    ],
)
def test_invalid_instance_error_names_field(problem, instance, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_problem(problem, instance)


@given(demands=st.lists(st.integers(-2, 70).map(lambda x: x / 2), min_size=3, max_size=3))
def test_cvrp_demands_are_served_exactly_or_rejected(demands):
    instance = {"coordinates": SQUARE, "demands": [0, *demands], "capacity": 30}
    if all(x in range(31) for x in demands):
        state = rlx.evaluate(make_problem("CVRP", instance), "nearest", KEY, 1).final_states
        assert state.demands[0].tolist() == [0, *demands] and state.visited_mask.all()
    else:
        with pytest.raises(ValueError, match="demands"):
            make_problem("CVRP", instance)


def test_knapsack_instance_overrides_budget():
    instance = {"weights": [0.5, 0.75], "values": [0.25, 1], "remaining_budget": 1}
    assert rlx.evaluate(make_problem("Knapsack", instance), "best-ratio", KEY, 1).returns == 1


def test_non_strict_instance_keeps_coordinate_units(caplog):
    env = make_problem("TSP", {"coordinates": SQUARE * 1000}, strict_instance=False)
    assert rlx.evaluate(env, "nearest", KEY, 1).returns == -2000
    assert "coordinates range from 0 to 500" in caplog.text


def test_traced_instance_is_accepted():
    def get_coordinates(points):
        return make_problem("TSP", {"coordinates": points}).reset(KEY)[0].coordinates

    np.testing.assert_array_equal(jax.jit(get_coordinates)(SQUARE), SQUARE)


def test_instance_is_read_from_npz_file(tmp_path):
    np.savez(path := tmp_path / "cities.npz", coordinates=SQUARE)
    assert rlx.evaluate(make_problem("TSP", path), "nearest", KEY, 1).returns == -2
    np.savez(path, coordinates=SQUARE + 1)
    with pytest.raises(ValueError, match=r"cities\.npz: coordinates range"):
        make_problem("TSP", str(path))


def test_unsupported_problem_rejects_instance_argument():
    with pytest.raises(ValueError, match="Snake has no argument instance"):
        rlx.make("jumanji:Snake-v1", instance={"body": SQUARE})
