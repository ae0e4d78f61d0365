"""Initializes the parameters of a policy, and validates the network's contract."""

import jax
import jax.numpy as jnp
from jax import Array

from rlx.backend.cost import get_used_arguments
from rlx.env import Env
from rlx.networks.conditioning import FEATURES_COLLECTION, Correction, get_features
from rlx.networks.protocol import (
    Network,
    accepts_critic_obs,
    get_network_name,
    get_network_properties,
)
from rlx.policy.policy import CORRECTIONS_KEY, get_policy_space
from rlx.spaces import Space
from rlx.types import Observation, Params, PyTree


def infer_network_fields(network: Network, env: Env) -> Network:
    """Return `network` with the fields that it infers from the shapes of `env`."""
    properties = get_network_properties(network)
    if properties.is_fitted or properties.fitted is None:
        return network
    obs = jax.eval_shape(lambda: env.reset(jax.random.key(0))[1].obs)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), obs)
    return properties.fitted(batch, get_policy_space(env, network, scale_actions=True))


def init_params(
    network: Network,
    key: Array,
    obs: Observation,
    space: Space,
    condition_heads: bool,
    critic_obs: Observation = None,
) -> Params:
    """Return the parameters of `network` and its head corrections, for `obs` [N, ...].

    Raise ValueError if `network` does not take `critic_obs` [N, ...], or if its actor reads it.
    """
    name, initial_memory = get_network_name(network), get_network_properties(network).initial_memory
    keywords = {"critic_obs": critic_obs} if jax.tree.leaves(critic_obs) else {}
    if keywords and not accepts_critic_obs(network):
        raise ValueError(
            f"the environment sets ts.critic_obs, but {name}.__call__ has no parameter critic_obs: "
            "add it, and use it only for the value"
        )
    obs, keywords = jax.tree.map(lambda x: x[:1], (obs, keywords))
    inputs: tuple[PyTree, ...] = obs, space
    if initial_memory:
        obs, keywords, memory = jax.tree.map(lambda x: x[None], (obs, keywords, initial_memory()))
        inputs = obs, space, memory, jnp.ones((1, 1), bool)
    variables = network.init(key, *inputs, **keywords)
    if others := set(variables) - {"params"}:
        raise ValueError(f"a network may have parameters only, but {name} has {sorted(others)}")
    indices = [index for index, head in enumerate(space.heads) if head.parents and condition_heads]

    def compute_actor_outputs(keywords: dict[str, Observation]) -> tuple[PyTree, ...]:
        outputs, state = network.apply(variables, *inputs, mutable=FEATURES_COLLECTION, **keywords)
        features = get_features(state) if indices else None
        return features, outputs[0], outputs[2] if initial_memory else None

    if keywords and any(get_used_arguments(jax.make_jaxpr(compute_actor_outputs)(keywords).jaxpr)):
        raise ValueError(
            f"the logits, recurrent state or offered features of {name} depend on critic_obs, "
            "which is unavailable when the policy acts: compute the value in separate layers"
        )
    features = compute_actor_outputs(keywords)[0] if indices else None
    if features is None:
        return variables["params"]
    choices = [
        jnp.zeros(features.summary.shape[:-1] + head.units, jnp.int32) for head in space.heads
    ]
    corrections = {
        f"head{index}": Correction().init(
            jax.random.fold_in(key, index), features, space.heads, tuple(choices[:index])
        )["params"]
        for index in indices
    }
    return {**variables["params"], CORRECTIONS_KEY: corrections}
