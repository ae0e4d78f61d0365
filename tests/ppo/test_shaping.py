"""A misleading potential that the critic cannot observe must not change the final policy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from experiments.misleading_potentials import Quiz, compute_final_returns, compute_quiz_potential
from tests.ppo.probes import FixedCritic, make_scripted_env, make_scripted_ppo, make_table_potential

KEY = jax.random.key(0)


def test_shaping_decay_removes_bias_of_unobservable_potential():
    ppo = rlx.PPO(Quiz(), potential=compute_quiz_potential, total_steps=150_000, learning_rate=1e-3)
    keys = jax.random.split(KEY, 1)
    best = 30 + 30 / 2
    assert compute_final_returns(ppo, keys)[0] > 0.97 * best
    assert compute_final_returns(ppo.replace(shaping_span=np.inf), keys)[0] < 0.9 * best


@pytest.mark.parametrize(
    ("span", "weights"), [(0.8, [1, 1, 1, 0.5, 0, 0]), (None, [1, 1, 1, 1, 1, 1])]
)
def test_shaping_weight_decays_in_second_half_of_span(span, weights):
    env, critic = make_scripted_env([3]), FixedCritic((0.0,))
    ppo = make_scripted_ppo(
        env,
        1,
        potential=make_table_potential(2, 0),
        network=critic,
        total_steps=5,
        shaping_span=span,
    )
    ppo = ppo.replace(normalize_advantages=False, learning_rate=0.0)
    state = ppo.init(KEY)
    for weight in weights:
        chex.assert_trees_all_close(ppo.policy(state).value(0.0, 0), 2.0 * weight, atol=1e-5)
        state, metrics = ppo.update(state)
        chex.assert_trees_all_close(-metrics["policy_loss"], 3 - 2.0 * weight, atol=1e-5)


def test_final_reward_scale_is_independent_of_large_potential():
    ppo = make_scripted_ppo(
        make_scripted_env([3]),
        1,
        potential=make_table_potential(1e6, 0),
        normalize_reward=True,
        total_steps=5,
    )
    chex.assert_trees_all_close(ppo.policy(ppo.train(KEY)[0]).reward_scale, jnp.float32(3))


class PrivilegedQuiz(Quiz):
    """`Quiz`, with everything that the potential reads as `critic_obs`."""

    def _sample_question(self, key, state, reward):
        state, ts = super()._sample_question(key, state, reward)
        return state, ts.replace(critic_obs=jnp.float32(state[1:]))


def test_potential_of_critic_obs_needs_no_decay():
    settings = {"total_steps": 150_000, "learning_rate": 1e-3, "normalize_obs": True}
    ppo = rlx.PPO(PrivilegedQuiz(), potential=compute_quiz_potential, shaping_span=None, **settings)
    assert compute_final_returns(ppo, jax.random.split(KEY, 1))[0] > 0.97 * (30 + 30 / 2)
