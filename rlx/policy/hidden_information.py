"""Prevents a search from using the parts of a state that the current player cannot observe."""

import re
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, PyTreeDef

from rlx.env import Env
from rlx.episodes import EnvState, start_episode, step_episode
from rlx.trees import is_prng_key, unwrap_key
from rlx.types import PyTree, State

_EPISODE_COUNT, _STEP_COUNT = 256, 24
_KEY_DATA_SHAPES = (2,), (4,)  # of threefry and rbg
_detection_cache: dict[PyTreeDef, bool] = {}


def reseed_state(state: State, key: Array) -> State:
    """Replace the PRNG keys in `state`, which determine future chance events, with new keys.

    A raw key is a uint32 array with "key" or "rng" in its name and the shape of key data.
    """
    indices = count()

    def reseed_leaf(path: KeyPath, leaf: Array) -> Array:
        has_key_name = re.search("key|rng", jax.tree_util.keystr(path[-1:]), re.IGNORECASE)
        is_raw_key = (
            has_key_name and leaf.dtype == jnp.uint32 and leaf.shape[-1:] in _KEY_DATA_SHAPES
        )
        if not (is_prng_key(leaf) or is_raw_key):
            return leaf
        leaf_key = jax.random.fold_in(key, next(indices))
        bits = jax.random.bits(leaf_key, unwrap_key(leaf).shape, jnp.uint32)
        return (
            bits if is_raw_key else jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
        )

    return jax.tree.map_with_path(reseed_leaf, state)


def require_perfect_information(env: Env) -> None:
    """Raise ValueError if `env` declares hidden information, or if random play detects it."""
    if env.hidden_information:
        raise ValueError("search requires perfect information, but env.hidden_information is True")
    leaves, structure = jax.tree.flatten(env)
    if env.hidden_information is not None or any(isinstance(x, jax.core.Tracer) for x in leaves):
        return
    if structure not in _detection_cache:
        with jax.core.eval_context():  # outside the caller's trace
            _detection_cache[structure] = _detect_hidden_information(env)
    if _detection_cache[structure]:
        raise ValueError(
            "equal observations and actions gave different transitions, so search would use hidden "
            "information: set hidden_information = False if the player may know the whole state"
        )


def _detect_hidden_information(env: Env) -> bool:
    """Return whether one observation, action and PRNG key have two outcomes in random play."""
    is_running, inputs, outcomes = jax.device_get(_sample_transitions(env))

    def count_unique(tree: PyTree) -> int:
        rows = [x[is_running].reshape(is_running.sum(), -1) for x in jax.tree.leaves(tree)]
        return len({row.tobytes() for row in np.hstack(rows, dtype=float)})

    return count_unique((inputs, outcomes)) > count_unique(inputs)


@jax.jit
def _sample_transitions(env: Env) -> tuple[Array, PyTree, PyTree]:
    """Return per step of random play its validity, its inputs, and its outcome for a fixed key."""
    space, fixed_key = env.action_space, jax.random.key(0)

    def sample_step(carry: tuple[EnvState, Array], key: Array) -> tuple[PyTree, PyTree]:
        (current, is_running), (action_key, key) = carry, jax.random.split(key)
        action = space.to_action(space.sample(action_key, current.mask).choices)
        reseeded = current._replace(state=reseed_state(current.state, fixed_key))
        _, probe = step_episode(env, fixed_key, reseeded, action)
        following, ts = step_episode(env, key, current, action)
        # Ignore final observations, so that an unobserved time limit is not hidden information.
        next_obs = jax.tree.map(lambda x: jnp.where(probe.done, 0, x), probe.obs)
        inputs = current.obs, current.mask, current.player, action
        return (following, is_running & ~ts.done), (is_running, inputs, (next_obs, probe.reward))

    def sample_episode(keys: Array) -> PyTree:
        initial = start_episode(env, keys[0]), jnp.array(True)
        return jax.lax.scan(sample_step, initial, keys[1:])[1]

    keys = jax.random.split(jax.random.key(1), (_EPISODE_COUNT, _STEP_COUNT + 1))
    return jax.vmap(sample_episode)(keys)
