"""Action spaces that are composed of other spaces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx.errors import make_name_error, require_integer
from rlx.spaces.base import Space
from rlx.spaces.box import Bounds, contains_bounds
from rlx.spaces.decision import Choices
from rlx.spaces.discrete import MAX_SEPARATE_HEADS
from rlx.spaces.heads import Categorical, Head
from rlx.types import Action, Mask, PyTree

PartKey: TypeAlias = Any
"""The key of a part: any dictionary key in a `Dict`, and an index in a `Tuple`."""


def _require_space(space: object) -> None:
    if not isinstance(space, Space):
        raise ValueError(f"space must be one of rlx.spaces, not {space!r}")


@dataclass(frozen=True)
class Each(Space):
    """An action in `space` for each of `count` units. The action and the mask gain a leading axis.

    A unit with an empty mask is inactive, and all units may be inactive. The logits are an array
    [B, count, space.num_logits], flattened to [B, num_logits].

    >>> from rlx.spaces import Discrete
    >>> space = Each(Discrete(3), 2)
    >>> space.to_action(space.sample(jax.random.key(0), jnp.eye(3)[1:] > 0).choices).tolist()
    [1, 2]

    Args:
        space: The action space of one unit.
        count: The number of units.
    """

    space: Space
    count: int

    def __post_init__(self) -> None:
        _require_space(self.space)
        object.__setattr__(self, "count", require_integer("count", self.count, 1))

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        return tuple(
            replace(head, units=(self.count, *head.units), optional=True)
            for head in self.space.heads
        )

    def parse_mask(self, mask: Mask) -> Mask:
        # The empty mask of a continuous part needs no unit axis, and neither does a scalar bound.
        mask = jax.tree.map(lambda x: jnp.asarray(x) if np.size(x) else None, mask)
        if not all(isinstance(head, Categorical) for head in self.heads):
            mask = jax.tree.map(lambda x: x if x.ndim else jnp.full(self.count, x), mask)
        if any(x.shape[:1] != (self.count,) for x in jax.tree.leaves(mask)):
            raise ValueError(
                f"every array of the mask needs a leading axis of {self.count} units, "
                f"but the shapes are {jax.tree.map(np.shape, mask)}"
            )
        return jax.vmap(self.space.parse_mask, axis_size=self.count)(mask)

    def head_mask(self, mask: Mask, earlier: Choices) -> Array:
        return jax.vmap(self.space.head_mask, axis_size=self.count)(mask, earlier)

    def get_mask_arrays(self, mask: Mask) -> list[Array]:
        return self.space.get_mask_arrays(mask)

    def to_action(self, choices: Choices) -> Action:
        return jax.vmap(self.space.to_action)(choices)

    def to_choices(self, action: Action) -> Choices:
        return jax.vmap(self.space.to_choices)(action)

    @property
    def no_action(self) -> Action:
        return jax.vmap(lambda: self.space.no_action, axis_size=self.count)()

    def with_parametrization(self, *, scaled: bool, combined: bool) -> "Each":
        return Each(self.space.with_parametrization(scaled=scaled, combined=combined), self.count)

    def split_logits(self, logits: Array) -> list[Array]:
        return self.space.split_logits(logits.reshape(*logits.shape[:-1], self.count, -1))

    def join_logits(self, head_logits: Sequence[Array]) -> Array:
        return jax.lax.collapse(self.space.join_logits(head_logits), -2)


@dataclass(frozen=True, init=False)
class Dict(Space):
    """Named parts, discrete or continuous. The action and the mask are dicts with those names.

    Discrete parts choose first, in the order of the arguments, which is also the order of the
    logits. With at most 16 parts, each part is conditioned on the preceding choices. The mask may
    omit continuous parts. It may also be one vector that concatenates the masks of independent
    discrete heads.

    Args:
        spaces: The parts by name.
        **named: Further parts.
    """

    parts: tuple[tuple[PartKey, Space], ...]

    def __init__(self, spaces: Mapping[PartKey, Space] | None = None, /, **named: Space) -> None:
        parts = {**(spaces or {}), **named}
        if not parts:
            raise ValueError(f"{type(self).__name__} needs at least one part, but spaces is empty")
        for space in parts.values():
            _require_space(space)
        ordered = sorted(parts.items(), key=lambda part: not part[1].is_maskable)
        object.__setattr__(self, "parts", tuple(ordered))

    def __getitem__(self, name: PartKey) -> Space:
        return dict(self.parts)[name]

    @cached_property
    def heads(self) -> tuple[Head, ...]:
        heads: list[Head] = []
        for _, space in self.parts:
            earlier = [(i, x.units) for i, x in enumerate(heads) if isinstance(x, Categorical)]
            offset, earlier = len(heads), earlier if len(self.parts) <= MAX_SEPARATE_HEADS else []
            for head in space.heads:
                external = (index for index, units in earlier if units in ((), head.units))
                heads.append(
                    replace(head, parents=(*external, *(offset + i for i in head.parents)))
                )
        return tuple(heads)

    def parse_mask(self, mask: Mask) -> Mask:
        return [space.parse_mask(part_mask) for space, part_mask in self._split_mask(mask)]

    def head_mask(self, mask: Mask, earlier: Choices) -> Array:
        index, (_, space, span) = next(
            x for x in enumerate(self._iterate_parts()) if len(earlier) < x[1][2].stop
        )
        return space.head_mask(mask[index], earlier[span])

    def get_mask_arrays(self, mask: Mask) -> list[Array]:
        if self.is_maskable and getattr(mask, "shape", ())[-1:] == (self.mask_size,):
            return [mask]  # one concatenated array, which may be batched or abstract
        return [x for space, part in self._split_mask(mask) for x in space.get_mask_arrays(part)]

    def to_action(self, choices: Choices) -> Action:
        return self._pack_parts(
            {name: space.to_action(choices[span]) for name, space, span in self._iterate_parts()}
        )

    def to_choices(self, action: Action) -> Choices:
        return tuple(x for name, space in self.parts for x in space.to_choices(action[name]))

    @property
    def no_action(self) -> Action:
        return self._pack_parts({name: space.no_action for name, space in self.parts})

    def with_parametrization(self, *, scaled: bool, combined: bool) -> "Dict":
        parts = {
            name: space.with_parametrization(scaled=scaled, combined=combined)
            for name, space in self.parts
        }
        return type(self)(self._pack_parts(parts))

    def split_logits(self, logits: Array) -> list[Array]:
        ends = list(accumulate(space.num_logits for _, space in self.parts))
        pairs = zip(self.parts, jnp.split(logits, ends[:-1], -1), strict=True)
        return [x for (_, space), part_logits in pairs for x in space.split_logits(part_logits)]

    def join_logits(self, head_logits: Sequence[Array]) -> Array:
        return jnp.concatenate(
            [space.join_logits(head_logits[span]) for _, space, span in self._iterate_parts()], -1
        )

    def _iterate_parts(self) -> Iterator[tuple[PartKey, Space, slice]]:
        """Yield the key and the space of each part, and the slice of `heads` that it spans."""
        end = 0
        for name, space in self.parts:
            yield name, space, slice(end, end := end + len(space.heads))

    def _pack_parts(self, parts: dict[PartKey, PyTree]) -> PyTree:
        return parts

    def _split_mask(self, mask: Mask) -> list[tuple[Space, Mask]]:
        """Return the space of each part with its entry of `mask`, or None if it is omitted."""
        sizes = {name: space.mask_size for name, space in self.parts if space.is_maskable}
        if sizes and getattr(mask, "shape", None) == (self.mask_size,):
            with jax.ensure_compile_time_eval():
                segments = jnp.split(mask, list(accumulate(sizes.values()))[:-1])
            mask = dict(zip(sizes, segments, strict=True))
        elif (
            isinstance(self, Tuple)
            and isinstance(mask, Sequence)
            and len(mask) == len(self.parts)
            and not isinstance(mask, Bounds)
        ):
            mask = dict(enumerate(mask))
        for name in sizes:
            if not isinstance(mask, Mapping) or mask.get(name) is None:
                raise ValueError(
                    f"the mask must be a {type(self).__name__.lower()} like the action, with an "
                    f"entry for {name!r}, but has shapes {jax.tree.map(np.shape, mask)}"
                )
        entries = mask if isinstance(mask, Mapping) else {}
        unknown = entries.keys() - dict(self.parts).keys()
        if (not entries or unknown == set(Bounds._fields)) and contains_bounds(mask):
            raise ValueError(
                f"bounds must be in a {type(self).__name__.lower()} like the action, but the mask "
                f"has shapes {jax.tree.map(np.shape, mask)}"
            )
        for name in unknown:
            if isinstance(entries[name], tuple | Mapping) and contains_bounds(entries[name]):
                raise make_name_error("part with Bounds", str(name), map(str, dict(self.parts)))
        return [(space, entries.get(name)) for name, space in self.parts]


class Tuple(Dict):
    """Parts by position, as in `Dict`. The action and the mask are tuples.

    Args:
        spaces: The parts.
    """

    def __init__(self, spaces: Sequence[Space]) -> None:
        super().__init__(dict(enumerate(spaces)))

    def _pack_parts(self, parts: dict[PartKey, PyTree]) -> PyTree:
        return tuple(parts[index] for index in sorted(parts))
