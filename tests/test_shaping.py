import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import rlx
from rlx.shaping import critic_potential, distance_potential, subgoal_potential, weighted_sum
from tests.audit import ring
from tests.audit.ring import PHI, Ring

KEY = jax.random.key(0)
SMALL = {"num_envs": 4, "rollout_length": 32, "num_minibatches": 1, "num_epochs": 4}


def get_state(state):
    return state


@pytest.mark.parametrize(
    ("metric", "distance"), [("manhattan", 7), ("euclidean", 5), ("chebyshev", 4)]
)
def test_distance_potential_uses_nearest_goal(metric, distance, variant):
    potential = distance_potential(get_state, [[3, 4], [-9, 0]], cost=2, metric=metric)
    assert variant(potential)(jnp.zeros(2, jnp.uint8)) == pytest.approx(-2 * distance)


def test_distance_potential_reads_goal_from_state():
    potential = distance_potential(lambda s: s["at"], lambda s: s["goal"])
    assert potential({"at": jnp.uint8(5), "goal": jnp.uint8(2)}) == -3


def test_subgoal_potential_accepts_count_or_flags():
    potential = subgoal_potential(get_state, 4, cost=8)
    assert jax.vmap(potential)(jnp.arange(5)).tolist() == [-7, -5, -3, -1, 0]
    assert potential(jnp.array([True, False, True, False])) == -3


def test_weighted_sum_has_sweepable_weights_and_nested_names():
    def make_potential(weight):
        inner = weighted_sum(b=(3.0, distance_potential(get_state, [0.0], cost=weight)))
        return weighted_sum(a=(weight, get_state), inner=(2.0, inner))

    swept = jax.tree.map(lambda *x: jnp.stack(x), make_potential(1.0), make_potential(10.0))
    terms = jax.jit(jax.vmap(lambda potential: potential(jnp.float32(1))))(swept)
    assert {name: x.tolist() for name, x in terms.items()} == {"a": [1, 10], "inner/b": [-6, -60]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: distance_potential(get_state, [0], metric="taxi"), "metric"),
        (lambda: distance_potential(get_state, [0])(jnp.zeros(2)), "shape"),
        (lambda: subgoal_potential(get_state, 0), "count"),
        (lambda: weighted_sum(), "at least one"),
        (lambda: weighted_sum(a=get_state), "pair"),
    ],
)
def test_invalid_potential_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@given(st.integers(0, 10**6), st.sampled_from([0.5, 0.99, 1.0]), st.sampled_from([0.0, 0.9, 1.0]))
def test_gae_with_shaping_and_shifted_critic_equals_unshaped_gae(seed, gamma, gae_lambda):
    rng = np.random.default_rng(seed)
    reward, value, next_value, phi, next_phi = rng.normal(size=(5, 12, 2))
    terminated, truncated = rng.random((2, 12, 2)) < 0.2
    discount = gamma ** rng.choice([0.5, 1.0, 3.0], (12, 2))
    shaping = rlx.shaping_reward(phi, next_phi, gamma=discount, terminated=terminated)
    gae = jax.jit(rlx.gae)
    options = {"terminated": terminated, "truncated": truncated, "gae_lambda": gae_lambda}
    assert_allclose(
        gae(reward + shaping, value - phi, next_value - next_phi, gamma=discount, **options),
        gae(reward, value, next_value, gamma=discount, **options),
        atol=1e-4,
    )


class Corridor(Ring):
    """Ignores the action: three steps of duration 2 lead from cell 1 to the terminal state."""

    def step(self, key, state, action):
        state, ts = super().step(key, state, 0)
        return state, ts.replace(duration=2.0)


@pytest.fixture(scope="module")
def ppo():
    terms = weighted_sum(table=(1.0, ring.get_potential), flat=(2.0, lambda state: 1.0))
    return rlx.PPO(Corridor(), potential=terms, total_steps=128 * 150, learning_rate=3e-3, **SMALL)


def test_annealed_potential_terms_are_logged_and_telescope(ppo):
    """Undiscounted, an episode's shaping is −Φ(start), at the scale it had when it started."""
    metrics = ppo.replace(gamma=1.0, shaping_decay=1.0).train(KEY)[1]
    starts = np.arange(0, 150 * 32, 3)
    scales, ended_in = 1 - np.maximum(starts - 1, 0) // 32 / 150, (starts + 2) // 32
    scale = np.bincount(ended_in, scales) / np.bincount(ended_in)
    assert_allclose(metrics["episode_shaping/table"], -PHI[1] * scale, atol=1e-5)
    assert_allclose(metrics["episode_shaping/flat"], -2 * scale, atol=1e-5)
    assert_allclose(metrics["episode_return"], -3)


def test_shaped_critic_returns_task_value_and_serves_as_potential(ppo):
    ppo = ppo.replace(gamma=0.9, shaping_decay=0.0)
    policy = ppo.policy(ppo.train(KEY)[0])
    states = {"cell": jnp.arange(1, 4), "player": jnp.zeros(3, int)}
    values = -np.cumsum(0.9 ** np.array([0, 2, 4]))[::-1]
    assert_allclose(policy.value(ring.get_observation(states), states), values, atol=0.05)

    critic = critic_potential(policy, ring.get_observation)
    assert_allclose(jax.vmap(critic)(states), values, atol=0.05)
    student = rlx.PPO(Corridor(), potential=critic, **SMALL)
    assert_allclose(student.init(KEY).runner.potential[""], values[0], atol=0.05)
