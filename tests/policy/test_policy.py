import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from tests.policy.helpers import make_random_policy
from tests.ppo.probes import (
    Countdown,
    FixedCritic,
    Recall,
    make_bandit_ppo,
    make_scripted_env,
    make_scripted_ppo,
    make_table_potential,
)

KEY = jax.random.key(0)
T, F = True, False


def test_policy_never_selects_illegal_action_with_large_logit():
    env = make_scripted_env([0, 0, 0], masks=[[F, T]] * 4)
    ppo = make_scripted_ppo(env, 1)
    policy = ppo.policy(ppo.init(KEY)).replace(params={"logits": jnp.array([100.0, 0.0])})
    assert policy.greedy(0.0, env.masks[0]) == 1
    assert (policy.act(KEY, jnp.zeros((2, 2)), jnp.tile(env.masks[0], (2, 2, 1))) == 1).all()
    assert rlx.evaluate(env, policy, KEY, 8).illegal_actions.sum() == 0
    assert (rlx.evaluate(env, policy, KEY, 8, use_mask=False).illegal_actions == 3).all()


def test_policy_from_batched_state_acts_on_single_observation():
    ppo = make_bandit_ppo()
    states = jax.vmap(ppo.init)(jax.random.split(KEY, 3))
    with pytest.raises(ValueError, match="batch of runs"):
        ppo.policy(states)
    policy = ppo.policy(jax.tree.map(lambda x: x[2], jax.device_get(states)))
    ts = jax.jit(ppo.env.reset)(KEY)[1]
    action = policy.act(KEY, ts.obs, ts.mask)
    chex.assert_shape(action, ())
    assert ts.mask[action]


def test_value_includes_potential():
    critic = FixedCritic((3.0, 4.0))
    ppo = make_scripted_ppo(
        make_scripted_env([0]),
        1,
        network=critic,
        potential=make_table_potential(10, 20),
        shaping_scale=0.5,
    )
    policy = ppo.policy(ppo.init(KEY)).replace(reward_scale=jnp.float32(2))
    assert policy.value(jnp.arange(2.0), jnp.arange(2)).tolist() == [11, 18]
    with pytest.raises(ValueError, match="state is required"):
        policy.value(0.0)


def test_recurrent_policy_requires_memory():
    policy = make_random_policy(Recall(), rlx.networks.Recurrent(4, ()))
    ts = jax.jit(Recall().reset)(KEY)[1]
    with pytest.raises(ValueError, match="memory is required"):
        policy.act(KEY, ts.obs, ts.mask)
    action, memory = policy.step(KEY, ts.obs, ts.mask, policy.initial_memory())
    assert action == 0
    assert memory.any()


def test_evaluate_completes_long_and_short_episodes():
    policy = rlx.RandomPolicy(Countdown().action_space)
    result = rlx.evaluate(Countdown(), policy, KEY, 400)
    assert set(result.lengths.tolist()) == {1, 200}
    np.testing.assert_array_equal(result.returns, result.lengths)
    assert 0.4 < (result.lengths == 200).mean() < 0.6
    for episode in (result.lengths.argmin(), result.lengths.argmax()):
        assert (
            len(rlx.ppo.play(Countdown(), policy, result.keys[episode]))
            == result.lengths[episode] + 1
        )


def test_evaluate_raises_on_max_steps_and_dead_end():
    policy = rlx.RandomPolicy(Countdown().action_space)
    with pytest.raises(rlx.TrainingError, match="had not ended after 50 steps"):
        rlx.evaluate(Countdown(), policy, KEY, 400, max_steps=50)
    with pytest.raises(rlx.TrainingError, match="dead end"):
        rlx.evaluate(make_scripted_env([0, 0], masks=[[T, T], [F, F], [T, T]]), policy, KEY, 2)


def test_greedy_raises_on_dead_end():
    ppo = make_scripted_ppo(make_scripted_env([0]), 1)
    with pytest.raises(ValueError, match="dead end"):
        ppo.policy(ppo.init(KEY)).greedy(0.0, jnp.array([F, F]))


class FreeFall(rlx.Env):
    """The initial state has Python integers, and `height` becomes a float in the second step."""

    action_space = rlx.spaces.Discrete(1)

    def reset(self, key):
        return (0, 0, 0), rlx.TimeStep(0, jnp.ones(1, bool))

    def step(self, key, state, action):
        height, speed, time = state[0] + state[1], state[1] + 0.25, state[2] + 1
        ts = rlx.TimeStep(height, jnp.ones(1, bool), height, time == 3, info={"illegal": time == 2})
        return (height, speed, time), ts


def test_evaluate_promotes_state_dtypes_and_counts_illegal_flag():
    result = rlx.evaluate(FreeFall(), rlx.RandomPolicy(FreeFall.action_space), KEY, 1)
    assert (result.returns[0], result.illegal_actions[0]) == (1, 1)
    ppo = make_scripted_ppo(FreeFall(), 3)
    _, metrics = ppo.update(ppo.init(KEY))
    assert (metrics["episode_return"], metrics["illegal_actions"]) == (1, 1)


def test_named_potential_uses_replaced_env():
    ppo = rlx.PPO(rlx.make("GridWorld-10x10"), potential="distance", network=FixedCritic())
    state = ppo.replace(env=ppo.env.replace(slip=0.5)).init(KEY)
    assert state.runner.potential[""][0] == -18 / 0.5
