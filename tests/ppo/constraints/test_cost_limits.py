import jax
import numpy as np
import pytest

import rlx
from benchmarks.tasks.constrained_mdp import COSTS, ConstrainedMDP
from rlx.ppo.constraints.violation import compute_violation
from tests.ppo.constraints.problems import Combination, Throttle
from tests.ppo.probes import make_scripted_env

KEY = jax.random.key(0)


def train_on_mdp(fraction):
    env = ConstrainedMDP.from_seed(7, horizon=4)
    limits = env.choose_limits(fraction)
    cost_limits = dict(zip(COSTS, limits.tolist(), strict=True))
    ppo = rlx.PPO(env, **env.preset | {"total_steps": 2**18}, cost_limits=cost_limits)
    state, metrics = ppo.train(KEY)
    return env.compute_totals(ppo.policy(state)), env.solve_linear_program(limits), limits, metrics


@pytest.mark.presets
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("fraction", [0.2, 0.5])
def test_two_limits_reach_optimum_of_linear_program(fraction):
    totals, optimum, limits, _ = train_on_mdp(fraction)
    assert (totals[1:] <= 1.05 * limits).all()
    assert totals[0] >= 0.95 * optimum[0]


@pytest.mark.presets
@pytest.mark.usefixtures("optimized")
def test_slack_limits_keep_multipliers_at_zero():
    totals, optimum, _, metrics = train_on_mdp(1.5)
    assert totals[0] >= 0.98 * optimum[0]
    assert not metrics["cost_multiplier/fuel"][10:].any()


@pytest.mark.presets
@pytest.mark.usefixtures("optimized")
def test_limit_can_be_swept_by_vmap_with_recurrent_network():
    env, network = Throttle(), rlx.networks.Recurrent(8, (8,))

    def train_with_limit(limit):
        settings = env.preset | {"total_steps": 2**17, "network": network}
        return rlx.PPO(env, **settings, cost_limits={"fuel": limit}).train(KEY)[1]["episode_return"]

    limits = np.array([1.0, 3.0], np.float32)
    np.testing.assert_allclose(jax.vmap(train_with_limit)(limits)[:, -5:].mean(1), limits, rtol=0.1)


@pytest.mark.presets
@pytest.mark.usefixtures("optimized")
def test_cost_limit_is_not_met_by_failing_early():
    env = Combination(length=8)
    ppo = rlx.PPO(env, **env.preset | {"total_steps": 2**18}, cost_limits={"shortcuts": 2})
    result = rlx.evaluate(env, ppo.policy(ppo.train(KEY)[0]), KEY, 4000)
    assert result.feasible.mean() > 0.98
    assert result.counters["shortcuts"].mean() <= 1.05 * 2
    assert result.returns.mean() >= 1.05 * -14  # two shortcuts save 2 of the cost of 16


@pytest.mark.presets
@pytest.mark.usefixtures("optimized")
def test_cost_stays_near_limit_if_episodes_span_many_rollouts():
    env = Throttle(length=300)
    ppo = rlx.PPO(env, **env.preset | {"total_steps": 2**19}, cost_limits={"fuel": 60})
    costs = np.asarray(ppo.train(KEY)[1]["episode_fuel"])
    costs = costs[np.isfinite(costs)]
    np.testing.assert_allclose(costs[len(costs) // 2 :], 60, rtol=0.1)


def test_non_finite_cost_is_named_in_error():
    ppo = rlx.PPO(Throttle(np.nan), total_steps=1, num_envs=1, cost_limits={"fuel": 1})
    with pytest.raises(rlx.TrainingError, match="non-finite counter"):
        ppo.train(KEY)


@pytest.mark.parametrize(
    ("env", "limits", "message"),
    [
        (Throttle(), {"feul": 1}, "did you mean 'fuel'"),
        (Throttle(), {"fuel": float("nan")}, "finite number"),
        (Throttle(), {"fuel": "4"}, "finite number"),
        (Throttle(), 4.0, "must map counter names"),
        (make_scripted_env([1.0]), {"fuel": 1}, "has no counters"),
        (make_scripted_env([1.0], players=[0, 1]), {"fuel": 1}, "needs one player"),
    ],
)
def test_invalid_cost_limits_are_rejected(env, limits, message):
    with pytest.raises(ValueError, match=message):
        rlx.PPO(env, cost_limits=limits)


@pytest.mark.parametrize(
    ("rate", "cost", "limit", "expected"),
    [
        (1, 4.1, 4, 0),
        (1, 5, 4, 0.2),
        (1, 40, 4, 0.9),
        (0.9999, 0, 4, 0.01),
        (0.9, 1, 0, 0.6),
        (1, -9.6, -10, 0),
        (1, 0, -10, 0.5),
        (1, float("nan"), 1, 1),
    ],
)
def test_compute_violation_adds_infeasible_fraction_and_excess(rate, cost, limit, expected):
    assert compute_violation(rate, {"fuel": cost}, {"fuel": limit}) == expected
