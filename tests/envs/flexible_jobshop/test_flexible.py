import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlx
from rlx_envs.flexible_jobshop import read_instance
from rlx_envs.flexible_jobshop.rules import (
    compute_lower_bound,
    dispatch_operation,
    get_assignments,
    make_empty_schedule,
)
from rlx_envs.jobshop.rules import NEVER
from tests.envs.flexible_jobshop.validator import (
    format_shop,
    make_random_shop,
    validate_csv,
)
from tests.envs.jobshop.validator import find_optimal_flexible_makespan

KEY = jax.random.key(0)
SHOP = make_random_shop(0, 3, 3)
TEXT = format_shop(SHOP, 3)


@pytest.fixture(scope="module")
def write_instance(tmp_path_factory):
    def write_file(text):
        path = tmp_path_factory.mktemp("shop") / "shop.fjs"
        path.write_bytes(text.encode())
        return path

    return write_file


make_empty_schedule_jit = jax.jit(make_empty_schedule)
dispatch_operation_jit = jax.jit(dispatch_operation)


@jax.jit
def get_mask_and_bound(schedule):
    return get_assignments(schedule).legal, compute_lower_bound(schedule)


@settings(max_examples=12)
@given(seed=st.integers(0, 2**32))
def test_mask_permits_optimal_schedule_and_bound_is_valid(write_instance, seed):
    shop = make_random_shop(seed, 3, 2, max_operations=2)

    def find_best_makespan(schedule):
        legal, bound = jax.device_get(get_mask_and_bound(schedule))
        makespans = [
            find_best_makespan(dispatch_operation_jit(schedule, job, machine))
            for machine, job in np.argwhere(legal)
        ]
        assert bound <= min(makespans) if makespans else bound == schedule.makespan
        return min(makespans, default=bound)

    schedule = make_empty_schedule_jit(read_instance(write_instance(format_shop(shop, 2))))
    assert find_best_makespan(schedule) == find_optimal_flexible_makespan(shop, 2)


@pytest.mark.usefixtures("optimized")
@pytest.mark.presets
def test_policy_beats_mwkr_on_larger_instance(write_instance, tmp_path):
    small = {"jobs": 6, "machines": 4, "operations": 4}
    run = rlx.runs.train(
        "FlexibleJobShop", tmp_path / "run", env_args=small, total_steps=150_000, quiet=True
    )
    shop = make_random_shop(1, 12, 5, max_operations=7)
    run = rlx.runs.load(run.path, instance=write_instance(format_shop(shop, 5)))
    played = rlx.runs.play(run, tmp_path / "week", episodes=32)
    validate_csv(shop, tmp_path / "week.csv", -played.episode_return)
    assert {file.suffix for file in played.files} == {".csv", ".png", ".gif"}
    assert played.episode_return > rlx.evaluate(run.env, "MWKR", KEY, 1).returns[0]


def test_validate_csv_rejects_ineligible_machine(tmp_path):
    (tmp_path / "x.csv").write_text("job,operation,machine,start,end,duration\n0,0,1,0,4,4\n")
    validate_csv([[{0: 3, 1: 4}]], tmp_path / "x.csv", 4)
    with pytest.raises(AssertionError, match="machine"):
        validate_csv([[{0: 4}]], tmp_path / "x.csv", 4)


def test_env_passes_check_and_flags_illegal_action():
    env = rlx.make("FlexibleJobShop", jobs=4, machines=3, operations=3)
    assert min(rlx.check(env).lengths) >= 2

    @jax.jit
    def take_first_step(action):
        state, ts = env.step(KEY, env.reset(KEY)[0], action)
        return ts.info["illegal"], state.progress.sum()

    illegal, dispatched_count = take_first_step(np.array([0, 3]))
    assert illegal and dispatched_count == 1


@pytest.mark.parametrize(
    "text",
    [
        format_shop(SHOP, 3, base=0),
        "\ufeff" + TEXT.replace("\n", "\r\n\r\n").replace(" ", "\t"),
        "Week 12\n# by hand\n" + TEXT.replace(" 1.5", "") + "The end\n",
        TEXT.replace(" ", ";").replace("1.5", "1,5"),
        TEXT.replace(" ", ",").replace("\n", ",,\n"),
    ],
)
def test_read_instance_accepts_formatting_variants(write_instance, text):
    instance = read_instance(write_instance(text))
    chex.assert_trees_all_equal(instance, read_instance(write_instance(TEXT)))
    for j, job in enumerate(SHOP):
        for o in range(3):
            times = job[o] if o < len(job) else {}
            assert instance.duration[:, j, o].tolist() == [times.get(m, NEVER) for m in range(3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends without a line"),
        ("2 2\n1 1 1 5\n", "line 1: .* 2 jobs, but has 1 job lines"),
        ("1 2\n2 1 1 5 2 1 3\n", "line 2: .* within operation 2 of 2"),
        ("1 2\n1 1 1 5 7\n", "line 2: 1 extra numbers"),
        ("1 2\n1 1 3 5\n", "line 2: machine must be from 1 to 2, got 3"),
        ("1 2\n1 2 0 5 2 5\n", "machine must be from 0 to 1, got 2"),
        ("1 2\n1 0\n", "has no eligible machine"),
        ("1 2\n1 1 1 -5\n", "at least 0"),
        ("1 2\n1 1 1 99999999\n", "sum of durations must be at most"),
        ("1 9999999\n1 1 1 5\n", "exceed the limit"),
    ],
)
def test_read_instance_reports_line_of_malformed_input(write_instance, text, message):
    with pytest.raises(ValueError, match=message):
        read_instance(write_instance(text))
