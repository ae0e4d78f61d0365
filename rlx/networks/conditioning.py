"""Autoregressive conditioning of later heads on earlier choices.

A network returns all its logits at once. If it also exposes its features with `offer`, the policy
adds a learned correction to each later head, computed from the features and the earlier choices.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rlx.networks.layers import ACTOR_GAIN, make_linear
from rlx.spaces.decision import Choices
from rlx.spaces.heads import Head
from rlx.types import PyTree

FEATURES_COLLECTION = "intermediates"
_FEATURES_NAME = "features_for_later_heads"


class Features(NamedTuple):
    """The hidden features of a batch [...]. The mappings are keyed by head index."""

    summary: Array  # [..., F]
    units: Mapping[int, Array]  # per unit, [..., *units, F]
    options: Mapping[int, Array]  # per choice, if the head selects an item, [..., size, F]
    pairs: Mapping[tuple[int, int], Array]  # per pair of choices of two heads, [..., size, size, F]


def offer(network: nn.Module, features: Array | Features) -> None:
    """Expose a hidden layer to the policy, which conditions later heads on earlier choices with it.

    Args:
        network: The outermost module. Call this function within its `__call__`.
        features: A hidden layer, [B, F].
    """
    features = features if isinstance(features, Features) else Features(features, {}, {}, {})
    network.sow(FEATURES_COLLECTION, _FEATURES_NAME, features)


def get_features(variables: Mapping[str, PyTree]) -> Features | None:
    """Return the features that the outermost module exposed. A submodule's batch may differ."""
    return variables.get(FEATURES_COLLECTION, {}).get(_FEATURES_NAME, (None,))[-1]


class Correction(nn.Module):
    """The term [..., *units, size] that the choices `earlier` add to the next head's logits."""

    @nn.compact
    def __call__(self, features: Features, heads: Sequence[Head], earlier: Choices) -> Array:
        index, batch_ndim = len(earlier), features.summary.ndim - 1
        head = heads[index]
        width, ndim = 32 if head.units else 64, batch_ndim + len(head.units)

        def add_unit_axes(x: Array, trailing_ndim: int = 1) -> Array:
            return jnp.expand_dims(x, tuple(range(x.ndim - trailing_ndim, ndim)))

        query = add_unit_axes(make_linear(width)(features.summary))
        if index in features.units:
            query += make_linear(width)(features.units[index])
        elif head.units:
            shape = *head.units, width
            query += self.param("units", nn.initializers.normal(), shape, jnp.float32)
        options = features.options.get(index)
        keys = 0 if options is None else add_unit_axes(make_linear(width)(options), 2)
        for parent in head.parents:
            choice, size = earlier[parent], heads[parent].size
            if parent not in features.options:
                initializer = nn.initializers.normal(1.0)
                table = self.param(f"choices{parent}", initializer, (size, width), jnp.float32)
                query += add_unit_axes(jax.nn.one_hot(choice, size, dtype=table.dtype) @ table)
                continue
            chosen = _gather_rows(features.options[parent], choice, batch_ndim)
            query += add_unit_axes(make_linear(width)(chosen))
            if (parent, index) in features.pairs:
                row = _gather_rows(features.pairs[parent, index], choice, batch_ndim)
                keys += add_unit_axes(make_linear(width)(row), 2)
        if options is None:
            return make_linear(head.size, ACTOR_GAIN)(nn.relu(query))
        return make_linear(1, ACTOR_GAIN)(nn.relu(keys + query[..., None, :]))[..., 0]


def _gather_rows(table: Array, choice: Array, batch_ndim: int) -> Array:
    """Return the rows of `table` [..., size, *row_shape] at the indices `choice` [..., *units]."""
    size, row_shape = table.shape[batch_ndim], table.shape[batch_ndim + 1 :]
    indices = choice.reshape(*choice.shape[:batch_ndim], -1)
    one_hot = jax.nn.one_hot(indices, size, dtype=table.dtype)
    return (one_hot @ jax.lax.collapse(table, batch_ndim + 1)).reshape(*choice.shape, *row_shape)
