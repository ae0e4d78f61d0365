"""The worker rush and light rush bots. Each unit produces, builds, gathers or attacks."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.microrts import game as g
from rlx_envs.microrts.bots.order_loop import MAX_RANK, find_lowest_ranked, order_idle_units
from rlx_envs.microrts.bots.paths import find_path_directions
from rlx_envs.microrts.game import Game
from rlx_envs.rts import units as u

_AGE_BITS = 21  # wide enough for `Game.born`
# Among shortest paths, µRTS usually prefers left, then down, then right.
_DIRECTION_RANK = np.array([3, 2, 1, 0], np.int32)


def play_worker_rush(key: Array, game: Game, player: Array, start: Game) -> Array:
    """Return orders in which bases produce workers, the oldest gathers, and the rest attack."""
    return _play_rush(game, player, start, with_lights=False)


def play_light_rush(key: Array, game: Game, player: Array, start: Game) -> Array:
    """Return orders in which workers build a barracks and gather, and light units attack."""
    return _play_rush(game, player, start, with_lights=True)


def _play_rush(game: Game, player: Array, start: Game, with_lights: bool) -> Array:
    unit_types = g.UNIT_TYPE.get_value(game.units)
    owners = g.OWNER.get_value(game.units)
    stock = game.stock[player]
    friendly, enemies, piles = owners == player + 1, owners == 2 - player, unit_types == u.PILE
    bases, workers = friendly & (unit_types == u.BASE), friendly & (unit_types == u.WORKER)

    # Decide what each unit produces, then which workers gather.
    needs_base = ~bases.any() & (stock >= u.COST[u.BASE])
    products = jnp.where(
        needs_base & (game.cells == find_lowest_ranked(workers, game.born)), u.BASE, 0
    )
    gatherers = workers & (products == 0)
    oldest = game.cells == find_lowest_ranked(gatherers, game.born)
    if with_lights:
        barracks = friendly & (unit_types == u.BARRACKS)
        needs_barracks = ~barracks.any() & (
            stock >= u.COST[u.BARRACKS] + needs_base * u.COST[u.BASE]
        )
        products = jnp.where(needs_barracks & oldest, u.BARRACKS, products)
        products = jnp.where(
            barracks, u.LIGHT, jnp.where(bases & ~workers.any(), u.WORKER, products)
        )
    else:
        products, gatherers = jnp.where(bases, u.WORKER, products), oldest
    site = _find_building_site(game, player, start)

    def choose_order(cell: Array, passable: Array) -> Array:
        unit, product = g.gather_cells(game.units, cell), g.gather_cells(products, cell)
        mobile = g.UNIT_TYPE.get_value(unit) >= u.WORKER
        gathers = g.gather_cells(gatherers, cell)
        order_type = jnp.where(
            gathers, jnp.where(g.LOAD.get_value(unit) > 0, u.RETURN, u.HARVEST), u.ATTACK
        )
        order_type = jnp.where(product > 0, u.PRODUCE, order_type)
        targets = jnp.where((order_type == u.HARVEST) | (product == u.WORKER), piles, enemies)
        targets = jnp.where(order_type == u.RETURN, bases, targets)

        (x, y), (all_x, all_y) = game.get_coordinates(cell), game.get_coordinates(game.cells)
        distance = abs(all_x - x) + abs(all_y - y)
        target = find_lowest_ranked(targets, (distance << _AGE_BITS) + game.born)
        target = jnp.where(mobile & (product > 0), site, target)
        target_x, target_y = game.get_coordinates(target)
        dx = target_x - x
        dy = target_y - y
        squared_range = g.select_entry(u.ATTACK_RANGE**2, g.UNIT_TYPE.get_value(unit))
        has_target = mobile & (target < len(game.cells))
        arrived = has_target & (dx * dx + dy * dy <= squared_range)
        goals = (
            has_target
            & ~arrived
            & ((all_x - target_x) ** 2 + (all_y - target_y) ** 2 <= squared_range)
        )
        path_directions = find_path_directions(game, cell, goals, passable)

        side_dx, side_dy = u.DIRECTIONS.T
        free_sides = game.get_units_at(cell, side_dx, side_dy, passable.astype(jnp.int32)) == 1
        side_x, side_y = x + u.DIRECTIONS[:, :1], y + u.DIRECTIONS[:, 1:]
        side_distance = jnp.where(
            targets, abs(all_x - side_x) + abs(all_y - side_y), MAX_RANK - 1
        ).min(1)
        side = find_lowest_ranked(
            jnp.where(mobile, path_directions, free_sides & (product > 0)),
            jnp.where(mobile, _DIRECTION_RANK, side_distance),
        )
        step_x, step_y = (g.select_entry(offsets, side) for offsets in u.DIRECTIONS.T)
        order = g.make_order(
            jnp.where(mobile, u.MOVE, u.PRODUCE), step_x, step_y, jnp.where(mobile, 0, product)
        )
        return jnp.where(
            arrived, g.make_order(order_type, dx, dy, product), jnp.where(side < 4, order, g.WAIT)
        )

    return order_idle_units(game, player, choose_order)


def _find_building_site(game: Game, player: Array, start: Game) -> Array:
    """Return the first free cell on the smallest ring around the first worker's initial cell.

    µRTS searches around the builder's cell at the time of assignment, but these bots are stateless.
    """
    is_worker = g.UNIT_TYPE.get_value(start.units) == u.WORKER
    origin = find_lowest_ranked(
        g.OWNER.get_value(start.units) == player + 1, start.born - (is_worker << _AGE_BITS)
    )
    (x, y), (all_x, all_y) = game.get_coordinates(origin), game.get_coordinates(game.cells)
    dx, dy = all_x - x, all_y - y
    ring = jnp.maximum(abs(dx), abs(dy))
    edge = jnp.where(dy == -ring, 0, jnp.where(dx == ring, 1, jnp.where(dy == ring, 2, 3)))
    return find_lowest_ranked((game.units == 0) & (ring > 0), 4 * ring + edge)
