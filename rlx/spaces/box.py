"""Continuous actions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rlx.spaces.base import Space, convert_to_integers
from rlx.spaces.decision import Choices
from rlx.spaces.heads import Gaussian, Head
from rlx.types import Mask

_FLOAT32 = np.finfo(np.float32)
_UNBOUNDED = 1e18  # a larger bound means infinity: environments often use the float32 maximum


class Bounds(NamedTuple):
    """The mask of a `Box`: the interval of the legal actions in one state.

    Both bounds are inclusive, are broadcast to the shape of the action, and may be infinite.
    """

    low: ArrayLike
    high: ArrayLike


def contains_bounds(mask: Mask) -> bool:
    """Return whether `mask`, of continuous actions, has a non-empty array that is not boolean."""
    return any(np.size(x) and jnp.result_type(x).kind != "b" for x in jax.tree.leaves(mask))


@dataclass(frozen=True, init=False)
class Box(Space):
    """Continuous actions, float32 [*shape], sampled from a Gaussian and clipped to the bounds.

    The initial mean is (low + high) / 2, and the initial standard deviation is (high − low) / 2.
    The mask is the empty array `Box.MASK`, or `Bounds` that depend on the state. With `Bounds`,
    the Gaussian is truncated to them instead of clipped.

    Args:
        low: The lower bounds, broadcast to `shape`.
        high: The upper bounds, broadcast to `shape`.
        shape: The shape of one action.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    scaled: bool = field(default=True, repr=False)

    MASK = np.ones(0, bool)

    def __init__(self, low: ArrayLike, high: ArrayLike, shape: Sequence[int]) -> None:
        if np.ndim(shape) != 1 or min(convert_to_integers("shape", shape), default=1) < 1:
            raise ValueError(f"shape must be a tuple of sizes, such as (2,), not {shape!r}")
        object.__setattr__(self, "shape", convert_to_integers("shape", shape))
        for name, bound in (("low", low), ("high", high)):
            flat = np.broadcast_to(np.asarray(bound, float), self.shape).ravel()
            object.__setattr__(self, name, tuple(flat.tolist()))
        if not np.less_equal(self.low, self.high).all():
            raise ValueError(f"Box requires low <= high, but low is {low} and high is {high}")

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        size, limits = 2 * math.prod(self.shape), tuple(np.concatenate(self._limits).tolist())
        if not self.scaled:
            return (Gaussian(size, limits=limits),)
        low, high = (np.clip(bound, -_UNBOUNDED, _UNBOUNDED) for bound in (self.low, self.high))
        bounded = (low > -_UNBOUNDED) & (high < _UNBOUNDED)
        center = np.where(bounded, (low + high) / 2, np.clip(0, low + 1, high - 1))
        scale = np.where(bounded & (low < high), (high - low) / 2, 1)
        return (Gaussian(size, center=tuple(center), scale=tuple(scale), limits=limits),)

    @cached_property
    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        """`low` and `high`, rounded inward if float32 cannot represent them."""
        low, high = _round_up(np.array(self.low)), -_round_up(-np.array(self.high))
        return np.minimum(low, high), high

    def head_mask(self, mask: Mask, earlier: Choices) -> Array:
        if not contains_bounds(mask):
            return jnp.asarray(self.MASK)
        if isinstance(mask, Mapping) and mask.keys() == set(Bounds._fields):  # as in an export
            mask = Bounds(**mask)
        try:
            pair = mask if isinstance(mask, tuple | list) else ()
            low, high = (jnp.broadcast_to(jnp.asarray(x, jnp.float32), self.shape) for x in pair)
        except (TypeError, ValueError):
            raise ValueError(
                f"the mask of a Box must be Box.MASK, or Bounds(low, high) that broadcast to "
                f"{self.shape}, but has the shapes {jax.tree.map(np.shape, mask)}"
            ) from None
        # Rounded to nearest like the bounds, so that Bounds(0.1, 0.1) intersects Box(0, 0.1).
        lowest, highest = np.clip([self.low, self.high], _FLOAT32.min, _FLOAT32.max).astype("f")
        low, high = jnp.maximum(low.ravel(), lowest), jnp.minimum(high.ravel(), highest)
        return jnp.concatenate(
            [jnp.where(low <= high, jnp.clip(x, *self._limits), x) for x in (low, high)]
        )

    def to_action(self, choices: Choices) -> Array:
        return jnp.clip(choices[0], *self._limits).reshape(self.shape)

    def to_choices(self, action: Array) -> Choices:
        return (jnp.ravel(action),)

    @property
    def no_action(self) -> Array:
        return jnp.full(self.shape, jnp.nan, jnp.float32)

    def with_parametrization(self, *, scaled: bool, combined: bool) -> "Box":
        space = Box(np.reshape(self.low, self.shape), np.reshape(self.high, self.shape), self.shape)
        object.__setattr__(space, "scaled", scaled)
        return space


def _round_up(bound: np.ndarray) -> np.ndarray:
    """Round `bound` up to float32. A positive result is normal, because XLA flushes subnormals."""
    rounded = np.clip(bound, _FLOAT32.min, _FLOAT32.max).astype(np.float32)
    rounded = np.where(rounded < bound, np.nextafter(rounded, _FLOAT32.max), rounded)
    return np.where(rounded > 0, np.maximum(rounded, _FLOAT32.tiny), rounded)
