"""Both job shops respect release dates, downtime and fixed operations."""

import csv

import chex
import jax
import numpy as np
import pytest
from PIL import Image

import rlx
from rlx_envs.jobshop import DISPATCH_RULES, follow_rule
from tests.envs.jobshop.constraint_validator import (
    Problem,
    find_optimal_makespan,
    format_table,
    get_end,
    make_random_problem,
    read_plan,
    validate_plan,
)

KEY = jax.random.key(0)
both_shops = pytest.mark.parametrize("name", ["JobShop", "FlexibleJobShop"])


def make_env(directory, name, problem):
    (path := directory / "shop.csv").write_text(format_table(problem))
    return rlx.make(name, instance=path).pad_instance()  # so that problems share programs


def summarize_step(env, state, ts):
    # Without the observation, the programs compile much faster.
    actions = {rule: act(KEY, None, ts.mask, state) for rule, act in env.named_players.items()}
    return state, ts.replace(obs=None), -env.potentials["lower_bound"](state), actions


reset_env = jax.jit(lambda env: summarize_step(env, *env.reset(KEY)))
step_env = jax.jit(lambda env, state, action: summarize_step(env, *env.step(KEY, state, action)))


def get_plan(state):
    start = np.asarray(state.start)
    machine = np.asarray(state.machine if hasattr(state, "machine") else state.instance.machine)
    return {(j, o): (machine[j, o], start[j, o]) for j, o in np.argwhere(start >= 0).tolist()}


def play_rule(env, rule):
    state, ts, _, actions = reset_env(env)
    while not ts.terminated:
        state, ts, _, actions = step_env(env, state, actions[rule])
        assert not ts.info["illegal"]
    return state


def search_legal_plans(env, problem, result):
    """Validate every legal completion and every bound. Return the minimum makespan."""
    state, ts, bound, _ = jax.device_get(result)
    if ts.terminated:
        assert bound == -ts.reward == validate_plan(problem, get_plan(state))
        return bound
    makespan = min(
        search_legal_plans(env, problem, step_env(env, result[0], action.squeeze()))
        for action in np.argwhere(ts.mask).astype(np.int32)
    )
    assert bound <= makespan
    return makespan


@both_shops
def test_mask_permits_only_valid_plans_including_optimal_one(tmp_path, name):
    for seed in range(12):
        problem = make_random_problem(seed, name == "FlexibleJobShop")
        env = make_env(tmp_path, name, problem)
        assert search_legal_plans(env, problem, reset_env(env)) == find_optimal_makespan(problem)


@both_shops
def test_mask_permits_only_valid_plans_with_zero_durations(tmp_path, name):
    for seed in range(6):
        problem = make_random_problem(seed, name == "FlexibleJobShop", min_duration=0)
        env = make_env(tmp_path, name, problem)
        search_legal_plans(env, problem, reset_env(env))


@both_shops
def test_lower_bound_includes_downtime_between_operations(tmp_path, name):
    env = make_env(tmp_path, name, Problem([[{0: 4}], [{0: 4}]], {}, {}, [(0, 4, 50)], 0))
    assert reset_env(env)[2] == 54


@pytest.mark.parametrize("rule", DISPATCH_RULES)
def test_follow_rule_matches_named_player_and_is_valid(tmp_path, rule):
    problem = make_random_problem(0, flexible=False)
    env = make_env(tmp_path, "JobShop", problem)
    schedule = follow_rule(env.instance, rule)
    assert validate_plan(problem, get_plan(schedule)) == schedule.makespan
    assert get_plan(schedule) == get_plan(play_rule(env, rule))


@both_shops
def test_write_result_writes_instance_table_for_replanning(tmp_path, name):
    problem = make_random_problem(0, name == "FlexibleJobShop")
    env = make_env(tmp_path, name, problem)
    schedule_path, chart_path, path = env.write_result(play_rule(env, "MWKR"), tmp_path / "plan")
    plan = read_plan(schedule_path)
    validate_plan(problem, plan)
    chex.assert_trees_all_equal(rlx.make(name, instance=path).pad_instance(), env)
    with Image.open(chart_path) as chart:
        assert dict(map(reversed, chart.getcolors(10_000)))[(119, 119, 119)] > 500  # downtime

    # The machine of an operation that has not started breaks down when it is due to start.
    now, machine = min((start, m) for i, (m, start) in plan.items() if i not in problem.fixed)
    fixed = {i: x for i, x in plan.items() if x[1] < now and get_end(problem, plan, *i) <= now}
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row["fixed_start"] = row["start"] if row["end"] and int(row["end"]) <= now else ""
        row["now"] = ""
    rows.append({"machine": machine, "down_from": now, "down_until": now + 40, "now": now})
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    downtime = [*problem.downtime, (machine, now, now + 40)]
    new_plan = get_plan(play_rule(rlx.make(name, instance=path).pad_instance(), "MWKR"))
    validate_plan(problem._replace(fixed=fixed, downtime=downtime, now=now), new_plan)
    assert new_plan != plan


@pytest.mark.parametrize(
    ("changes", "violation"),
    [
        ({"release": {(1, 0): 6}}, "release"),
        ({"fixed": {(1, 0): (0, 6)}}, "fixed"),
        ({"downtime": [(0, 6, 7)]}, "downtime"),
        ({"now": 1}, "now"),
        ({"jobs": [[{0: 6}], [{0: 2}]]}, "overlap"),
    ],
)
def test_validate_plan_rejects_each_violation(changes, violation):
    problem = Problem([[{0: 5}], [{0: 2}]], {}, {}, [(0, 7, 9)], 0)
    plan = {(0, 0): (0, 0), (1, 0): (0, 5)}
    assert validate_plan(problem, plan) == 7
    with pytest.raises(AssertionError, match=violation):
        validate_plan(problem._replace(**changes), plan)
