"""The Gym-µRTS observation: five one-hot groups of planes, packed as one bit per plane."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# The index of the first plane of each group.
HEALTH_PLANES, LOAD_PLANES, OWNER_PLANES, UNIT_TYPE_PLANES, ORDER_PLANES = 0, 5, 10, 13, 21
NUM_PLANES = 27
MAX_OBSERVED_COUNT = 4  # hit points and resources are clipped to this


def pack_planes(
    health: Array, load: Array, owner: Array, unit_type: Array, order_type: Array
) -> Array:
    """Encode the given cell features as int32 [...], with plane i in bit i."""
    return (
        (1 << HEALTH_PLANES + jnp.minimum(health, MAX_OBSERVED_COUNT))
        | (1 << LOAD_PLANES + jnp.minimum(load, MAX_OBSERVED_COUNT))
        | (1 << OWNER_PLANES + owner)
        | (1 << UNIT_TYPE_PLANES + unit_type)
        | (1 << ORDER_PLANES + order_type)
    )


def unpack_planes(bits: Array, planes: slice = slice(None)) -> Array:
    """Unpack `bits`, int32 [...], into uint8 [..., 27], or into the slice `planes` of that axis."""
    return ((bits[..., None] & (1 << np.arange(NUM_PLANES, dtype=np.int32))[planes]) != 0).astype(
        jnp.uint8
    )


def find_occupied_cells(occupied: Array, count: int) -> Array:
    """Return the flat indices, int32 [..., count], of the first `count` True cells.

    `occupied` is bool [..., H, W]. Unused entries are at least H * W. Each row is packed into one
    integer, which avoids a sort or a cumulative sum over the whole board.
    """
    row_indices, column_indices = (np.arange(size, dtype=np.int32) for size in occupied.shape[-2:])
    slot = np.arange(count, dtype=np.int32)[:, None]
    row_bits = jnp.where(occupied, 1 << column_indices, 0).sum(-1, dtype=jnp.int32)[..., None, :]
    row_counts = jax.lax.population_count(row_bits)
    cumulative_counts = jnp.where(row_indices <= row_indices[:, None], row_counts, 0).sum(-1)[
        ..., None, :
    ]
    is_earlier_row = cumulative_counts <= slot
    y, rank = is_earlier_row.sum(-1), slot[:, 0] - jnp.where(is_earlier_row, row_counts, 0).sum(-1)
    row = jnp.where(row_indices == y[..., None], row_bits, 0).sum(-1, keepdims=True)
    x = (jax.lax.population_count(row & ((2 << column_indices) - 1)) <= rank[..., None]).sum(-1)
    return y * len(column_indices) + x
