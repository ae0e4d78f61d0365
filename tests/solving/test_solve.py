"""A simulated clock advances with each compiled call, so no test depends on the machine's speed."""

import itertools
import json
import signal
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import rlx
from rlx.cli import main
from rlx.episodes import start_episode
from rlx.solving import stepping
from rlx.solving.plans import Plan
from rlx.solving.sampler import PlanSampler
from tests.ppo.constraints.problems import PythonThrottle
from tests.ppo.probes import make_scripted_env
from tests.solving.problems import Centering, Dosing, HiddenTarget, Sequencing

CALL_SECONDS = 0.01
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock, advance = SimpleNamespace(now=0.0, interrupt_time=np.inf), stepping.advance_episodes

    def advance_with_delay(*args):
        clock.now += CALL_SECONDS
        if clock.now > clock.interrupt_time:
            clock.interrupt_time = np.inf
            signal.raise_signal(signal.SIGINT)
        return advance(*args)

    monkeypatch.setattr(stepping, "advance_episodes", advance_with_delay)
    for module in ("rlx.cli", "rlx.cli.solving", "rlx.solving.solver"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    yield clock
    signal.signal(signal.SIGINT, previous)


def make_untrained_policy(env, **settings):
    ppo = rlx.PPO(env, num_envs=4, **settings)
    return ppo.policy(ppo.init(KEY))


@pytest.fixture(scope="module")
def policy():
    return make_untrained_policy(Sequencing())


def enumerate_returns(env, key):
    """Return the return of every feasible order of the instance, in float64."""
    orders = np.array(list(itertools.permutations(range(7))))
    duration, weight, deadline = np.asarray(env.reset(key)[0][0], float).T[:, orders]
    ends = duration.cumsum(1)
    is_feasible = (ends <= deadline).all(1)
    return dict(
        zip(map(tuple, orders[is_feasible]), -(weight * ends).sum(1)[is_feasible], strict=True)
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("slack", [100.0, 0.3])
def test_solve_finds_optimum_of_enumeration_within_time_limit(policy, clock, slack, seed):
    env, key, reported = Sequencing(slack), jax.random.key(seed), []
    solution = rlx.solve(env, policy, key, 10, callback=reported.append)
    assert 9 <= clock.now <= 10.1
    returns = enumerate_returns(env, key)
    assert solution.feasible and not solution.interrupted
    assert solution.total_reward == pytest.approx(returns[tuple(solution.actions)], rel=1e-5)
    assert solution.total_reward == pytest.approx(max(returns.values()), rel=1e-5)
    assert not solution.final_state[1].any()
    improvements = [x.total_reward for x in reported if x.feasible]
    assert improvements == sorted(set(improvements)) and improvements[-1] == solution.total_reward


@pytest.mark.parametrize("method", ["sampling", "prefixes", "windows"])
def test_each_method_improves_on_first_batch(policy, method):
    first, solution = (rlx.solve(Sequencing(), policy, KEY, x, method=method) for x in (0, 3))
    assert solution.total_reward > first.total_reward


def test_window_is_followed_by_order_of_reference_plan(policy):
    env, order = Sequencing(), np.array([4, 2, 6, 0, 5, 1, 3], np.int32)
    sampler = PlanSampler(env, policy, start_episode(env, KEY), np.random.default_rng(0), 100)
    temperatures, reference = np.ones(sampler.batch_size), Plan((order,), 0.0, True)
    for prefix_length in (3, 1):
        end = prefix_length + 2
        (choices,) = sampler.sample_best_plan(reference, prefix_length, temperatures, 2).choices
        assert choices[:prefix_length].tolist() == order[:prefix_length].tolist()
        assert choices.tolist() != order.tolist()
        assert choices[end:].tolist() == [x for x in order if x not in choices[:end]]


def test_solve_accepts_vector_box():
    env = Centering()
    solution = rlx.solve(env, make_untrained_policy(env), KEY, 1)
    assert solution.total_reward == pytest.approx(-np.abs(solution.actions - 0.3).sum())
    assert solution.actions.shape == (1, 2) and solution.total_reward > -0.3


def test_solve_reports_instance_without_feasible_plan(policy):
    solution = rlx.solve(Sequencing(-0.05), policy, KEY, 1)
    assert not solution.feasible and not enumerate_returns(Sequencing(-0.05), KEY)


def test_solve_starts_from_partial_state(policy):
    env = Sequencing()
    state, ts = env.step(KEY, env.reset(KEY)[0], 3)
    solution = rlx.solve(env, policy, jax.random.key(1), 10, start=(state, ts))
    best = max(x for order, x in enumerate_returns(env, KEY).items() if order[0] == 3)
    assert len(solution.actions) == 6
    assert ts.reward + solution.total_reward == pytest.approx(best, rel=1e-5)


def test_solve_returns_best_plan_on_interrupt(policy, clock):
    clock.interrupt_time = 1
    solution = rlx.solve(Sequencing(), policy, KEY, 100)
    assert solution.interrupted and clock.now < 1.1
    expected = enumerate_returns(Sequencing(), KEY)[tuple(solution.actions)]
    assert solution.total_reward == pytest.approx(expected, rel=1e-5)


def test_solve_improves_long_mixed_plan_with_recurrent_policy():
    env = Dosing()
    policy = make_untrained_policy(env, network=rlx.networks.Recurrent(4, (4,)))
    first, solution = (rlx.solve(env, policy, KEY, seconds) for seconds in (0, 1))
    actions = solution.actions
    assert (
        actions["dose"].shape == (300,) and 0 <= actions["dose"].min() <= actions["dose"].max() <= 1
    )
    assert solution.total_reward == pytest.approx(actions["tank"] @ actions["dose"], rel=1e-4)
    assert solution.total_reward > first.total_reward


def test_solve_rejects_unsupported_problems(policy):
    cases = {
        "stochastic": (Sequencing(noise=0.1), policy, KEY),
        "hidden information": (HiddenTarget(), make_untrained_policy(HiddenTarget()), KEY),
        "one player": (make_scripted_env([1.0], players=[0, 1]), policy, KEY),
        "written in JAX": (rlx.adapters.adapt(PythonThrottle), policy, KEY),
        "seconds must": (Sequencing(), policy, KEY, float("nan")),
    }
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            rlx.solve(*arguments)
    with pytest.raises(rlx.TrainingError, match="had not ended after 3 steps"):
        rlx.solve(Sequencing(), policy, KEY, max_steps=3)


def test_command_exits_with_failure_if_no_plan_is_feasible(tmp_path, capsys):
    source = f"{Path(__file__).with_name('problems.py').resolve()}:Sequencing"
    rlx.runs.train(source, tmp_path, quiet=True)
    assert main(["solve", str(tmp_path), "--env-arg", "instance=-0.05", "--seconds", "1"]) == 1
    assert "INFEASIBLE" in capsys.readouterr().out


def test_command_solves_directory_of_shops(tmp_path, capsys, clock):
    options = {"total_steps": 32, "num_envs": 4, "rollout_length": 8, "quiet": True}
    run = rlx.runs.train(
        "JobShop", tmp_path / "run", env_args={"jobs": 3, "machines": 2}, **options
    )
    (shops := tmp_path / "shops").mkdir()
    # The optima are by Johnson's rule, and by the load of machine 0.
    (shops / "a.txt").write_text("3 2\n0 3 1 6\n0 5 1 2\n0 1 1 2\n")
    (shops / "b.txt").write_text("2 3\n0 4 1 1 2 1\n1 1 2 1 0 5\n")
    flags = ["--instance", str(shops), "--seconds", "2", "--out", str(tmp_path / "out"), "--json"]
    assert main(["solve", str(run.path), *flags]) == 0
    reports = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(x["total_reward"], x["feasible"]) for x in reports] == [(-12, True), (-9, True)]
    assert 3 <= clock.now <= 4
    for name, report in zip("ab", reports, strict=True):
        rows = np.loadtxt(tmp_path / f"out/{name}.csv", delimiter=",", skiprows=1, usecols=range(6))
        assert len(rows) == 6 and rows[:, 4].max() == -report["total_reward"]
        plan = json.loads((tmp_path / f"out/{name}.plan.json").read_text())
        assert plan["actions"] == report["actions"]
    padded = [rlx.make("JobShop", instance=x).pad_instance() for x in sorted(shops.iterdir())]
    assert jax.tree.structure(padded[0]) == jax.tree.structure(padded[1])

    clock.now, clock.interrupt_time = 0, 1
    assert main(["solve", str(run.path), *flags]) == 130
    assert json.loads(capsys.readouterr().out)["feasible"] and clock.now < 1.1


def test_command_solves_constrained_shop_with_size_dependent_policy(tmp_path, capsys, clock):
    (shop := tmp_path / "shop.csv").write_text(
        "job,operation,machine,duration,release\n0,0,0,3,\n0,1,1,2,\n1,0,1,4,10\n1,1,0,1,\n"
    )
    options = {"total_steps": 32, "num_envs": 4, "rollout_length": 8, "network": "mlp"}
    run = rlx.runs.train(
        "JobShop", tmp_path / "run", env_args={"instance": shop}, quiet=True, **options
    )
    assert main(["solve", str(run.path), "--seconds", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["total_reward"] == -15
    clock.now = 0
    assert main(["solve", str(run.path), "--seconds", "100", "--out", str(tmp_path / "shop")]) == 2
    assert "shop.csv exists" in capsys.readouterr().err and clock.now < 1
