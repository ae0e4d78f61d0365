"""The observation of the slots interface, derived only from the Gym-µRTS view and the map."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.microrts import game as g
from rlx_envs.microrts.game import Game
from rlx_envs.microrts.slots import NUM_IDLE_CHOICES, QUADRANT_OFFSETS, Slots, orient_board
from rlx_envs.rts import units as u
from rlx_envs.rts.planes import MAX_OBSERVED_COUNT

_NEARBY_OFFSETS = QUADRANT_OFFSETS[:, :6]  # the cells at most three steps away
_OBSTACLE_BIT, _NUM_CELL_FLAGS = 5, 8
_ABSENT = 1 << 30
_DISTANCE_SCALE = 8  # in cells


def build_observation(game: Game, player: Array, slots: Slots) -> dict[str, Array]:
    """Return the surroundings of the unit in each of `slots`, and totals over the board.

    The features of each side are rotated so that the unit faces that side.
    """
    size = len(game.cells)
    units, order_type = g.prevent_fusion(
        [orient_board(x, player) for x in (game.units, g.ORDER_TYPE.get_value(game.orders))]
    )
    unit_type, owner = g.UNIT_TYPE.get_value(units), g.OWNER.get_value(units)
    friendly, enemy, mobile = owner == player + 1, owner == 2 - player, unit_type >= u.WORKER
    cells = jnp.where(player == 0, slots.cells, size - 1 - slots.cells)

    cell_flags = (
        friendly & mobile,
        friendly & ~mobile,
        enemy & (unit_type == u.WORKER),
        enemy & (unit_type > u.WORKER),
        enemy & ~mobile,
        (units != 0) & (owner == 0),
        order_type == u.MOVE,
        order_type > u.MOVE,
    )
    board = jnp.asarray(sum(jnp.where(flag, 1 << bit, 0) for bit, flag in enumerate(cell_flags)))
    near = game.get_units_at(
        cells[:, None, None], _NEARBY_OFFSETS[..., 0], _NEARBY_OFFSETS[..., 1], board
    )
    used = g.prevent_fusion(slots.cells < size)
    near = g.prevent_fusion(
        jnp.where(near == g.WALL, 1 << _OBSTACLE_BIT, near) * used[:, None, None]
    )
    near = near[..., None] & (1 << np.arange(_NUM_CELL_FLAGS, dtype=np.int32)) != 0

    landmarks = (
        enemy & mobile,
        enemy & ~mobile,
        unit_type == u.PILE,
        friendly & (unit_type == u.BASE),
    )
    dx, dy = _find_nearest_offsets(game, cells, jnp.stack(g.prevent_fusion(landmarks)))
    ahead = jnp.stack([-dy, dx, dy, -dx], 1)
    (x, y), (height, width) = game.get_coordinates(cells), game.shape
    edge_distance = jnp.stack([y, width - 1 - x, height - 1 - y, x], 1)[..., None]
    legal = slots.legal[:, NUM_IDLE_CHOICES:].reshape(len(cells), 4, -1)
    lengths = [jnp.clip(length / _DISTANCE_SCALE, -2, 2) for length in (ahead, edge_distance)]

    unit, distance = g.gather_cells(units, cells)[:, None], abs(dx) + abs(dy)
    unit_features = [
        g.UNIT_TYPE.get_value(unit) == np.arange(u.BASE, u.RANGED + 1),
        g.LOAD.get_value(unit),
        jnp.minimum(g.HEALTH.get_value(unit), MAX_OBSERVED_COUNT) / MAX_OBSERVED_COUNT,
        jnp.where(distance > 0, 2 / (1 + distance), 0),
    ]
    return {
        "near": near.reshape(len(cells), 4, -1),
        "sides": _concatenate_as_floats([legal, jnp.sign(ahead), *lengths]) * used[:, None, None],
        "units": _concatenate_as_floats(unit_features) * used[:, None],
        "totals": _compute_totals(game, units, order_type, friendly, enemy),
    }


def _concatenate_as_floats(parts: list[Array]) -> Array:
    return jnp.concatenate(g.prevent_fusion([part.astype(jnp.float32) for part in parts]), -1)


def _find_nearest_offsets(game: Game, cells: Array, landmarks: Array) -> tuple[Array, Array]:
    """Return the offsets [K, L] from `cells` to the nearest of `landmarks` [L, H·W], or 0."""
    (x, y), (all_x, all_y) = game.get_coordinates(cells[:, None]), game.get_coordinates(game.cells)
    sort_key = ((abs(all_x - x) + abs(all_y - y)) << 16) + (all_y << 8) + all_x
    sort_key, absent = g.prevent_fusion((sort_key, jnp.where(landmarks, 0, _ABSENT)))
    nearest = g.prevent_fusion(
        g.fold_last_axis(jnp.minimum, g.prevent_fusion(sort_key[:, None] | absent))
    ).min(-1)
    dx = jnp.where(nearest < _ABSENT, (nearest & 255) - x, 0)
    dy = jnp.where(nearest < _ABSENT, (nearest >> 8 & 255) - y, 0)
    return dx, dy


def _compute_totals(
    game: Game, units: Array, order_type: Array, friendly: Array, enemy: Array
) -> Array:
    """Return each player's counts by unit and order type, health and summed unit positions."""
    unit_type = g.UNIT_TYPE.get_value(units)
    load = g.LOAD.get_value(units)
    x, y = game.get_coordinates(game.cells)
    mobile = unit_type >= u.WORKER
    health = jnp.minimum(g.HEALTH.get_value(units), MAX_OBSERVED_COUNT)
    quantities = [
        *(unit_type == value for value in range(u.BASE, u.RANGED + 1)),
        *(order_type == value for value in range(u.MOVE, u.ATTACK + 1)),
        load,
        health * ~mobile,
        health * mobile,
        mobile * (x * _DISTANCE_SCALE // game.width),
        mobile * (y * _DISTANCE_SCALE // game.shape[0]),
    ]
    # Each player uses 16 bits of a uint32, so one reduction covers both.
    player_multiplier = (friendly + (enemy << 16)).astype(jnp.uint32)
    sums = jnp.stack(
        g.prevent_fusion([player_multiplier * value.astype(jnp.uint32) for value in quantities])
    )
    sums = g.prevent_fusion(g.fold_last_axis(jnp.add, g.prevent_fusion(sums))).sum(-1)
    pile_resources = jnp.where(unit_type == u.PILE, jnp.minimum(load, MAX_OBSERVED_COUNT), 0).sum()
    totals = jnp.hstack([sums & 0xFFFF, sums >> 16, pile_resources], dtype=jnp.float32)
    scale = np.array(2 * ([1] * 12 + [MAX_OBSERVED_COUNT] * 4) + [MAX_OBSERVED_COUNT], np.float32)
    return jnp.log1p(totals / scale)
