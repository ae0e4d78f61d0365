"""Operations on pytrees of arrays."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import KeyPath

from rlx.types import PyTree

Tree = TypeVar("Tree")


def select_rows(flags: Array, new: Tree, old: Tree) -> Tree:
    """Return `new` where `flags` is set and `old` elsewhere. Its axes lead those of every leaf."""

    def select_leaf(a: Array, b: Array) -> Array:
        return jnp.where(flags.reshape(flags.shape + (1,) * (a.ndim - flags.ndim)), a, b)

    return jax.tree.map(select_leaf, new, old)


def cast_like(tree: Tree, reference: PyTree) -> Tree:
    """Return `tree` with the dtypes of `reference`. Raise ValueError if a shape differs."""

    def cast_leaf(path: KeyPath, x: Array, expected: Array) -> Array:
        if x.shape != expected.shape:
            name = jax.tree_util.keystr(path).lstrip(".")
            raise ValueError(f"{name} changes shape between steps: {x.shape} and {expected.shape}")
        return x if is_prng_key(expected) else jax.lax.convert_element_type(x, expected.dtype)

    return jax.tree.map_with_path(cast_leaf, tree, reference)


def is_prng_key(leaf: object) -> bool:
    """Return whether `leaf` is a typed PRNG key."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def unwrap_key(leaf: PyTree) -> PyTree:
    """Return the raw data of `leaf` if it is a typed PRNG key, and otherwise `leaf`."""
    return jax.random.key_data(leaf) if is_prng_key(leaf) else leaf


def strip_weak_types(tree: PyTree) -> PyTree:
    """Convert each leaf to a strongly typed array, so that its type is constant in a loop."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)


def recreate_empty_arrays(tree: Tree) -> Tree:
    """Return `tree` with a new constant for each array of size 0, such as the mask of a `Box`.

    The compiler of jax 0.11.2 has a segmentation fault if `jax.shard_map` uses an empty input.
    """
    return jax.tree.map(lambda x: x if x.size else jnp.zeros(x.shape, x.dtype), tree)
