import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rlx
from rlx.networks import flatten, from_nnx, offer
from rlx.networks.protocol import get_network_properties
from tests.policy.helpers import make_random_policy
from tests.ppo.probes import make_bandit_ppo

KEY = jax.random.key(0)


class Linear(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(4, 5, rngs=rngs)

    def __call__(self, obs, space):
        outputs = self.layer(obs["cue"])
        return outputs[:, :4], outputs[:, 4]


class TwoLayers(nnx.Module):
    separate_critic = True

    def __init__(self, obs, space, *, rngs, width=8, critic_obs=None):
        sizes = (flatten(obs).shape[-1], width), (width, space.num_logits)
        self.actor = nnx.List([nnx.Linear(*size, rngs=rngs) for size in sizes])
        self.critic = nnx.Linear(flatten([obs, critic_obs]).shape[-1], 1, rngs=rngs)

    def __call__(self, obs, space, critic_obs=None):
        features = nnx.relu(self.actor[0](flatten(obs)))
        offer(self, features)
        return self.actor[1](features), self.critic(flatten([obs, critic_obs]))[:, 0]


class Constant(rlx.Env):
    action_space: rlx.spaces.Space = rlx.static(rlx.spaces.Joint((2, 3)))

    def reset(self, key):
        return 0, rlx.TimeStep(jnp.ones(2), jnp.ones((2, 3), bool), critic_obs=jnp.ones(3))

    def step(self, key, state, action):
        return self.reset(key)


@pytest.mark.parametrize(
    "network", [nnx.bridge.to_linen(Linear), from_nnx(TwoLayers)], ids=["to_linen", "from_nnx"]
)
def test_nnx_network_learns_bandit(network):
    _, metrics = make_bandit_ppo(network=network).train(KEY)
    assert metrics["episode_return"][-1] > 0.9


def test_from_nnx_applies_given_parameters(full_precision):
    policy = make_random_policy(Constant(), from_nnx(TwoLayers, width=5))
    actor, critic = policy.params["actor"], policy.params["critic"]
    obs, critic_obs = np.float32([1, -2]), np.float32([3, 4, 5])
    outputs, _ = policy.forward(obs, critic_obs=critic_obs)
    features = (obs @ actor[0]["kernel"] + actor[0]["bias"]).clip(0)
    logits = features @ actor[1]["kernel"] + actor[1]["bias"]
    value = np.append(obs, critic_obs) @ critic["kernel"][:, 0] + critic["bias"][0]
    actual = outputs.features.summary, outputs.logits, outputs.value
    chex.assert_shape(features, (5,))
    chex.assert_trees_all_close(actual, (features, logits, value), atol=1e-5)


def test_from_nnx_initializes_from_key_with_tree_of_to_linen():
    inputs = {"cue": np.ones((1, 4), np.float32)}, rlx.spaces.Discrete(4)
    initialize = jax.jit(lambda key: from_nnx(Linear).init(key, *inputs))
    first, second = (initialize(jax.random.key(seed)) for seed in (1, 2))
    expected = jax.eval_shape(lambda: nnx.bridge.to_linen(Linear).init(KEY, *inputs))
    chex.assert_trees_all_equal_shapes(first, expected)
    assert (first["params"]["layer"]["kernel"] != second["params"]["layer"]["kernel"]).all()


def test_from_nnx_exposes_class_attributes_and_compares_by_arguments():
    assert get_network_properties(from_nnx(TwoLayers)).separate_critic
    assert not get_network_properties(from_nnx(Linear)).separate_critic
    assert len({from_nnx(TwoLayers, width=width) for width in (3, 3, 4)}) == 2


class StepCounter(nnx.Module):
    def __init__(self, space, rngs):
        self.layer = nnx.Linear(1, space.num_logits, rngs=rngs)

    @staticmethod
    def initial_memory():
        return jnp.zeros(1)

    def __call__(self, obs, space, memory, first, critic_obs):
        def count_step(count, is_first):
            count = jnp.where(is_first[:, None], 0, count) + 1
            return count, count

        memory, counts = jax.lax.scan(count_step, memory, first)
        return self.layer(counts), counts[..., 0] + critic_obs.sum(-1), memory


def test_from_nnx_supports_recurrent_module():
    policy = make_random_policy(Constant(), from_nnx(StepCounter))
    first = np.array([[False], [False], [True]])
    inputs = np.ones((3, 1, 2)), policy.initial_memory((1,)), first, np.full((3, 1, 3), 10.0)
    outputs, memory = jax.jit(policy.unroll)(*inputs)
    assert outputs.value.tolist() == [[31], [32], [31]] and memory.tolist() == [[1]]


class WithBatchNorm(Linear):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)


class WithInstanceMemory(Linear):
    def initial_memory(self):
        return jnp.zeros(1)


@pytest.mark.parametrize(
    ("module_class", "arguments", "message"),
    [
        (TwoLayers, {"widht": 3}, "argument of TwoLayers 'widht': did you mean 'width'"),
        (TwoLayers, {"width": "wide"}, "must be a number"),
        (WithBatchNorm, {}, "WithBatchNorm has BatchStat"),
        (WithInstanceMemory, {}, "must be a static method"),
        (rlx.networks.MLP, {}, "subclass of flax.nnx.Module"),
    ],
)
def test_from_nnx_rejects_invalid_class_or_arguments(module_class, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(make_bandit_ppo(network=from_nnx(module_class, **arguments)).init, KEY)
