"""A first layer for observations that differ in few features, such as boards and one-hot vectors.

Each observation of a rollout is encoded once as the indices at which it differs from the mode. In
every epoch, the layer then sums a few rows of its weights instead of computing a dense product.
With finite weights, only the rounding changes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

from rlx.backend.interface import Backend, CompressedInputs
from rlx.types import MeshAxes

_MIN_FEATURE_COUNT = 256
_MIN_SIZE, _MAX_SIZE = 2**14, 2**26  # elements of all observations, which may be copied as floats
_MIN_SPARSITY = 10  # features per sparse index; below this, the dense product is faster
_UNROLL = 4  # rows of weights that one kernel sums
_MODE_SAMPLE_SIZE = 31  # observations from which the mode is estimated
_WORD_BITS = 31  # without the sign bit

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SparseTable:
    """N observations of I features. `indices` and `counts` are valid only if `is_sparse`."""

    inputs: Array  # [N, I]
    is_sparse: Array  # whether each feature has at most two values, and no count exceeds K
    mode: Array  # [I]
    delta: Array  # each feature's other value minus its mode, [I]
    indices: Array  # the features in which each observation differs, padded with I: [K, N]
    counts: Array  # the number of those indices, [N]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseBatch(CompressedInputs):
    """Observations as row indices of a table, so that shuffling copies only those indices."""

    rows: Array
    table: SparseTable = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the equivalent dense array."""
        return *self.rows.shape, self.table.inputs.shape[1]

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)


TableFunction = Callable[..., Array]  # takes a table, then arrays


def compress_inputs(inputs: Array, axis: MeshAxes) -> SparseBatch | None:
    """Return `inputs` [T, B, I] as a `SparseBatch`, or None if they are too small or too large."""
    size = inputs.size * jax.lax.axis_size(axis)
    if inputs.shape[-1] < _MIN_FEATURE_COUNT or not _MIN_SIZE <= size <= _MAX_SIZE:
        return None
    table = build_table(jax.lax.collapse(inputs, 0, 2), axis)
    rows = jnp.arange(len(table.inputs), dtype=jnp.int32)
    return SparseBatch(rows.reshape(inputs.shape[:2]), table)


@partial(jax.jit, static_argnames="axis")
def build_table(inputs: Array, axis: MeshAxes = ()) -> SparseTable:
    """Encode the observations `inputs` [N, I]. The devices along `axis` use the same mode."""
    x, (row_count, width) = jax.lax.stop_gradient(inputs), inputs.shape
    sample = x[np.linspace(0, row_count - 1, _MODE_SAMPLE_SIZE, dtype=int)]
    sample = jnp.concatenate([sample, x.min(0)[None], x.max(0)[None]])
    sample = jax.lax.all_gather(sample, axis, tiled=True) if axis else sample
    low, high = sample.min(0), sample.max(0)
    is_mode_high = (sample == high).sum(0) > len(sample) // 2
    mode, other = jnp.where(is_mode_high, high, low), jnp.where(is_mode_high, low, high)
    words = _pack_bits(x, mode, other)
    counts = jax.lax.population_count(words).sum(0)
    max_count = width // _MIN_SPARSITY // _UNROLL * _UNROLL
    is_sparse = (counts.max() <= max_count) & (words >= 0).all()

    def pop_highest_bit(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        words, indices = carry
        word, bit = np.arange(len(words), dtype=np.int32)[:, None], 31 - jax.lax.clz(words)
        last = jnp.where(bit < 0, -1, word * 32 + bit).max(0)
        words = jnp.where(word == last >> 5, words ^ 1 << (last & 31), words)
        column = jnp.where(last < 0, width, (last & 31) * len(words) + (last >> 5))
        return words, indices.at[k].set(column)

    padding = jnp.full((max_count, row_count), width, jnp.int32)
    _, indices = jax.lax.fori_loop(0, is_sparse * counts.max(), pop_highest_bit, (words, padding))
    mode, other = mode.astype(jnp.float32), other.astype(jnp.float32)
    return SparseTable(inputs, is_sparse, mode, other - mode, indices, counts)


def all_gather(backend: Backend, batch: SparseBatch, axis: MeshAxes) -> SparseBatch:
    """Concatenate the tables of the devices along `axis`, and return all their rows, [1, N]."""
    gather = partial(backend.all_gather, axis=axis)
    local = replace(batch.table, is_sparse=gather(batch.table.is_sparse[None, None]).all())
    counts = gather(local.counts[None])[0]
    # `inputs` is by far the largest field, and a sparse table does not need it.
    inputs = _branch_on_sparsity(
        lambda local: jnp.zeros_like(local.inputs, shape=(len(counts), len(local.mode))),
        lambda local: gather(local.inputs[None])[0],
    )(local)
    table = replace(local, inputs=inputs, indices=gather(local.indices), counts=counts)
    return SparseBatch(jnp.arange(len(counts))[None], table)


def _pack_bits(inputs: Array, mode: Array, other: Array) -> Array:
    """Return `inputs != mode` as bits, int32 [W, N]. A third value makes its word negative.

    Feature `i` is in word `i % W`, so that a CPU packs 8 words per vector instruction.
    """
    word_count = 8 * -(-len(mode) // (8 * _WORD_BITS))
    flags = jnp.where(inputs == mode, 0, jnp.where(inputs == other, 1, -1)).astype(jnp.int8)
    padding = jnp.zeros((len(inputs), -len(mode) % word_count), jnp.int8)  # `jnp.pad` is slower
    flags = optimization_barrier(jnp.concatenate(optimization_barrier((flags, padding)), 1))
    flags = flags.reshape(len(inputs), -1, word_count).astype(jnp.int32)
    bits = flags << np.arange(flags.shape[1], dtype=np.int32)[:, None]
    return optimization_barrier(jnp.bitwise_or.reduce(bits, axis=1)).T


def _get_dense_rows(table: SparseTable, rows: Array) -> Array:
    return table.inputs.at[rows].get(**_IN_BOUNDS).astype(jnp.float32)


def _multiply_dense(table: SparseTable, rows: Array, weights: Array) -> Array:
    return _get_dense_rows(table, rows) @ weights


def _multiply_dense_transposed(table: SparseTable, rows: Array, gradient: Array) -> Array:
    return _get_dense_rows(table, rows).T @ gradient


def _multiply_sparse(table: SparseTable, rows: Array, weights: Array) -> Array:
    def add_block(block: Array, total: Array) -> Array:
        columns = jax.lax.dynamic_slice_in_dim(table.indices, block * _UNROLL, _UNROLL)
        columns = columns.at[:, rows].get(**_IN_BOUNDS)
        deltas = table.delta.at[columns].get(mode="fill", fill_value=0)
        # Without the barrier, XLA would gather both again for every output.
        columns, deltas = optimization_barrier((columns % len(weights), deltas))
        for column, delta in zip(columns, deltas, strict=True):
            total += delta[:, None] * weights.at[column].get(**_IN_BOUNDS)
        return total

    start = jnp.broadcast_to(table.mode @ weights, (len(rows), weights.shape[1]))
    return jax.lax.fori_loop(0, -(-table.counts[rows].max() // _UNROLL), add_block, start)


def _multiply_sparse_transposed(table: SparseTable, rows: Array, gradient: Array) -> Array:
    def scatter_gradient(k: Array, total: Array) -> Array:
        columns = table.indices.at[k, rows].get(**_IN_BOUNDS)
        return total.at[columns].add(gradient, mode="drop", wrap_negative_indices=False)

    start = jnp.zeros((len(table.mode), gradient.shape[1]), gradient.dtype)
    total = jax.lax.fori_loop(0, table.counts[rows].max(), scatter_gradient, start)
    # Without the barrier, XLA fuses the result into a library call that makes three passes.
    gradient_sum = optimization_barrier(gradient.sum(0))
    return table.delta[:, None] * total + jnp.outer(table.mode, gradient_sum)


def _restore_inputs(table: SparseTable) -> SparseTable:
    """Return `table` with the `inputs` that `all_gather` may have replaced by zeros."""
    x, rows = table.inputs.astype(jnp.float32), np.arange(len(table.inputs))
    differs = jnp.zeros_like(x).at[rows, table.indices].set(1, mode="drop")
    missing = jnp.where(table.is_sparse, table.mode + differs * table.delta - x, 0)
    return replace(table, inputs=(x + jax.lax.stop_gradient(missing)).astype(table.inputs.dtype))


def _branch_on_sparsity(if_sparse: TableFunction, if_dense: TableFunction) -> TableFunction:
    @jax.custom_jvp
    def run_branch(table: SparseTable, *args: Array) -> Array:
        return jax.lax.cond(table.is_sparse, if_sparse, if_dense, table, *args)

    # A loop with a dynamic trip count has no reverse-mode derivative.
    run_branch.defjvp(partial(jax.jvp, lambda table, *xs: if_dense(_restore_inputs(table), *xs)))
    return run_branch


@jax.custom_vjp
def multiply_rows(table: SparseTable, rows: Array, weights: Array) -> Array:
    """Multiply the observations of `table` at the indices `rows` [B] by `weights` [I, O]."""
    return _branch_on_sparsity(_multiply_sparse, _multiply_dense)(table, rows, weights)


def _compute_backward(
    residuals: tuple[SparseTable, Array, Array], gradient: Array
) -> tuple[SparseTable, None, Array]:
    table, rows, weights = residuals
    _, pull_back = jax.vjp(lambda table: _multiply_dense(table, rows, weights), table)
    transposed = _branch_on_sparsity(_multiply_sparse_transposed, _multiply_dense_transposed)
    return pull_back(gradient)[0], None, transposed(table, rows, gradient)


multiply_rows.defvjp(lambda *args: (multiply_rows.fun(*args), args), _compute_backward)
