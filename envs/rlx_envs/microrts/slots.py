"""The slots interface: one slot with 14 choices for each of a player's first idle units.

For player 1, the slot order and the directions are rotated by 180 degrees.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.microrts import game as g
from rlx_envs.microrts import rules
from rlx_envs.microrts.game import Game
from rlx_envs.rts import units as u
from rlx_envs.rts.planes import find_occupied_cells

CHOICES_PER_SIDE = 3
NUM_IDLE_CHOICES = 2  # no-op and wait
NUM_CHOICES = NUM_IDLE_CHOICES + 4 * CHOICES_PER_SIDE

# The offsets within a ranged unit's range, as four rotations of one quadrant, [4, 7, 2]. Each
# quadrant is sorted by distance.
_AHEAD, _RIGHT = np.array([(1, 0), (1, 1), (2, 0), (2, 1), (2, -1), (3, 0), (2, 2)], np.int32).T
QUADRANT_OFFSETS = (
    _AHEAD[:, None] * u.DIRECTIONS[:, None]
    + _RIGHT[:, None] * np.roll(u.DIRECTIONS, -1, 0)[:, None]
)
_ROW_LENGTH = 16


class Slots(NamedTuple):
    """The unit and the possible orders of each of K slots."""

    cells: Array  # [K]; H·W for an unused slot
    orders: Array  # [K, 14]
    legal: Array  # [K, 14]


def orient_board(board: Array, player: int | Array) -> Array:
    """Return `board` [H·W] from the perspective of `player`. This function is its own inverse."""
    return jnp.where(player == 0, board, board[::-1])


def assign_slots(game: Game, player: int | Array, count: int) -> Slots:
    """Assign `count` slots to the idle units of `player`. Any further units remain idle."""
    size, sign = len(game.cells), 1 - 2 * player
    idle = jnp.pad(orient_board(game.is_idle(player), player), (0, -size % _ROW_LENGTH))
    found = find_occupied_cells(idle.reshape(-1, _ROW_LENGTH), count)
    cells = jnp.where(found < size, jnp.where(player == 0, found, size - 1 - found), size)

    unit = g.gather_cells(game.units, cells)[:, None, None]
    dx, dy = sign * QUADRANT_OFFSETS[..., 0], sign * QUADRANT_OFFSETS[..., 1]
    nearby_units = game.get_units_at(cells[:, None, None], dx, dy)
    orders, target_units = g.prevent_fusion(
        _make_side_orders(unit, g.prevent_fusion(nearby_units), dx, dy)
    )
    legal = g.prevent_fusion(
        rules.is_legal(unit, orders, target_units, game.stock[player])
    ).reshape(count, -1)
    idle_orders = np.tile(np.array([0, g.WAIT], np.int32), (count, 1))
    return Slots(
        cells,
        jnp.hstack([idle_orders, orders.reshape(count, -1)]),
        jnp.hstack([np.ones(idle_orders.shape, bool), legal]) & (cells < size)[:, None],
    )


def to_orders(game: Game, slots: Slots, action: Array) -> Array:
    """Convert `action`, one choice per slot [K], to packed orders [H·W]."""
    chosen = jnp.where(action[:, None] == np.arange(NUM_CHOICES), slots.orders, 0).sum(-1)
    return jnp.zeros_like(game.orders).at[slots.cells].set(chosen, mode="drop")


def to_action(slots: Slots, orders: Array) -> Array:
    """Convert packed `orders` to choices [K]. An attack without a choice gets another target."""
    requested = g.gather_cells(orders, slots.cells)[:, None]
    same_type = slots.legal & (
        g.ORDER_TYPE.get_value(slots.orders) == g.ORDER_TYPE.get_value(requested)
    )
    return (2 * (slots.orders == requested) + same_type).argmax(-1).astype(jnp.int32)


def _make_side_orders(
    unit: Array, nearby_units: Array, dx: Array, dy: Array
) -> tuple[Array, Array]:
    """Return the three orders toward each side and their target units, [K, 4, 3] each."""
    unit_type = g.UNIT_TYPE.get_value(unit)
    owner = g.OWNER.get_value(unit)
    choice = np.arange(CHOICES_PER_SIDE, dtype=np.int32)
    enemies, neighbor = g.OWNER.get_value(nearby_units) == 3 - owner, nearby_units[..., :1]
    # The adjacent cell determines the only possible order other than a production.
    order_type = jnp.where(g.UNIT_TYPE.get_value(neighbor) == u.BASE, u.RETURN, u.MOVE)
    order_type = jnp.where(g.UNIT_TYPE.get_value(neighbor) == u.PILE, u.HARVEST, order_type)
    order_type = jnp.where(enemies[..., :1], u.ATTACK, order_type)
    product = jnp.where(
        unit_type == u.BASE, jnp.where(choice == 0, u.WORKER, u.PILE), u.LIGHT + choice
    )
    product = jnp.where(unit_type >= u.WORKER, jnp.where(choice == 0, 0, u.PILE + choice), product)
    orders = g.make_order(
        jnp.where(product > 0, u.PRODUCE, order_type), dx[:, :1], dy[:, :1], product
    )

    # A ranged unit cannot produce. Its choices attack the side's nearest or farthest enemy.
    shots = jnp.where(enemies[..., 1:], g.make_order(u.ATTACK, dx[:, 1:], dy[:, 1:]), 0)
    nearest = farthest = jnp.zeros_like(neighbor)
    for shot in jnp.split(shots, shots.shape[-1], -1):
        nearest = jnp.where(nearest == 0, shot, nearest)
        farthest = jnp.where(shot == 0, farthest, shot)
    shot = jnp.where(choice == 1, nearest, jnp.where(farthest == nearest, 0, farthest))
    shoots = (unit_type == u.RANGED) & (choice > 0) & (shot != 0)
    return jnp.where(shoots, shot, orders), jnp.where(shoots, g.OWNER.to_bits(3 - owner), neighbor)
