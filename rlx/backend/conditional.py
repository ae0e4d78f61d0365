"""Work that only some rows of a batch need, such as resetting the environments that are done."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from rlx.backend.cost import Cost, estimate_cost
from rlx.trees import Tree, select_rows
from rlx.types import PyTree

_MIN_CHUNK_COUNT = 8  # a batch of fewer chunks saves too little for the second compilation
_MIN_ROW_OPERATIONS = 2_000  # a cheaper row costs less than a sample's gradient steps


class CostModel(NamedTuple):
    """A device's overheads, in elementwise operations that take as long."""

    operations_per_launch: int  # for each equation of a jaxpr
    operations_per_branch: int  # skipping less work than this saves no time

    def get_total(self, cost: Cost) -> int:
        """Return the operations of `cost`, with the overhead of its equations."""
        return cost.equation_count * self.operations_per_launch + cost.operation_count


def run_if_any(
    flags: Array, function: Callable[[Tree], Tree], value: Tree, model: CostModel
) -> Tree:
    """Return `function(value)`, which must equal `value` if no entry of `flags` is set.

    The call is skipped in that case, unless it is cheaper than a branch.
    """
    function = jax.jit(function, inline=True)  # traced once for the estimate and the call
    if model.operations_per_branch and (  # a free branch needs no estimate
        model.get_total(_trace_cost(function, value)) < model.operations_per_branch
    ):
        return function(value)
    return branch_on_any(flags, function, value)


def branch_on_any(flags: Array, function: Callable[[Tree], Tree], value: Tree) -> Tree:
    """Return `function(value)` if a flag is set, in any vmapped trial, and otherwise `value`."""
    return jax.lax.cond(_max_over_vmap(flags.any()), function, lambda value: value, value)


def update_rows(
    flags: Array,
    function: Callable[[PyTree, Tree], Tree],
    inputs: PyTree,
    rows: Tree,
    model: CostModel,
) -> Tree:
    """Return `function(inputs, rows)` in the rows where `flags` is set, and `rows` elsewhere.

    If `function` is costly and few flags are set, it runs on chunks of the flagged rows only. A
    row gets the same inputs either way, so the choice changes no result beyond rounding.

    Args:
        flags: Booleans, [N].
        function: Maps any number of rows of `inputs` and `rows` to new rows, each independently.
        inputs: A pytree of arrays [N, ...].
        rows: A pytree of arrays [N, ...].
        model: The overheads of the device.
    """
    row_count, function = len(flags), jax.jit(function, inline=True)

    def update_all_rows(rows: Tree) -> Tree:
        return select_rows(flags, function(inputs, rows), rows)

    cost = _trace_cost(function, inputs, rows)
    if (plan := plan_chunks(cost, row_count, len(jax.tree.leaves(rows)), model)) is None:
        return run_if_any(flags, update_all_rows, rows, model)
    chunk_size, max_chunk_count = plan

    def update_chunk(flagged: Array, chunk_index: Array, rows: Tree) -> Tree:
        indices = jax.lax.dynamic_slice_in_dim(flagged, chunk_index * chunk_size, chunk_size)
        chunk = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), (inputs, rows))
        return jax.tree.map(
            lambda x, new: x.at[indices].set(new, mode="drop"), rows, function(*chunk)
        )

    def update_chunks(rows: Tree) -> Tree:
        # The padding is out of range, so its results are dropped.
        flagged = jnp.flatnonzero(flags, size=max_chunk_count * chunk_size, fill_value=row_count)
        return jax.lax.fori_loop(jnp.int32(0), chunk_count, partial(update_chunk, flagged), rows)

    chunk_count = _max_over_vmap(-(-flags.sum(dtype=jnp.int32) // chunk_size))
    return jax.lax.cond(chunk_count > max_chunk_count, update_all_rows, update_chunks, rows)


def plan_chunks(
    cost: Cost, row_count: int, leaf_count: int, model: CostModel
) -> tuple[int, int] | None:
    """Return the chunk size, and the maximum chunk count that is faster than one batch.

    The result is None if chunks would save little.

    Args:
        cost: The cost of updating all `row_count` rows.
        row_count: The size of the batch.
        leaf_count: The number of arrays that each chunk gathers and scatters.
        model: The overheads of the device.
    """
    row_operations = max(cost.operation_count // row_count, 1)
    overhead = (cost.equation_count + 8 * leaf_count) * model.operations_per_launch
    # A product with a single row is limited by reading its matrix, so a second row is nearly free.
    min_size = 2 if 2 * cost.matmul_operation_count > cost.operation_count else 1
    chunk_size = max(overhead // row_operations, min_size)  # a smaller one is mostly overhead
    if row_operations < _MIN_ROW_OPERATIONS or chunk_size * _MIN_CHUNK_COUNT > row_count:
        return None
    # A row costs up to twice as much in a chunk, where it is vectorized less.
    return chunk_size, cost.operation_count // (overhead + 2 * chunk_size * row_operations)


def _trace_cost(function: jax.stages.Wrapped, *args: PyTree) -> Cost:
    return estimate_cost(function.trace(*args).jaxpr.jaxpr)


@custom_vmap
def _max_over_vmap(x: Array) -> Array:
    """Return the maximum over all enclosing `jax.vmap` axes, as an unbatched scalar.

    With a batched predicate, JAX would run both branches of a conditional.
    """
    return x


@_max_over_vmap.def_vmap
def _reduce_vmap_axis(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return _max_over_vmap(x.max()), False
