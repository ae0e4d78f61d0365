"""The privileged observation of the critic, and the extra outputs of a network."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.networks import CNN, MLP, Board, Entities, Recurrent, flatten, offer
from rlx.policy.normalization import init_critic_moments, update_critic_moments
from tests.policy.helpers import make_random_policy

pytestmark = pytest.mark.usefixtures("full_precision")

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
OBS = RNG.standard_normal((2, 4, 3), "f")
CRITIC_OBS = {
    "demand": RNG.standard_normal((2, 2, 2), "f"),
    "flags": (np.array([3, 7], np.int32), np.array([True, False])),
}
NETWORKS = [
    MLP((4,)),
    CNN((2,), (2,), hidden=(4,)),
    Recurrent(4, (4,)),
    Entities(4, 1),
    Board(4, (1,), 16),
]


class Privileged(rlx.Env):
    action_space: rlx.spaces.Space = rlx.static(rlx.spaces.Discrete(4))
    has_critic_obs: bool = rlx.static(True)

    def reset(self, key):
        critic_obs = jax.tree.map(lambda x: x[0], CRITIC_OBS) if self.has_critic_obs else None
        mask = jnp.ones(self.action_space.sizes, bool)
        return 0, rlx.TimeStep(OBS[0], mask, critic_obs=critic_obs)

    def step(self, key, state, action):
        return 0, self.reset(key)[1].replace(reward=1.0, terminated=True)


@pytest.mark.parametrize("network", NETWORKS, ids=lambda network: type(network).__name__)
def test_critic_obs_changes_only_value_of_builtin_network(network):
    policy = make_random_policy(Privileged(), network, normalize_obs=True)
    memory = policy.initial_memory((2,))

    @jax.jit
    def apply_policy(critic_obs):
        outputs, next_memory = policy.forward(OBS, memory, critic_obs)
        return outputs.value, (outputs.logits, next_memory)

    value, actor_outputs = apply_policy(CRITIC_OBS)
    leaves, structure = jax.tree.flatten(CRITIC_OBS)
    for changed in leaves:
        swapped = structure.unflatten([x[::-1] if x is changed else x for x in leaves])
        other_value, other_actor_outputs = apply_policy(swapped)
        assert np.any(other_value != value)
        chex.assert_trees_all_equal(other_actor_outputs, actor_outputs)
    np.testing.assert_allclose(policy.logits(OBS, memory), actor_outputs[0], atol=1e-6)

    # Only the critic's first layer grows, by one row for each of the 6 elements of critic_obs.
    plain = make_random_policy(Privileged(has_critic_obs=False), network)
    growth = jax.tree.map(lambda x, y: len(x) - len(y), policy.params, plain.params)
    assert [rows for rows in jax.tree.leaves(growth) if rows] == [6]


def test_value_normalizes_critic_obs_with_critic_moments():
    policy = make_random_policy(Privileged(), MLP(()), moments=(1.0, 4.0), normalize_obs=True)
    (count, flag), layer = CRITIC_OBS["flags"], policy.params["critic"]["Dense_0"]
    numbers = np.column_stack([OBS.reshape(2, -1), CRITIC_OBS["demand"].reshape(2, -1), count])
    expected = np.column_stack([(numbers - 1) / 2, flag]) @ layer["kernel"] + layer["bias"]
    np.testing.assert_allclose(policy.value(OBS, critic_obs=CRITIC_OBS), expected[:, 0], atol=1e-5)


def test_critic_moments_match_numpy():
    samples = RNG.normal(3, 2, (2, 5, 4, 3)).astype(np.float32)
    moments = jax.jit(lambda x: init_critic_moments({"x": x}, True))(samples[0, 0])
    update = jax.jit(update_critic_moments, static_argnums=3)
    for count, batch in enumerate(samples, 1):
        moments = update(moments, {"x": batch}, 1 / count, ())
    expected = samples.mean((0, 1, 2)), samples.var((0, 1, 2))
    np.testing.assert_allclose(moments["x"], expected, rtol=1e-5)
    assert init_critic_moments(None, True) is None


def test_policy_acts_without_critic_obs():
    policy = make_random_policy(Privileged(), MLP(()))
    layer = policy.params["actor"]["Dense_0"]
    expected = (OBS.reshape(2, -1) @ layer["kernel"] + layer["bias"]).argmax(-1)
    np.testing.assert_array_equal(policy.greedy(OBS, np.ones((2, 4), bool)), expected)
    assert rlx.evaluate(Privileged(), policy, KEY, 2).returns.tolist() == [1, 1]
    (_, first), _ = rlx.ppo.play(Privileged(), policy, KEY)
    np.testing.assert_array_equal(first.critic_obs["demand"], CRITIC_OBS["demand"][0])


@pytest.mark.parametrize(
    ("critic_obs", "message"),
    [
        (None, "critic_obs is required"),
        ({"flags": CRITIC_OBS["flags"]}, "critic_obs lacks 'demand'"),
        (CRITIC_OBS | {"demand": np.ones((3, 2, 2))}, r"critic_obs's 'demand' has shape \(3, 2"),
        (CRITIC_OBS | {"demand": np.ones((2, 3, 2))}, "does not fit"),
    ],
)
def test_value_rejects_missing_or_invalid_critic_obs(critic_obs, message):
    with pytest.raises(ValueError, match=message):
        make_random_policy(Privileged(), MLP(())).value(OBS, critic_obs=critic_obs)


class WithoutKeyword(nn.Module):
    @nn.compact
    def __call__(self, obs, space):
        return MLP(())(obs, space)


class Leaky(nn.Module):
    """A recurrent network in which the output named `leak` depends on `critic_obs`."""

    leak: str

    def initial_memory(self):
        return jnp.zeros(1)

    @nn.compact
    def __call__(self, obs, space, memory, first, critic_obs):
        x, privileged = (nn.Dense(1)(flatten(tree, 2)) for tree in (obs, critic_obs))

        def add_leak(name):
            return x + privileged if name == self.leak else x

        offer(self, add_leak("features"))
        logits = nn.Dense(space.num_logits)(add_leak("logits"))
        return logits, privileged[..., 0], add_leak("memory")[-1], {"cost": add_leak("extras")}


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (WithoutKeyword(), "WithoutKeyword.__call__ has no parameter critic_obs"),
        *((Leaky(x), "of Leaky depend on critic_obs") for x in ("logits", "memory", "features")),
    ],
)
def test_init_rejects_network_that_misuses_critic_obs(network, message):
    with pytest.raises(ValueError, match=message):
        make_random_policy(Privileged(rlx.spaces.Joint((2, 2))), network)


def test_recurrent_extras_may_depend_on_critic_obs():
    policy = make_random_policy(Privileged(), Leaky("extras"))
    obs, critic_obs = jax.tree.map(lambda x: x[:, None], (OBS, CRITIC_OBS))
    inputs = obs, policy.initial_memory((1,)), np.zeros((2, 1), bool), critic_obs
    outputs, _ = jax.jit(policy.unroll)(*inputs)
    layer = policy.params["Dense_0"]
    expected = obs.reshape(2, 1, -1) @ layer["kernel"] + layer["bias"] + outputs.value[..., None]
    chex.assert_trees_all_close(outputs.extras, {"cost": expected}, atol=1e-5)


class WithExtras(nn.Module):
    make_extras: object

    @nn.compact
    def __call__(self, obs, space):
        return *MLP(())(obs, space), self.make_extras(obs)


def test_extras_have_batch_axes_of_inputs():
    network = WithExtras(lambda obs: {"row": obs[:, 0]})
    policy = make_random_policy(Privileged(has_critic_obs=False), network)
    sequences = RNG.standard_normal((5, 2, 4, 3), "f")
    outputs, _ = jax.jit(policy.unroll)(sequences, None, np.zeros((5, 2), bool))
    chex.assert_trees_all_equal(outputs.extras, {"row": sequences[:, :, 0]})
    chex.assert_trees_all_equal(policy.forward(OBS[0])[0].extras, {"row": OBS[0, 0]})


@pytest.mark.parametrize("make_extras", [lambda obs: obs, lambda obs: {"mean": obs.mean()}])
def test_forward_rejects_extras_that_are_not_batched_dict(make_extras):
    with pytest.raises(ValueError, match=r"extra outputs of WithExtras .* leading axes \(2,\)"):
        make_random_policy(Privileged(has_critic_obs=False), WithExtras(make_extras)).forward(OBS)
