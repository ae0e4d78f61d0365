"""The game state, the four maps, and the bit packing of a cell into one integer."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.rts import units as u
from rlx_envs.rts.units import BitField

NEUTRAL, AGENT, OPPONENT = range(3)
TICKS_PER_STEP = 10
MAX_STEPS = 200

UNIT_TYPE = BitField(0, 3)
OWNER = BitField(3, 2)
HEALTH = BitField(5, 4)
LOAD = BitField(9, 5)  # resources in a pile or carried by a worker
UNIT = BitField(0, 14)  # the four fields above
ORDER_TYPE = BitField(14, 3)  # the pending order; u.NO_OP while idle or waiting
TICKS = BitField(17, 8)  # remaining ticks until the unit is idle
# A pending move or production stores the arriving unit in the cell that it claims, so each cell can
# advance in time without reading its neighbors.
CLAIMED = BitField(25, 1)
PENDING_COST = BitField(26, 4)  # cost of the arriving unit, charged on arrival


class State(NamedTuple):
    """The game state: packed `cells`, int32 [N²] by y·N + x, the agent's `stock`, and `steps`."""

    cells: Array
    stock: Array
    steps: Array


class Map(NamedTuple):
    """The agent's initial (x, y) positions. The opponent's are rotated by 180 degrees."""

    pile: tuple[int, int]
    worker: tuple[int, int]
    base: tuple[int, int]
    far_pile_resources: int


MAPS = {
    4: Map((0, 0), (1, 1), (2, 1), 20),
    10: Map((0, 0), (1, 1), (2, 1), 20),
    16: Map((0, 1), (1, 1), (2, 2), 25),
    24: Map((0, 1), (1, 1), (2, 2), 25),
}


def make_unit(unit_type: Array, owner: int) -> Array:
    """Return the packed cell of an idle unit with full health and no load."""
    return (
        UNIT_TYPE.to_bits(unit_type)
        + OWNER.to_bits(owner)
        + HEALTH.to_bits(jnp.asarray(u.HIT_POINTS)[unit_type])
    )


def make_initial_state(size: int) -> State:
    """Return the initial state of the map with side length `size`."""
    layout = MAPS[size]
    board = np.zeros((size, size), np.int32)
    for view, owner, resources in (
        (board, AGENT, 20),
        (np.flip(board), OPPONENT, layout.far_pile_resources),
    ):
        view[layout.pile[::-1]] = (
            UNIT_TYPE.to_bits(u.PILE) + HEALTH.to_bits(1) + LOAD.to_bits(resources)
        )
        for unit_type, (x, y) in ((u.WORKER, layout.worker), (u.BASE, layout.base)):
            view[y, x] = (
                UNIT_TYPE.to_bits(unit_type)
                + OWNER.to_bits(owner)
                + HEALTH.to_bits(u.HIT_POINTS[unit_type])
            )
    return State(jnp.asarray(board.ravel()), jnp.int32(5), jnp.int32(0))


def get_pile_cells(size: int) -> np.ndarray:
    """Return the flat indices of the near and the far pile, [2]."""
    x, y = MAPS[size].pile
    return np.array([y * size + x, size * size - 1 - (y * size + x)], np.int32)


def get_side_length(cells: Array) -> int:
    """Return the side length N of the board `cells` [..., N²]."""
    return math.isqrt(cells.shape[-1])


def get_neighbors(size: int, cell: Array) -> Array:
    """Return the flat indices [..., 4] adjacent to `cell` [...], clipped to the board."""
    y, x = jnp.divmod(jnp.asarray(cell)[..., None], size)
    dx, dy = u.DIRECTIONS.T
    return jnp.clip(y + dy, 0, size - 1) * size + jnp.clip(x + dx, 0, size - 1)


def get_pile_contents(cells: Array) -> Array:
    """Return the remaining resources of the near and the far pile, int32 [2]."""
    piles = cells[get_pile_cells(get_side_length(cells))]
    return jnp.where(UNIT_TYPE.get_value(piles) == u.PILE, LOAD.get_value(piles), 0)


def hide_claims(cells: Array) -> Array:
    """Return `cells` with claimed cells set to empty, as they are until the unit arrives."""
    return jnp.where(CLAIMED.get_value(cells) == 1, 0, cells)


def is_idle(cells: Array) -> Array:
    """Return whether each cell holds an idle unit of the agent. A claimed cell never does."""
    return (OWNER.get_value(cells) == AGENT) & (TICKS.get_value(cells) == 0)
