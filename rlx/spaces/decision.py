"""An action together with the mask of each of its heads."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array

from rlx.spaces.heads import Categorical, Head, TruncatedGaussian

Choices = tuple[Array, ...]
"""The zero-based choice of each head, [*units] each."""


class HeadStack(struct.PyTreeNode):
    """The choices and the masks of the heads that have the same `Head.stack_key`."""

    choice: Array  # [..., *units, heads]
    legal: Array  # [..., *units, heads, size], padded to the largest head
    head: Head = struct.field(pytree_node=False)  # the first head of the stack
    indices: tuple[int, ...] = struct.field(pytree_node=False)  # of the heads, in the space

    def sum_heads(self, x: Array) -> Array:
        """Sum `x` [..., *units, heads] over the units and the heads."""
        return x.sum(tuple(range(-1 - len(self.head.units), 0)), dtype=jnp.float32)


class Decision(NamedTuple):
    """An action, or a batch [...] of actions, with the mask of each head."""

    stacks: tuple[HeadStack, ...]
    malformed: Array | None = None  # whether a numeric mask had values other than 0 and 1

    @property
    def choices(self) -> Choices:
        """The choice of each head, in the order of the space's heads."""
        by_index = {
            index: choice
            for stack in self.stacks
            for index, choice in zip(
                stack.indices,
                jnp.unstack(stack.choice, axis=-1 - stack.head.choice_ndim),
                strict=True,
            )
        }
        return tuple(by_index[index] for index in sorted(by_index))

    @property
    def illegal(self) -> Array:
        """Whether the mask of any active head forbids its choice, bool [...]."""
        counts = (s.sum_heads(s.head.is_illegal(s.legal, s.choice)) for s in self.stacks)
        return jnp.asarray(sum(counts)) > 0

    @property
    def dead_end(self) -> Array:
        """Whether no discrete head had a legal choice, or bounds were empty, bool [...].

        Optional heads need no legal choice.
        """
        discrete = [s for s in self.stacks if isinstance(s.head, Categorical)]
        counts = (s.sum_heads(s.head.is_active(s.legal)) for s in discrete or self.stacks)
        is_empty = (jnp.asarray(sum(counts)) == 0) & any(not s.head.optional for s in discrete)
        for stack in self.stacks:
            if isinstance(stack.head, TruncatedGaussian):
                is_invalid = jnp.isnan(stack.legal).any(-1)
                is_invalid |= ~stack.head.is_active(stack.legal) & (not stack.head.optional)
                is_empty |= stack.sum_heads(is_invalid) > 0
        return is_empty if self.malformed is None else is_empty | self.malformed

    @property
    def active_units(self) -> Array:
        """Whether each unit had a legal choice, bool [..., U]."""

        def has_active_head(stacks: list[HeadStack]) -> tuple[Array]:
            return (jnp.concatenate([s.head.is_active(s.legal) for s in stacks], -1).any(-1),)

        return self.map_units(has_active_head)[0]

    def map_units(self, function: Callable[[list[HeadStack]], tuple[Array, ...]]) -> list[Array]:
        """Call `function` on the stacks of each unit shape, and concatenate its results.

        Results [..., *units] become [..., U]. The heads without unit axes form one unit.
        """
        rows = []
        for units in dict.fromkeys(stack.head.units for stack in self.stacks):
            results = function([stack for stack in self.stacks if stack.head.units == units])
            count = math.prod(units)
            rows.append([x.reshape(*x.shape[: x.ndim - len(units)], count) for x in results])
        return [jnp.concatenate(column, -1) for column in zip(*rows, strict=True)]
