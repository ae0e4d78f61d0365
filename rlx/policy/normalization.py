"""Running moments, and the normalization of observations with them."""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx.networks.layers import get_named_leaves
from rlx.networks.protocol import Network, get_network_properties
from rlx.types import MeshAxes, Observation, PyTree

ObsMoments: TypeAlias = Any
"""A pytree like an observation, with `Moments` for each normalized leaf and None for the others."""

MAX_Z_SCORE = 10.0  # so that a rare feature cannot dominate the inputs
_RESOLUTION = 1e-6  # a standard deviation below this fraction of the mean is float32 rounding error
_EPSILON = 1e-36
_ELEMENTWISE: Any = object()  # in place of a mask: each element has its own moments


class Moments(NamedTuple):
    """The mean and the variance of each feature."""

    mean: Array
    variance: Array

    @classmethod
    def from_batch(cls, x: Array, axis: MeshAxes, weight: Array | None = None) -> "Moments":
        """Return the moments of `x` [T, N, ...] over its first two axes. `weight` has mean 1."""

        def compute_mean(x: Array) -> Array:
            return jax.lax.pmean((x if weight is None else x * weight).mean((0, 1)), axis)

        mean = compute_mean(x := x.astype(jnp.float32))
        return cls(mean, compute_mean(jnp.square(x - mean)))

    def merge_with(self, other: "Moments", weight: Array) -> "Moments":
        """Return the moments of a mixture in which `other` has the fraction `weight`."""
        delta = other.mean - self.mean
        variance = (1 - weight) * (self.variance + weight * delta**2) + weight * other.variance
        return Moments(self.mean + weight * delta, variance)

    def to_z_score(self, x: Array) -> Array:
        """Return (x − mean) / standard deviation."""
        return (x - self.mean) * jax.lax.rsqrt(self.variance)

    def clamp_variance(self) -> "Moments":
        """Return these moments with a positive variance. The lower bound scales with the mean."""
        minimum = jnp.square(_RESOLUTION * self.mean) + _EPSILON
        return Moments(self.mean, jnp.maximum(self.variance, minimum))


def init_obs_moments(network: Network | None, obs: Observation, integers: bool) -> ObsMoments:
    """Estimate moments from the initial `obs` [N, ...], for integer leaves only if `integers`."""

    def estimate_moments(leaf: Array, mask: Array | None) -> Moments | None:
        if mask is None:
            return None
        # Initial states vary less than later states, and often not at all.
        mean, variance = _compute_moments(leaf[None], mask, ())
        return Moments(mean, jnp.maximum(variance, 1.0))

    return jax.tree.map(estimate_moments, obs, _get_normalization_masks(network, obs, integers))


def update_obs_moments(
    network: Network | None, moments: ObsMoments, obs: Observation, weight: Array, axis: MeshAxes
) -> ObsMoments:
    """Merge `obs` [T, N, ...] into `moments` with the fraction `weight`, unless that is None."""

    def update_leaf(x: Array, old: Moments | None, mask: Array) -> Moments | None:
        return old and old.merge_with(_compute_moments(x, mask, axis), weight).clamp_variance()

    if moments is None:
        return None
    flat_obs = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), obs)
    return jax.tree.map(update_leaf, obs, moments, _get_normalization_masks(network, flat_obs))


# The normalization mask of a network describes `obs`, so `critic_obs` is normalized elementwise.
init_critic_moments = partial(init_obs_moments, None)
update_critic_moments = partial(update_obs_moments, None)


def normalize_obs(network: Network | None, moments: ObsMoments, obs: Observation) -> Observation:
    """Return the clipped z-scores of `obs` [B, ...], or `obs` if `moments` is None."""

    def normalize_leaf(x: Array, leaf_moments: Moments | None, mask: Array) -> Array:
        if leaf_moments is None:
            return x
        expected = leaf_moments.mean.shape
        if (shape := x.shape[x.ndim - len(expected) :]) != expected:
            raise ValueError(f"an observation has shape {shape}, but had {expected} in training")
        z_score = jnp.clip(leaf_moments.to_z_score(x), -MAX_Z_SCORE, MAX_Z_SCORE)
        if mask is _ELEMENTWISE:
            return z_score
        if get_network_properties(network).raw_padding:
            # A nonzero input that equals its mean must stay nonzero, or it would read as padding.
            z_score = jnp.where((z_score == 0) & (x != 0), _EPSILON, z_score)
        # Padding stays zero, because the network detects it by that.
        mask = jnp.expand_dims(mask, tuple(range(mask.ndim, x.ndim)))
        return jnp.where(mask | (x != 0), z_score, 0)

    if moments is None:
        return obs
    return jax.tree.map(normalize_leaf, obs, moments, _get_normalization_masks(network, obs))


def _get_normalization_masks(
    network: Network | None, obs: Observation, integers: bool = True
) -> PyTree:
    """Return for each leaf of `obs` [B, ...] the rows that share moments, or None to skip it."""
    leaves, get_masks = get_named_leaves(obs), get_network_properties(network).counted
    masks = get_masks(obs) if get_masks else dict.fromkeys(leaves, _ELEMENTWISE)
    kinds = "fViu" if integers else "fV"  # the dtype kind of bfloat16 is V
    return jax.tree.unflatten(
        jax.tree.structure(obs),
        [
            masks.get(name) if np.dtype(x.dtype).kind in kinds else None
            for name, x in leaves.items()
        ],
    )


def _compute_moments(x: Array, mask: Array, axis: MeshAxes) -> Moments:
    """Return the moments of `x` [T, N, ...] over the rows that `mask` [T N, ...] selects."""
    if mask is _ELEMENTWISE:
        return Moments.from_batch(x, axis)
    x, row_axes = jax.lax.collapse(x, 0, 2).astype(jnp.float32), tuple(range(mask.ndim))
    is_selected = jnp.expand_dims(mask, tuple(range(mask.ndim, x.ndim)))
    count = jnp.maximum(jax.lax.psum(mask.sum(), axis), 1)
    mean = jax.lax.psum(jnp.where(is_selected, x, 0).sum(row_axes), axis) / count
    squares = jnp.where(is_selected, (x - mean) ** 2, 0).sum(row_axes)
    return Moments(mean, jax.lax.psum(squares, axis) / count)
