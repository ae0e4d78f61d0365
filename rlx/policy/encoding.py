"""Converts a caller's observation to the arrays that the network was trained on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, PyTreeDef

from rlx.env import Categories
from rlx.types import Observation, PyTree


class _LeafSpec(NamedTuple):
    """The format of one leaf of `ts.obs` or `ts.critic_obs`."""

    label: str  # of the whole pytree, for error messages
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    categories: Categories | None

    def __str__(self) -> str:
        return f"{self.label}'s {self.name!r}" if self.name else self.label

    def to_array(self, value: object) -> PyTree:
        if isinstance(value, jax.Array):
            return value
        array = np.asarray(value)
        if array.dtype.kind in "OUS":
            raise ValueError(f"{self} must be numeric, not {value!r}")
        # JAX would truncate a large int64 to 32 bits.
        return array.astype(self.dtype) if self.dtype.kind == "f" else array

    def encode_array(self, x: Array) -> tuple[Array, Array]:
        """Return `x` in the format of `ts.obs`, and whether each observation in it is valid."""
        if self.categories and (x.dtype.kind in "iu" or x.shape[-1:] != self.shape):
            self._require_shape(x, self.categories.shape)
            x = self.categories.one_hot(x)
            return x, x.sum(-1) == len(self.categories.sizes)
        self._require_shape(x, self.shape)
        valid = jnp.isfinite(x).all(tuple(range(x.ndim - len(self.shape), x.ndim)))
        if self.dtype == bool:
            return x if x.dtype == bool else x > 0, valid
        return x.astype(self.dtype) if self.dtype.kind == "f" else x, valid

    def _require_shape(self, x: Array, shape: tuple[int, ...]) -> None:
        # A set or a grid may have another size if the network supports it, but a vector may not.
        if x.ndim < len(shape) or (len(shape) == 1 and x.shape[-1:] != shape):
            raise ValueError(f"{self} has shape {x.shape}, but the policy needs {shape}")


def _format_path(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


@dataclass(frozen=True)
class Encoding:
    """The format of an environment's `ts.obs`, and the conversion to it from other formats.

    Leaves are matched by path, so dicts, tuples and dataclasses with the same names are
    interchangeable. A categorical leaf may be an integer or already one-hot.
    """

    structure: PyTreeDef
    specs: tuple[_LeafSpec, ...]

    @classmethod
    def from_obs(
        cls,
        obs: Observation,
        categories: Mapping[str, Categories],
        batch_axes: int = 0,
        label: str = "the observation",
    ) -> "Encoding":
        """Return the encoding of the example `obs`. `categories` is `Env.obs_categories`."""
        leaves, structure = jax.tree.flatten_with_path(obs)
        named = ((_format_path(path), x) for path, x in leaves)
        specs = (
            _LeafSpec(label, name, x.shape[batch_axes:], np.dtype(x.dtype), categories.get(name))
            for name, x in named
        )
        return cls(structure, tuple(specs))

    @classmethod
    def from_critic_obs(cls, critic_obs: Observation) -> "Encoding | None":
        """Return the encoding of `critic_obs` [N, ...], or None if it contains no array."""
        has_arrays = jax.tree.leaves(critic_obs)
        return cls.from_obs(critic_obs, {}, 1, "critic_obs") if has_arrays else None

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.specs)

    def extract_arrays(self, obs: Observation) -> list[Array]:
        """Return the array of each leaf from `obs`, which may contain lists and Python numbers."""
        leaves = jax.tree.leaves_with_path(
            obs, lambda path, _: _format_path(path) in self._names, is_leaf_takes_path=True
        )
        by_name = {_format_path(path): leaf for path, leaf in leaves}
        if "" in by_name and len(self.specs) == 1:
            return [self.specs[0].to_array(obs)]
        if missing := ", ".join(map(repr, sorted(self._names - by_name.keys()))):
            raise ValueError(f"{self.specs[0].label} lacks {missing}")
        return [spec.to_array(by_name[spec.name]) for spec in self.specs]

    def encode_arrays(
        self, arrays: list[Array], batch_shape: tuple[int, ...] | None = None
    ) -> tuple[Observation, Array]:
        """Return `arrays` as `ts.obs` [..., *shape], and whether each is valid, bool [...].

        Raise ValueError unless all have `batch_shape`, which defaults to that of the first array.
        """
        leaves, valid = zip(*map(_LeafSpec.encode_array, self.specs, arrays), strict=True)
        batch_shape = valid[0].shape if batch_shape is None else batch_shape
        for spec, leaf, is_valid in zip(self.specs, leaves, valid, strict=True):
            if is_valid.shape != batch_shape:
                expected = batch_shape + spec.shape
                raise ValueError(f"{spec} has shape {leaf.shape}, but the policy needs {expected}")
        return jax.tree.unflatten(self.structure, leaves), jnp.stack(valid).all(0)

    def make_zeros(self, batch_shape: tuple[int, ...]) -> Observation:
        """Return an observation of zeros, [*batch_shape, ...]."""
        zeros = [jnp.zeros(batch_shape + spec.shape, spec.dtype) for spec in self.specs]
        return jax.tree.unflatten(self.structure, zeros)

    def decode_obs(self, obs: Observation) -> dict[str, np.ndarray]:
        """Return the arrays of `obs` [B, ...] by name, with one-hot categories as integers."""
        arrays = {}
        for spec, leaf in zip(self.specs, jax.tree.leaves(obs), strict=True):
            if categories := spec.categories:
                segments = np.split(leaf, np.cumsum(categories.sizes)[:-1], -1)
                values = np.stack([x.argmax(-1) for x in segments], -1) + categories.start
                leaf = values.reshape(-1, *categories.shape)
            arrays[spec.name] = leaf
        return arrays
