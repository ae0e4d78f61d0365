"""Discrete action spaces. Each defines `head_mask`, the legal choices of the next head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from rlx.masking import convert_mask
from rlx.spaces.base import Space, convert_to_integers
from rlx.spaces.decision import Choices
from rlx.spaces.heads import Categorical, Head
from rlx.types import Mask

MAX_SEPARATE_HEADS = 16
"""The largest number of independent heads that form one unit and are traced separately."""


@dataclass(frozen=True)
class Heads(Space):
    """The base class of discrete spaces. An action is an int32 array [len(sizes)].

    Args:
        sizes: The number of choices of each head.
        start: The value of the first choice in an action: one for all heads, or one per head.
    """

    sizes: tuple[int, ...]
    start: tuple[int, ...] = field(default=(0,), kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", convert_to_integers("sizes", self.sizes))
        start = np.broadcast_to(convert_to_integers("start", self.start), len(self.sizes))
        object.__setattr__(self, "start", tuple(start.tolist()))
        if min(self.sizes, default=0) < 1:
            raise ValueError(f"every head needs at least one choice, but sizes is {self.sizes}")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one action."""
        return (len(self.sizes),)

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        return tuple(Categorical(n, parents=tuple(range(i))) for i, n in enumerate(self.sizes))

    def to_action(self, choices: Choices) -> Array:
        return (jnp.stack(choices) + np.array(self.start, np.int32)).reshape(self.shape)

    def to_choices(self, action: Array) -> Choices:
        return tuple(jnp.reshape(action, len(self.sizes)) - np.array(self.start, np.int32))

    @property
    def no_action(self) -> Array:
        return jnp.array(self.start, jnp.int32).reshape(self.shape) - 1


class _BooleanMaskHeads(Heads):
    """Heads whose mask consists only of one boolean per choice."""

    def get_mask_arrays(self, mask: Mask) -> list[Array]:
        return jax.tree.leaves(mask)


class Discrete(_BooleanMaskHeads):
    """One of `n` actions. The action is an int32 scalar, and the mask is bool [n].

    Args:
        n: The number of actions.
        start: The value of the first action.
    """

    def __init__(self, n: int, start: int = 0) -> None:
        if np.ndim(n):
            raise ValueError(f"n must be one integer, not {n!r}: MultiDiscrete takes several")
        super().__init__((n,), start=(start,))

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def head_mask(self, mask: Mask, earlier: Choices) -> Array:
        return convert_mask(mask, self.sizes)


@dataclass(frozen=True, init=False)
class MultiDiscrete(_BooleanMaskHeads):
    """Independent heads. The mask is a tuple of one bool [size] array per head, or bool [Σ sizes].

    More than 16 heads are grouped into units, as in `Each`: one unit per period if `sizes` is
    periodic, and otherwise one unit per head.

    Args:
        sizes: The number of choices of each head.
        start: The value of the first choice: one for all heads, or one per head.
        shape: The shape of one action. By default it is [len(sizes)].
    """

    _shape: tuple[int, ...] = field(repr=False)
    _as_units: bool = field(default=False, repr=False)

    def __init__(
        self, sizes: npt.ArrayLike, start: npt.ArrayLike = 0, shape: Sequence[int] | None = None
    ) -> None:
        super().__init__(
            convert_to_integers("sizes", sizes), start=convert_to_integers("start", start)
        )
        object.__setattr__(self, "_shape", (len(self.sizes),) if shape is None else tuple(shape))
        if math.prod(self.shape) != len(self.sizes):
            raise ValueError(
                f"shape must have {len(self.sizes)} elements, one per head, but is {self.shape}"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @cached_property
    def _period(self) -> int | None:
        """The number of heads per unit, or None if `sizes` is not periodic."""
        count = len(self.sizes)
        if count > MAX_SEPARATE_HEADS:
            row_length = self.shape[-1:] if len(self.shape) > 1 else ()
            periods = (*row_length, *range(1, MAX_SEPARATE_HEADS + 1))
        else:
            periods = (*range(1, count // 3 + 1), count) if self._as_units else (count,)
        periodic = (n for n in periods if self.sizes == self.sizes[:n] * (count // n))
        return next((n for n in periodic if n <= MAX_SEPARATE_HEADS), None)

    @cached_property
    def _action_indices(self) -> list[np.ndarray]:
        """The indices into the flat action, [*units], for each entry of `heads`."""
        indices = np.arange(len(self.sizes))
        if self._period == len(indices):
            return list(indices)
        if self._period:
            return list(indices.reshape(-1, self._period).T)
        return [indices[np.equal(self.sizes, size)] for size in sorted(set(self.sizes))]

    @cached_property
    def _logit_indices(self) -> list[np.ndarray]:
        """The indices into the logits, [*units, size], for each entry of `heads`."""
        offsets = np.cumsum((0, *self.sizes))
        pairs = zip(self._action_indices, self.heads, strict=True)
        return [offsets[indices][..., None] + np.arange(head.size) for indices, head in pairs]

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        optional = len(self.sizes) > MAX_SEPARATE_HEADS
        return tuple(
            Categorical(self.sizes[indices.flat[0]], indices.shape, optional=optional)
            for indices in self._action_indices
        )

    def with_parametrization(self, *, scaled: bool, combined: bool) -> "MultiDiscrete":
        space = MultiDiscrete(self.sizes, self.start, self.shape)
        object.__setattr__(space, "_as_units", combined)
        return space

    def split_logits(self, logits: Array) -> list[Array]:
        if not self._period:
            return [logits[..., indices] for indices in self._logit_indices]
        rows = logits.reshape(*logits.shape[:-1], *self.heads[0].units, -1)
        return jnp.split(rows, np.cumsum(self.sizes[: self._period])[:-1].tolist(), -1)

    def join_logits(self, head_logits: Sequence[Array]) -> Array:
        if self._period:
            return jax.lax.collapse(jnp.concatenate(head_logits, -1), -1 - len(self.heads[0].units))
        joined = jnp.concatenate([jax.lax.collapse(x, -2) for x in head_logits], -1)
        return joined[..., np.concatenate(self._logit_indices, None).argsort()]

    def to_action(self, choices: Choices) -> Array:
        if self._period:
            flat = jnp.stack(choices, -1).ravel()
        else:
            flat = jnp.concatenate(choices)[np.concatenate(self._action_indices).argsort()]
        return (flat + np.array(self.start, np.int32)).reshape(self.shape)

    def to_choices(self, action: Array) -> Choices:
        flat = jnp.reshape(action, len(self.sizes)) - np.array(self.start, np.int32)
        return tuple(flat[indices] for indices in self._action_indices)

    def parse_mask(self, mask: Mask) -> Mask:
        if isinstance(mask, tuple | list) and len(mask) == len(self.sizes):
            mask = [convert_mask(x, (size,)) for x, size in zip(mask, self.sizes, strict=True)]
            is_per_head = len(mask) == len(self.heads) and not self.heads[0].units
            return mask if is_per_head else self.split_logits(jnp.concatenate(mask))
        if isinstance(mask, tuple) and self.shape[1:] and len(mask) == self.shape[0]:
            mask = jnp.concatenate(jax.tree.leaves(mask))  # one entry per row of the action
        if isinstance(mask, tuple) or jnp.asarray(mask).size != self.num_logits:
            raise ValueError(
                f"expected a mask for each of {len(self.sizes)} heads, or one of "
                f"{self.num_logits} entries, but got shapes {jax.tree.map(np.shape, mask)}"
            )
        return self.split_logits(convert_mask(jnp.asarray(mask).ravel(), (self.num_logits,)))

    def head_mask(self, mask: Mask, earlier: Choices) -> Array:
        return mask[len(earlier)]


class Joint(_BooleanMaskHeads):
    """Heads with one mask, bool [*sizes], that marks the legal combinations of their choices.

    Args:
        sizes: The number of choices of each head.
    """

    def head_mask(self, mask: Mask, earlier: Choices) -> Array:
        remaining = convert_mask(mask, self.sizes)
        for choice in earlier:  # Indexing under vmap does not convert to ONNX.
            remaining = (remaining.T & (jnp.arange(len(remaining)) == choice)).any(-1).T
        return remaining.any(axis=tuple(range(1, remaining.ndim)))

    def with_parametrization(self, *, scaled: bool, combined: bool) -> "Joint":
        return (_FlatJoint if combined else Joint)(self.sizes, start=self.start)


class _FlatJoint(Joint):
    """A `Joint` space with one head, which has a logit for each combination."""

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        return (Categorical(math.prod(self.sizes), axes=self.sizes),)

    def head_mask(self, mask: Mask, earlier: Choices) -> Array:
        return convert_mask(mask, self.sizes).ravel()

    def to_action(self, choices: Choices) -> Array:
        return super().to_action(jnp.unravel_index(choices[0], self.sizes))

    def to_choices(self, action: Array) -> Choices:
        indices = jnp.stack(super().to_choices(action))
        in_range = ((indices >= 0) & (indices < np.array(self.sizes))).all()
        return (jnp.where(in_range, jnp.ravel_multi_index(tuple(indices), self.sizes, "clip"), -1),)


@dataclass(frozen=True)
class Dependent(Heads):
    """Heads whose masks are computed from the earlier choices.

    >>> def mask_above_first(mask, earlier):
    ...     return jnp.arange(3) > earlier[0] if earlier else mask
    >>> Dependent((3, 3), mask_above_first).head_mask(jnp.ones(3, bool), (jnp.int32(1),)).tolist()
    [False, False, True]

    Args:
        sizes: The number of choices of each head.
        rule: A pure function `rule(mask, earlier)`. `mask` is the mask of the time step, any pytree
            of arrays, and `earlier` is the tuple of the preceding choices. It returns bool [size]
            for the next head, which is all False if that head is inactive.
    """

    rule: Callable[[Mask, Choices], Array]

    def head_mask(self, mask: Mask, earlier: Choices) -> Array:
        return convert_mask(self.rule(mask, earlier), (self.sizes[len(earlier)],))
