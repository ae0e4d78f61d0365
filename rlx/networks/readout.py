"""Computes the logits of heads that select items or cells, from the embeddings of those."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx.errors import make_name_error
from rlx.networks.conditioning import Features
from rlx.networks.layers import ACTOR_GAIN, make_linear
from rlx.spaces import Space
from rlx.spaces.heads import Head

NO_ITEM_TYPE = "-"
"""The word in `actions` for an action axis that does not index items."""


class Embeddings(NamedTuple):
    """The features of a batch of observations."""

    summary: Array  # [B, F]
    items: Mapping[str, Array]  # by item type, [B, count, F]
    pairs: Mapping[tuple[str, str], Array]  # by pair of item types, [B, count, count, E]
    pairs_include_items: bool = False  # whether `pairs` already encodes the features of both items

    def get_pair_features(self, first: str, second: str) -> Array | None:
        """Return the pair features with the item type `first` on axis 1 and `second` on axis 2."""
        if (second, first) in self.pairs and (first, second) not in self.pairs:
            return self.pairs[second, first].swapaxes(1, 2)
        return self.pairs.get((first, second))

    def count_items(self, item_type: str) -> int:
        """Return the number of items of `item_type`, including padding."""
        return self.items[item_type].shape[1]


def get_axis_sizes(head: Head) -> tuple[int, ...]:
    """Return the size of each axis of `head` that needs a word in `actions`."""
    return (*head.units, *(head.axes or (head.size,)))


def parse_actions(space: Space, actions: str) -> Iterator[tuple[Head, list[str]]]:
    """Return each head of `space` with the item type that `actions` gives for each of its axes."""
    words = actions.replace(",", " ").split()
    if len(words) != len(sizes := [size for head in space.heads for size in get_axis_sizes(head)]):
        raise ValueError(
            f"actions must have an item type or '-' for each axis of {sizes}, but is {actions!r}"
        )
    remaining = iter(words)
    return ((head, list(islice(remaining, len(get_axis_sizes(head))))) for head in space.heads)


def compute_logits(
    embeddings: Embeddings, space: Space, actions: str, width: int
) -> tuple[Array, Features]:
    """Return the logits [B, num_logits] and the features for `offer`, within a compact module."""
    logits, units, options, option_types = [], {}, {}, {}
    for index, (head, types) in enumerate(parse_actions(space, actions)):
        if unknown := set(types) - {NO_ITEM_TYPE, *embeddings.items}:
            raise make_name_error("item type", min(unknown), embeddings.items)
        logits.append(_compute_head_logits(embeddings, head, types, width))
        if len(head.units) == 1 and types[0] != NO_ITEM_TYPE:
            units[index] = embeddings.items[types[0]]
        selects_item = not head.axes and types[-1] != NO_ITEM_TYPE
        if selects_item and head.size < 2 * embeddings.count_items(types[-1]):
            options[index] = _pad_items(embeddings.items[types[-1]], head.size)
            option_types[index] = types[-1]
    pairs = {
        (parent, index): _pad_items(table, space.heads[parent].size, space.heads[index].size)
        for index, item_type in option_types.items()
        for parent in option_types.keys() & space.heads[index].parents
        if (table := embeddings.get_pair_features(option_types[parent], item_type)) is not None
    }
    return space.join_logits(logits), Features(embeddings.summary, units, options, pairs)


def _pad_items(x: Array, *sizes: int) -> Array:
    """Pad `x` [B, *counts, F] to `sizes` with zeros, for choices that are not items."""
    padding = [(0, size - count) for size, count in zip(sizes, x.shape[1:], strict=False)]
    return jnp.pad(x, [(0, 0), *padding, (0, 0)])


def _compute_head_logits(embeddings: Embeddings, head: Head, types: list[str], width: int) -> Array:
    """Return the logits of `head`, [B, *units, size]."""
    sizes, extra_count = list(get_axis_sizes(head)), 0
    selects_item = not head.axes and types[-1] != NO_ITEM_TYPE
    if selects_item and head.size >= (count := embeddings.count_items(types[-1])):
        # Each item has `per_item` consecutive choices, and `extra_count` further choices follow.
        per_item, extra_count = divmod(head.size, count)
        sizes, types = [*sizes[:-1], count, per_item], [*types, NO_ITEM_TYPE]
    logits = _compute_scores(embeddings, types, sizes, width)
    logits = logits.reshape(len(logits), *head.units, -1)
    if not extra_count:
        return logits
    types, sizes = [*types[: len(head.units)], NO_ITEM_TYPE], [*head.units, extra_count]
    return jnp.concatenate([logits, _compute_scores(embeddings, types, sizes, width)], -1)


def _compute_scores(
    embeddings: Embeddings, types: Sequence[str], sizes: Sequence[int], width: int
) -> Array:
    """Return scores [B, *sizes], with weights that are shared along each item axis."""
    item_axes = [axis for axis, name in enumerate(types) if name != NO_ITEM_TYPE]
    other_axes = [axis for axis, name in enumerate(types) if name == NO_ITEM_TYPE]
    for axis in item_axes:
        if sizes[axis] != (count := embeddings.count_items(types[axis])):
            raise ValueError(
                f"actions assigns {types[axis]!r}, which has {count} items, "
                f"to an axis of size {sizes[axis]}"
            )
    features = _embed_items(embeddings, [types[axis] for axis in item_axes], width)
    scores = make_linear(math.prod(sizes[axis] for axis in other_axes), ACTOR_GAIN)(features)
    scores = scores.reshape(len(scores), *(sizes[axis] for axis in item_axes + other_axes))
    return scores.transpose(0, *(1 + np.argsort(item_axes + other_axes)))


def _embed_items(embeddings: Embeddings, types: Sequence[str], width: int) -> Array:
    """Return features [B, *counts, F] for each combination of one item of each of `types`."""
    if len(types) > 2:
        raise ValueError(f"actions may give a head at most two item types, not {', '.join(types)}")
    if len(types) < 2:
        return embeddings.items[types[0]] if types else embeddings.summary
    pair = embeddings.get_pair_features(*types)
    if pair is not None and embeddings.pairs_include_items:
        return pair
    first, second = (make_linear(width)(embeddings.items[name]) for name in types)
    return nn.relu(
        first[:, :, None] + second[:, None] + (0 if pair is None else make_linear(width)(pair))
    )
