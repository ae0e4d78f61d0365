"""Resetting the environments of a rollout, at a cost that follows the episodes that end.

Outside a `ResetGroup`, every reset has its own PRNG key. Initial states are therefore independent
and exactly distributed, and they do not depend on the back end or on the number of devices.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from rlx.backend import get_backend
from rlx.backend.conditional import branch_on_any, plan_chunks, update_rows
from rlx.backend.cost import estimate_cost, get_used_arguments
from rlx.trees import select_rows
from rlx.types import PyTree

Runner = TypeVar("Runner")
Record = TypeVar("Record")

_MIN_PREFETCH_EQUATIONS = 200  # a shorter reset takes about as long as the branch that skips it
_UNROLL = 4


class ResetGroup(NamedTuple):
    """The source of reset keys for environments that share their instances, [N, ...].

    The k-th episode that starts in a rollout has the same ID throughout a group. IDs restart from
    a common value in each update, so episodes of unequal length do not drift apart.
    """

    key_data: Array  # equal within a group
    episode_id: Array

    @classmethod
    def from_keys(cls, keys: Array, group_size: int) -> "ResetGroup":
        """Give each group of `group_size` consecutive environments the first of its `keys`."""
        key_data = jax.random.key_data(keys[::group_size]).repeat(group_size, axis=0)
        return cls(key_data, jnp.zeros(len(keys), jnp.uint32))

    def advance_episode(self, update: Array, rollout_length: int) -> "ResetGroup":
        """Return the group with the IDs of the next episodes, which start in `update`."""
        last_unused_id = update.astype(jnp.uint32) * jnp.uint32(rollout_length)
        return self._replace(episode_id=jnp.maximum(self.episode_id, last_unused_id) + 1)

    def get_reset_keys(self) -> Array:
        """Return the keys [N] for the resets of the current episodes."""
        keys = jax.random.wrap_key_data(self.key_data)
        return jax.vmap(jax.random.fold_in)(keys, self.episode_id)


class _Prefetch(NamedTuple):
    """The next episode of each environment, [N, ...]."""

    keys: Array
    starts: PyTree
    is_valid: Array  # whether `starts` was computed from `keys`


def scan_with_resets(
    step: Callable[[Runner, PyTree], tuple[Runner, Array, Record]],
    restart: Callable[[Array, Runner], Runner],
    runner: Runner,
    inputs: PyTree,
    keys: Array,
    allow_prefetch: bool,
) -> tuple[Runner, Record]:
    """Scan `step` over time, and restart each environment whose episode has ended.

    Args:
        step: Maps the runner and one row of `inputs` to the runner, `done` [N] and a record.
        restart: Maps keys [B] and B rows of the runner to the starts of the next episodes.
        runner: The state of the environments, [N, ...].
        inputs: A pytree of arrays [T, ...].
        keys: The keys for `restart`, [T, N].
        allow_prefetch: If false, a reset in step t always uses row t of `keys`.
    """
    backend, restart = get_backend(), jax.jit(restart, inline=True)
    model, traced = backend.cost_model, restart.trace(keys[0], runner).jaxpr.jaxpr
    cost = estimate_cost(traced)

    def step_and_reset(runner: Runner, row: tuple[PyTree, Array]) -> tuple[Runner, Record]:
        runner, done, record = step(runner, row[0])
        return update_rows(done, restart, row[1], runner, model), record

    if cost.equation_count < _MIN_PREFETCH_EQUATIONS:
        return backend.scan(step_and_reset, runner, (inputs, keys), unroll=_UNROLL)
    row_count, leaf_count = keys.shape[1], len(jax.tree.leaves(runner))
    reads_last_state = any(get_used_arguments(traced)[-leaf_count:])
    if reads_last_state or not allow_prefetch:
        return jax.lax.scan(step_and_reset, runner, (inputs, keys))

    # A long reset takes its key when the previous episode starts, so it can run ahead of time.
    # If its cost is mostly per call and not per row, one call then serves all environments.
    should_prefetch = plan_chunks(cost, row_count, leaf_count, model) is None

    def step_and_prefetch(carry: tuple[Runner, _Prefetch], row: tuple[PyTree, Array]) -> PyTree:
        runner, done, record = step(carry[0], row[0])
        prefetch = carry[1]
        if should_prefetch:
            prefetch = _refill_starts(restart, prefetch, done)
            runner = update_rows(done, lambda starts, _: starts, prefetch.starts, runner, model)
        else:
            runner = update_rows(done, restart, prefetch.keys, runner, model)
        next_keys = select_rows(done, row[1], prefetch.keys)
        return (runner, _Prefetch(next_keys, prefetch.starts, prefetch.is_valid & ~done)), record

    # The first row of `keys` wraps around to the last step, after which no key is used.
    start = runner, _Prefetch(keys[0], runner, jnp.zeros(row_count, bool))
    (runner, _), records = jax.lax.scan(step_and_prefetch, start, (inputs, jnp.roll(keys, -1, 0)))
    return runner, records


def _refill_starts(
    restart: Callable[[Array, PyTree], PyTree], prefetch: _Prefetch, done: Array
) -> _Prefetch:
    """Compute the starts of all environments, if one that is `done` has no valid start."""

    def compute_starts(old: _Prefetch) -> _Prefetch:
        return _Prefetch(old.keys, restart(old.keys, old.starts), jnp.ones_like(old.is_valid))

    return branch_on_any(done & ~prefetch.is_valid, compute_starts, prefetch)
