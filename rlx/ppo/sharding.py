"""The layout of a batch across devices, and its arrangement as sequences for gradient steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx.backend import CompressedInputs, get_backend
from rlx.ppo.batch import Batch
from rlx.trees import Tree
from rlx.types import MeshAxes


class Sharding(NamedTuple):
    """How one update is distributed. The default is a single device."""

    axis: MeshAxes = ()
    """The mesh axes over which the environments are sharded."""
    gather_axis: MeshAxes = ()
    """Equal to `axis` if every device gets the whole rollout before the gradient steps."""


SINGLE_DEVICE = Sharding()


def gather_columns(tree: Tree, axis: MeshAxes) -> Tree:
    """Concatenate the shards [T, B, ...] of all devices along B."""
    if not axis:
        return tree
    return jax.tree.map(
        lambda x: get_backend().all_gather(x, axis),
        tree,
        is_leaf=lambda x: isinstance(x, CompressedInputs),
    )


def shard_columns(tree: Tree, axis: MeshAxes) -> Tree:
    """Return this device's shard of the second axis of each array."""

    def slice_leaf(x: Array) -> Array:
        size = x.shape[1] // jax.lax.axis_size(axis)
        return jax.lax.dynamic_slice_in_dim(x, size * jax.lax.axis_index(axis), size, axis=1)

    return jax.tree.map(slice_leaf, tree) if axis else tree


def arrange_sequences(
    batch: Batch, minibatches: Array, is_recurrent: bool, gather_axis: MeshAxes
) -> tuple[Batch, Array]:
    """Return the sequences of all devices along `gather_axis`, and `minibatches` as their indices.

    For a feed-forward network, every step becomes a sequence of length 1.
    """
    length, shard_size = batch.first.shape
    if not is_recurrent:
        batch = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[None], batch)
    if gather_axis and not is_recurrent:  # the gathered steps are ordered by device
        time, env = jnp.divmod(minibatches, shard_size * jax.lax.axis_size(gather_axis))
        minibatches = (env // shard_size * length + time) * shard_size + env % shard_size
    return gather_columns(batch, gather_axis), minibatches
