"""Converts between a `TrainState` and the flat dict of named arrays that checkpoints store."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.tree_util import KeyPath, keystr
from optax.contrib import ScheduleFreeState

from rlx.policy.policy import Policy
from rlx.ppo import PPO, TrainState
from rlx.trees import is_prng_key, unwrap_key
from rlx.types import Params, PyTree

Arrays = dict[str, Any]

# The stored name of each path in `TrainState`. The values are part of the format and never change.
# The remainder of a name comes from flax, optax or the user's code.
_STORED_NAMES = {
    "update": "update",
    "key": "key",
    "params": "params",
    "opt_state": "optimizer",
    "obs_moments": "obs_moments",
    "critic_moments": "critic_moments",
    "value_offset": "value_offset",
    "extensions": "extensions",
    "return_rms.mean_square": "return_size.mean_square",
    "return_rms.returns": "return_size.returns",
    "prior_updates": "prior_updates",
    "controllers": "controllers",
    "feasibility": "feasibility",
    "pool.params": "pool.params",
    "pool.obs_moments": "pool.obs_moments",
    "runner.env.state": "actors.position.state",
    "runner.env.obs": "actors.position.obs",
    "runner.env.critic_obs": "actors.position.critic_obs",
    "runner.env.mask": "actors.position.mask",
    "runner.env.player": "actors.position.player",
    "runner.potential": "actors.potential",
    "runner.memory": "actors.memory",
    "runner.first": "actors.first",
    "runner.assignment.opponent": "actors.seating.opponent",
    "runner.assignment.player": "actors.seating.seat",
    "runner.assignment.memories": "actors.seating.memories",
    "runner.reset_group.key_data": "actors.reset_group.key_data",
    "runner.reset_group.episode_id": "actors.reset_group.episode_id",
    "totals": "totals",
    "failure": "fault",
    "failure_update": "fault_update",
}

_MODEL_PREFIXES = (
    "params.",
    "obs_moments.",
    "critic_moments.",
    "value_offset",
    "return_size.mean_square",
)
WARM_START_PREFIXES = (
    *_MODEL_PREFIXES,
    "optimizer.",
    "prior_updates",
    "controllers.",
    "pool.",
    "extensions.",
)
"""The prefixes of the arrays that a warm start replaces."""
EPISODE_PREFIXES = ("actors.", "totals.", "return_size.returns")
"""The prefixes of the arrays that describe the episodes in progress."""


def _get_stored_name(path: KeyPath) -> str:
    name = keystr(path, simple=True, separator=".")
    (prefix,) = (prefix for prefix in _STORED_NAMES if f"{name}.".startswith(f"{prefix}."))
    return _STORED_NAMES[prefix] + name.removeprefix(prefix)


def flatten_state(state: PyTree) -> Arrays:
    """Return the leaves of `state` by stored names, such as "params.actor.Dense_0.kernel"."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        if (name := _get_stored_name(path)) in arrays:
            raise ValueError(f"two arrays of the state are named {name}: avoid dots in dict keys")
        arrays[name] = leaf
    return arrays


def pack_state(state: PyTree) -> Arrays:
    """Return `flatten_state(state)`, with each PRNG key replaced by its raw data."""
    return {name: unwrap_key(x) for name, x in flatten_state(state).items()}


def unpack_state(arrays: Mapping[str, Any], template: PyTree) -> Any:
    """Return `template` with each leaf replaced by the entry of `arrays` with its name, if any."""

    def replace_leaf(path: KeyPath, leaf: PyTree) -> PyTree:
        if (array := arrays.get(_get_stored_name(path))) is None:
            return leaf
        return jax.random.wrap_key_data(array, dtype=leaf.dtype) if is_prng_key(leaf) else array

    return jax.tree.map_with_path(replace_leaf, template)


def select_arrays(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> Arrays:
    """Return the `saved` arrays [trials, ...] named in `expected`, which has one trial's shapes."""
    for name, template in expected.items():
        shape = saved[name].shape[1:] if name in saved else None
        if name == "key" and shape not in (None, template.shape):
            raise ValueError(
                f"the checkpoint's PRNG key has shape {shape}, expected {template.shape}: set "
                "JAX_DEFAULT_PRNG_IMPL to the implementation that the run was trained with"
            )
        if shape != template.shape:
            actual = "is missing" if shape is None else f"has shape {shape}"
            raise ValueError(
                "the checkpoint does not match the environment, network or extensions: "
                f"{name} {actual}, expected shape {template.shape}"
            )
    return {name: saved[name].astype(x.dtype, copy=False) for name, x in expected.items()}


def check_trial_count(saved: Mapping[str, Any], expected: int) -> None:
    """Raise ValueError unless the checkpoint `saved` has `expected` trials."""
    if (actual := len(saved["update"])) != expected:
        raise ValueError(f"the checkpoint has {actual} trials, but seeds and sweep give {expected}")


def get_state_shapes(ppo: PPO) -> TrainState:
    """Return the shapes and dtypes of one trial's state, without computing it."""
    return jax.eval_shape(lambda: ppo.init(jax.random.key(np.uint32(0))))


def restore_policy(ppo: PPO, saved: Arrays, index: int) -> Policy:
    """Return the policy of trial `index` of `saved`, also if that trial has failed."""
    # Episode and extension states are not read, so the policy survives changes to their structure.
    template, prefixes = get_state_shapes(ppo), (*_MODEL_PREFIXES, "feasibility.", "update")
    expected = {name: x for name, x in flatten_state(template).items() if name.startswith(prefixes)}
    state = unpack_state({k: x[index] for k, x in select_arrays(saved, expected).items()}, template)
    # The config cannot rebuild an unnamed optimizer, so find its state by the stored names.
    candidates = (x.removesuffix("b1") for x in saved if re.fullmatch(r"optimizer\.(.*\.)?b1", x))
    opt_state = [
        _read_schedule_free_state(saved, prefix, index, template.params)
        for prefix in candidates
        if f"{prefix}weight_sum" in saved
    ]
    return ppo.policy(
        state.replace(opt_state=opt_state, failure=np.int32(0), failure_update=np.int32(0))
    )


def _read_schedule_free_state(
    saved: Arrays, prefix: str, index: int, params: Params
) -> ScheduleFreeState:
    """Return the optimizer state under `prefix`, with only the fields that a policy needs."""

    def read_z(path: KeyPath, _: object) -> PyTree:
        name = f"{prefix}z.{keystr(path, simple=True, separator='.')}"
        return saved[name][index] if name in saved else optax.MaskedNode()

    fields: Any = {"b1": saved[f"{prefix}b1"][index], "z": jax.tree.map_with_path(read_z, params)}
    return ScheduleFreeState(**dict.fromkeys(ScheduleFreeState._fields) | fields)
