"""Advantages, shaping and the loss, in isolation and inside the trainer."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import rlx
from rlx.ppo.loss import compute_value_loss
from tests.ppo.probes import (
    FixedCritic,
    collect_first_batch,
    make_scripted_env,
    make_scripted_ppo,
    make_table_potential,
)

assert_close = partial(chex.assert_trees_all_close, atol=1e-5)
float_arrays = arrays(np.float32, 8, elements=st.floats(-10, 10, width=32))
bool_arrays = arrays(bool, 8)
fractions = st.floats(0, 1, width=32)
collect_first_batch = jax.jit(collect_first_batch)


@pytest.mark.parametrize(("terminated", "truncated", "target"), [(0, 1, 10), (1, 0, 1), (1, 1, 1)])
def test_gae_bootstraps_only_at_truncation(variant, terminated, truncated, target):
    arrays = [jnp.array([x]) for x in (1.0, 3.0, 10.0, terminated, truncated)]
    advantage = variant(rlx.gae)(*arrays, gamma=0.9, gae_lambda=0.95)
    assert_close(advantage + 3.0, jnp.array([target], jnp.float32))


@given(float_arrays, float_arrays, float_arrays, bool_arrays, bool_arrays, fractions, fractions)
def test_gae_equals_weighted_sum_of_td_errors(
    reward, value, next_value, terminated, truncated, gamma, gae_lambda
):
    errors = reward + gamma * next_value.astype(np.float64) * ~terminated - value
    expected = np.zeros(8)
    for start in range(8):
        for t in range(start, 8):
            expected[start] += (gamma * gae_lambda) ** (t - start) * errors[t]
            if terminated[t] or truncated[t]:
                break
    actual = jax.jit(rlx.gae)(
        reward, value, next_value, terminated, truncated, gamma=gamma, gae_lambda=gae_lambda
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_shaping_reward_ignores_terminal_potential(variant):
    potential, next_potential, terminated = (
        jnp.array([1.0, 2.0]),
        jnp.array([2.0, 5.0]),
        jnp.array([0, 1]),
    )
    shaping = variant(rlx.shaping_reward)(
        potential, next_potential, gamma=0.9, terminated=terminated
    )
    assert_close(shaping, jnp.array([0.8, -2.0]))


def test_clipped_policy_loss_stops_gradient_only_in_improving_direction(variant):
    ratio, advantage = jnp.array([1.5, 0.5, 1.5, 0.5, 1.1]), jnp.array([1.0, 1, -1, -1, 2])

    def compute_loss(log_prob):
        return rlx.clipped_policy_loss(log_prob, jnp.zeros(5), advantage, clip_epsilon=0.2)

    assert_close(variant(compute_loss)(jnp.log(ratio)), jnp.array([-1.2, -0.5, 1.5, 0.8, -2.2]))
    gradient = variant(jax.grad(lambda x: compute_loss(x).sum()))(jnp.log(ratio))
    assert_close(gradient, jnp.array([0.0, -0.5, 1.5, 0.0, -2.2]))


def test_value_loss_takes_larger_of_clipped_and_unclipped_error():
    value, old, target = jnp.array([1.0, -1.0]), jnp.zeros(2), jnp.full(2, 2.0)
    assert_close(compute_value_loss(value, old, target, None), jnp.array([0.5, 4.5]))
    assert_close(compute_value_loss(value, old, target, 0.5), jnp.array([1.125, 4.5]))


@pytest.mark.parametrize(("end", "target"), [("truncated", 10), ("terminated", 1), ("both", 1)])
def test_target_bootstraps_from_final_state_before_reset(end, target):
    ppo = make_scripted_ppo(
        make_scripted_env([1], end), 3, network=FixedCritic((100, 10)), gamma=0.9
    )
    assert_close(collect_first_batch(ppo)[2].target[:, 0], jnp.full(3, float(target)), atol=1e-4)


def test_target_bootstraps_at_end_of_rollout():
    ppo = make_scripted_ppo(
        make_scripted_env([1, 1, 1]), 2, network=FixedCritic((0, 4, 8)), gamma=0.5, gae_lambda=1
    )
    assert_close(collect_first_batch(ppo)[2].target[:, 0], jnp.array([3.5, 5.0]))


@pytest.mark.parametrize(("end", "last"), [("terminated", -2.0), ("truncated", 2.5)])
def test_shaping_uses_potential_before_reset(end, last):
    ppo = make_scripted_ppo(
        make_scripted_env([0, 0], end), 4, potential=make_table_potential(7, 2, 5), gamma=0.9
    )
    assert_close(collect_first_batch(ppo)[1].total[:, 0], jnp.array([-5.2, last, -5.2, last]))


@pytest.mark.parametrize("duration", [1.0, 2.5])
def test_cycle_has_zero_shaping_return_in_gamma_sweep(duration):
    env = make_scripted_env([0, 0], "truncated", duration=duration)

    def compute_cycle_targets(gamma):
        ppo = make_scripted_ppo(
            env, 2, potential=make_table_potential(0, 10, 0), gamma=gamma, gae_lambda=1.0
        )
        _, rewards, batch = collect_first_batch(ppo)
        return rewards.total[0, 0], batch.target[0, 0]

    gammas = jnp.array([0.5, 0.9, 1.0])
    assert_close(jax.vmap(compute_cycle_targets)(gammas), (10 * gammas**duration, jnp.zeros(3)))


@pytest.mark.parametrize("scale", [1.0, 1000.0])
def test_cycle_has_zero_shaping_sum_with_reward_normalization(scale):
    env, potential = (
        make_scripted_env([0, 0, 0, 0], "truncated"),
        make_table_potential(0, 1, 2, 3, 0),
    )
    ppo = make_scripted_ppo(
        env, 4, potential=potential, gamma=1.0, gae_lambda=1.0, shaping_scale=scale
    )
    ppo = ppo.replace(normalize_reward=True, normalize_advantages=False, learning_rate=0.0)
    _, metrics = ppo.update(ppo.init(jax.random.key(0)))
    assert metrics["episode_shaping"] == 0
    # The returns to go are 0, -1, -2 and -3, over the root mean square of 1, 2, 3 and 0.
    assert_close(metrics["policy_loss"], 1.5 / np.sqrt(3.5))


def test_annealed_shaping_telescopes_across_updates():
    def compute_potential(time):
        return {"a": jnp.array([0.0, 5, 9, 2, 7, 1])[time], "b": -3.0 * time}

    ppo = make_scripted_ppo(
        make_scripted_env([1, 2, 3, 4, 5]),
        2,
        potential=compute_potential,
        gamma=1.0,
        shaping_decay=1.0,
    )
    _, metrics = ppo.replace(total_steps=20).train(jax.random.key(0))
    ended = np.asarray(metrics["episodes"]) > 0
    assert ended.sum() == 4
    for name in ("episode_shaping", "episode_shaping/a", "episode_shaping/b"):
        assert_close(metrics[name][ended], jnp.zeros(4))
    assert_close(metrics["episode_return"][ended], jnp.full(4, 15.0))
    assert_close(metrics["episode_length"][ended], jnp.full(4, 5.0))
    assert np.isnan(metrics["episode_return"][~ended]).all()


def test_episode_return_excludes_shaping():
    ppo = make_scripted_ppo(
        make_scripted_env([1, 2]), 4, potential=make_table_potential(7, 2, 5), gamma=1.0
    )
    _, metrics = ppo.update(ppo.init(jax.random.key(0)))
    assert (metrics["episode_return"], metrics["episode_shaping"]) == (3, -7)


@pytest.mark.parametrize(
    ("players", "targets"),
    [
        ([0, 1, 0, 1], [1, -1, 1]),
        ([0, 0, 1, 0], [-1, -1, 1]),
        ([0, 1, 1, 0], [-1, 1, 1]),
        ([0, 1, 1, 1], [-1, 1, 1]),
    ],
)
@pytest.mark.parametrize("potential", [(0, 0, 0, 0), (3, -2, 5, 9)])
def test_zero_sum_target_is_signed_by_acting_player(players, targets, potential):
    env = make_scripted_env([0, 0, 1], players=players)
    ppo = make_scripted_ppo(
        env, 3, gamma=1.0, gae_lambda=1.0, potential=make_table_potential(*potential)
    )
    assert_close(
        collect_first_batch(ppo)[2].target[:, 0],
        jnp.array(targets, float) - jnp.array(potential[:3]),
    )
