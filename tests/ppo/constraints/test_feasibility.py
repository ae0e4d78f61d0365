import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlx
from rlx.ppo.update import collect_samples, prepare_batch
from tests.ppo.constraints.problems import Combination, RareExpense
from tests.ppo.probes import ScriptedEnv, make_scripted_env

KEY = jax.random.key(0)


def train_and_evaluate(env):
    ppo = rlx.PPO(env, **env.preset | {"total_steps": 2**18})
    state, metrics = ppo.train(KEY)
    return rlx.evaluate(env, ppo.policy(state), KEY, 1000, greedy=True), metrics


@pytest.mark.presets
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("scale", [0.01, 1.0, 100.0])
def test_training_finds_cheapest_feasible_policy_at_any_reward_scale(scale):
    result, metrics = train_and_evaluate(Combination(scale))
    assert metrics["feasible_rate"][0] == 0
    assert result.feasible.all()
    np.testing.assert_allclose(result.returns, -24 * scale, rtol=1e-5)


@pytest.mark.presets
@pytest.mark.usefixtures("optimized")
def test_training_rejects_risk_that_would_halve_cost():
    result, _ = train_and_evaluate(Combination(risk=0.05))
    assert result.feasible.mean() >= 0.95


@pytest.mark.presets
@pytest.mark.usefixtures("optimized")
def test_training_minimizes_cost_if_some_episodes_cannot_be_feasible():
    result, _ = train_and_evaluate(Combination(unavoidable=0.3))
    assert result.feasible.mean() == pytest.approx(0.7, abs=0.05)
    assert result.returns.mean() > -30  # 24 is optimal, and feasible random play costs 36


@pytest.mark.presets
@pytest.mark.usefixtures("optimized")
def test_training_does_not_abandon_rare_expensive_instances():
    result, _ = train_and_evaluate(RareExpense())
    assert result.final_states.any() and result.feasible.all()


@jax.jit
def compute_first_rewards(ppo):
    state = ppo.init(KEY)
    rollout = collect_samples(ppo, state)[2]
    rewards, _, batch = prepare_batch(ppo, state, rollout)
    return rollout, rewards.task[..., 0], batch.advantage


@given(st.floats(-6, 6), st.sampled_from([-1, 1]))
def test_penalty_ranks_feasible_above_late_above_early_failure(exponent, sign):
    ppo = rlx.PPO(Combination(sign * 10**exponent, length=4), num_envs=256, rollout_length=4)
    rollout, rewards, advantages = jax.device_get(compute_first_rewards(ppo))
    lengths = rollout.done.argmax(0) + 1
    returns = np.where(np.arange(4)[:, None] < lengths, rewards, 0).sum(0)
    ranks = lengths + ~rollout.infeasible[lengths - 1, np.arange(256)]
    for rank in range(1, 5):
        assert returns[ranks == rank].max() < returns[ranks == rank + 1].min()
    reference = compute_first_rewards(ppo.replace(env=ppo.env.replace(scale=1.0 * sign)))[2]
    chex.assert_trees_all_close(advantages, reference, atol=1e-3)


def test_potential_keeps_its_weight_while_no_episode_is_feasible():
    ppo = rlx.PPO(Combination(0.0), potential=lambda time: 1.0 * time, rollout_length=4)
    state = ppo.init(KEY)
    rewards, state, _ = jax.jit(prepare_batch)(ppo, state, collect_samples(ppo, state)[2])
    scale = state.return_rms.get_scale(1)
    assert state.feasibility.get_reward_weight(0) == pytest.approx(0.01)
    assert 0.5 <= (rewards.total / scale).max() <= 2


def test_infeasible_step_ends_episode_without_terminated():
    result = rlx.evaluate(Combination(length=4), "random", KEY, 4000)
    assert result.feasible.mean() == pytest.approx((2 / 3) ** 4, abs=0.02)
    assert (result.lengths[result.feasible] == 4).all()
    assert (result.lengths == 1).mean() == pytest.approx(1 / 3, abs=0.03)
    report = rlx.check(Combination(length=4), episodes=1000)
    assert report.feasible_rate == pytest.approx((2 / 3) ** 4, abs=0.04)


def test_environment_without_constraints_has_no_feasibility_state():
    ppo = rlx.PPO(make_scripted_env([1.0]))
    state, metrics = jax.eval_shape(ppo.train, KEY)
    assert state.feasibility is None and "feasible_rate" not in metrics
    assert rlx.evaluate(ppo.env, "random", KEY, 2).feasible.all()
    assert rlx.check(ppo.env).feasible_rate is None


def test_undeclared_dead_end_error_names_infeasible():
    env = make_scripted_env([1.0, 1.0], masks=[[1, 1], [0, 0], [1, 1]])
    for function in (
        lambda: rlx.PPO(env, total_steps=1, num_envs=1, rollout_length=4).train(KEY),
        lambda: rlx.evaluate(env, "random", KEY, 2),
        lambda: rlx.check(env),
    ):
        with pytest.raises((rlx.TrainingError, rlx.CheckError), match=r"dead end.*infeasible=True"):
            function()


class DeclaredScriptedEnv(ScriptedEnv):
    def step(self, key, time, action):
        time, ts = super().step(key, time, action)
        return time, ts.replace(infeasible=~ts.mask.any())


def declare_dead_ends(env):
    return DeclaredScriptedEnv(*jax.tree.leaves(env), env.num_players)


@pytest.mark.parametrize("initial_mask", [[1, 1], [0, 0]])
def test_declared_dead_end_trains_and_is_reported(initial_mask):
    env = declare_dead_ends(make_scripted_env([1.0, 1.0], masks=[initial_mask, [0, 0], [1, 1]]))
    assert not rlx.evaluate(env, "random", KEY, 2).feasible.any()
    assert rlx.check(env).feasible_rate == 0
    _, metrics = rlx.PPO(env, total_steps=1, num_envs=1, rollout_length=4).train(KEY)
    assert (metrics["feasible_rate"], metrics["episode_return"]) == (0, 1)


def test_infeasible_in_game_is_rejected():
    env = declare_dead_ends(make_scripted_env([1.0, 1.0], players=[0, 1, 0]))
    with pytest.raises(ValueError, match="infeasible needs one player"):
        rlx.PPO(env).init(KEY)


def test_search_avoids_infeasible_action_with_highest_reward():
    env = Combination(length=1)
    ppo = rlx.PPO(env, total_steps=1, num_envs=4, rollout_length=4)
    policy = ppo.policy(ppo.init(KEY))
    assert rlx.search(env, policy, KEY, *env.reset(KEY), simulations=16) == 1


def test_gymnax_export_terminates_on_infeasible_step():
    env, params = rlx.adapters.to_gymnax(Combination())
    state = env.reset_env(KEY, params)[1]
    *_, terminated, info = env.step_env(KEY, state, jnp.int32(0), params)
    assert terminated and info["infeasible"]
