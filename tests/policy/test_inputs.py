"""The inputs that a network receives, and how a policy handles invalid inputs."""

from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.env import Categories
from tests.ppo.probes import MaskedBandit, make_bandit_ppo, make_scripted_env, make_scripted_ppo

KEY = jax.random.key(0)
T, F = True, False


class Depot(rlx.Env):
    """The encoded form of {"day": 1 to 3, "stock": {"level": [2], "bin": an index}}."""

    action_space = rlx.spaces.Discrete(3, start=-1)

    @property
    def obs_categories(self):
        return {"day": Categories((3,), (1,), ())}

    def reset(self, key):
        level, index = 5 * jax.random.normal(key, (2,)), jax.random.randint(key, (), 100, 900)
        obs = {"day": jnp.array([F, T, F]), "stock.level": level, "stock.bin": index}
        return (), rlx.TimeStep(obs, jnp.array([T, F, F]))

    def step(self, key, state, action):
        return (), self.reset(key)[1].replace(reward=action, terminated=True)


class Stock(NamedTuple):
    level: list
    bin: int


def make_native_obs(day=2, level=(1.0, 2.0)):
    return {"day": day, "stock": Stock(list(level), 500), "note": "unused"}


@pytest.fixture(scope="module")
def policy():
    ppo = make_bandit_ppo(Depot(), total_steps=256)
    state, metrics = ppo.train(KEY)
    assert metrics["episode_return"] == -1
    return ppo.policy(state)


def test_policy_accepts_native_observation_formats(policy):
    encoded = {"day": np.array([F, T, F]), "stock.level": np.array([1.0, 2]), "stock.bin": 500}
    np.testing.assert_array_equal(policy.logits(make_native_obs()), policy.logits(encoded))
    assert not np.array_equal(
        policy.logits(make_native_obs()), policy.logits(make_native_obs(day=3))
    )
    assert [policy.greedy(make_native_obs(), mask) for mask in ([T, F, F], [0, 0, 1])] == [-1, 1]
    assert rlx.evaluate(Depot(), policy, KEY, 1e1).returns.tolist() == [-1] * 10


@pytest.mark.parametrize(
    ("obs", "mask", "message"),
    [
        (make_native_obs(level=(np.nan, 0)), [T, T, T], "contains NaN"),
        (make_native_obs(level=(np.inf, 0)), [T, T, T], "contains NaN, infinity"),
        (make_native_obs(day=0), [T, T, T], "unknown category"),
        (make_native_obs(), [F, F, F], "allows no action"),
        (make_native_obs(), [-np.inf, 0, 0], "other than 0 and 1"),
        (make_native_obs(), [0, 1, 2], "other than 0 and 1"),
    ],
)
def test_invalid_input_raises_or_returns_no_action_under_jit(policy, obs, mask, message):
    with pytest.raises(ValueError, match=message):
        policy.greedy(obs, mask)
    assert jax.jit(lambda mask: policy.act(KEY, obs, mask))(np.array(mask)) == -2


def test_invalid_input_affects_only_its_batch_row(policy):
    obs = {"day": np.array([1, 9]), "stock": Stock(np.zeros((2, 2)), np.array([1, 1]))}
    assert jax.jit(policy.greedy)(obs, np.array([[F, T, F]] * 2)).tolist() == [0, -2]


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ({"day": 1}, "lacks 'stock.bin', 'stock.level'"),
        (
            make_native_obs(level=(1.0,)),
            r"'stock.level' has shape \(1,\), but the policy needs \(2,\)",
        ),
        (make_native_obs(level=(1.0, None)), "'stock.level' must be numeric"),
        (make_native_obs(day=[1, 2]), "but the policy needs"),
    ],
)
def test_observation_error_names_leaf(policy, obs, message):
    with pytest.raises(ValueError, match=message):
        policy.greedy(obs, [T, T, T])


class IndexAsValue(nn.Module):
    @nn.compact
    def __call__(self, obs, space):
        bias = self.param("bias", nn.initializers.zeros, (space.num_logits,))
        return jnp.tile(bias, (len(obs["day"]), 1)), obs["stock.bin"]


@pytest.mark.parametrize(("integers", "unchanged"), [("auto", True), ("always", False)])
def test_normalize_integers_controls_index_inputs(integers, unchanged):
    ppo = make_bandit_ppo(Depot(), network=IndexAsValue(), normalize_integers=integers)
    value = ppo.policy(ppo.init(KEY)).value(make_native_obs())
    assert value == 500 if unchanged else abs(value) < 1


def test_builtin_network_normalizes_integers(policy):
    assert 400 < policy.obs_moments["stock.bin"].mean < 600


class ScaledBandit(MaskedBandit):
    unit: float = 1.0

    def _observe(self, cue):
        return super()._observe(cue).replace(obs=self.unit * jax.nn.one_hot(cue, 4))


def test_training_is_invariant_to_feature_scale():
    def compute_final_return(unit):
        return make_bandit_ppo(ScaledBandit(unit=unit)).train(KEY)[1]["episode_return"][-1]

    assert (
        jax.jit(jax.vmap(compute_final_return))(jnp.array([1e-15, 1e-6, 1.0, 1e15])) > 0.95
    ).all()


def test_evaluate_rejects_non_finite_reward():
    with pytest.raises(rlx.TrainingError, match="non-finite reward"):
        rlx.evaluate(
            make_scripted_env([1, np.inf]), rlx.RandomPolicy(rlx.spaces.Discrete(2)), KEY, 2
        )


def test_update_raises_after_learning_rate_decays_to_zero():
    ppo = make_scripted_ppo(make_scripted_env([1]), 1, total_steps=1, learning_rate_decay=1.0)
    state, _ = ppo.train(KEY)
    with pytest.raises(ValueError, match=r"ppo.replace\(total_steps"):
        ppo.update(state)
    with pytest.raises(ValueError, match="have no effect"):
        ppo.policy(jax.jit(ppo.update)(state)[0])
    _, metrics = ppo.replace(total_steps=2).update(state)
    chex.assert_trees_all_close(metrics["learning_rate"], ppo.learning_rate / 2)


def test_jit_distinguishes_env_classes():
    def make_env(number):
        return type("NumberedEnv", (rlx.Env,), {"number": number})()

    assert jax.tree.structure(make_env(1)) != jax.tree.structure(make_env(2))
    get_number = jax.jit(lambda env: env.number)  # jax 0.10 would confuse about one in eight
    assert [int(get_number(make_env(x))) for x in range(100)] == list(range(100))


def test_init_does_not_vmap_parameter_initializers():
    batch_sizes = []  # A batched QR decomposition can deadlock on a CPU.

    def record_batch_size(key, shape, dtype):
        initializer = jax.custom_batching.custom_vmap(lambda key: jnp.zeros(shape, dtype))
        initializer.def_vmap(
            lambda size, _, key: (batch_sizes.append(size) or jnp.zeros((size, *shape)), True)
        )
        return initializer(key)

    class RecordingNetwork(nn.Module):
        @nn.compact
        def __call__(self, obs, space):
            outputs = nn.Dense(5, kernel_init=record_batch_size)(obs["cue"])
            return outputs[:, :4], outputs[:, 4]

    jax.eval_shape(
        jax.vmap(make_bandit_ppo(network=RecordingNetwork()).init), jax.random.split(KEY, 6)
    )
    assert batch_sizes == []
