"""The loop in which a bot orders its idle units sequentially, avoiding conflicts."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from rlx_envs.microrts import game as g
from rlx_envs.microrts import rules
from rlx_envs.microrts.game import Game

MAX_RANK = 1 << 30


def find_lowest_ranked(flags: Array, rank: Array) -> Array:
    """Return the index in `flags` with the lowest `rank`, or `len(flags)` if none is set.

    Ties go to the lowest index.
    """
    rank = jnp.where(flags, rank, MAX_RANK)
    return jnp.where(flags & (rank == rank.min()), jnp.arange(len(flags)), len(flags)).min()


def order_idle_units(
    game: Game, player: Array, choose_order: Callable[[Array, Array], Array]
) -> Array:
    """Return the orders from `choose_order(cell, passable)` for each idle unit, oldest first.

    `passable` marks the empty cells that no order has claimed. A conflicting order becomes a wait.
    """
    idle, stock = game.is_idle(player), game.stock[player]

    def order_next_unit(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        cell, orders, passable, reserved = carry
        order = choose_order(cell, passable)
        target = jnp.where(
            g.claims_cell(order), cell + game.get_index_offset(*g.get_target_offset(order)), -1
        )
        has_conflict = g.claims_cell(order) & ~g.gather_cells(passable, target) | (
            reserved + g.get_cost(order) > stock
        )
        orders = jnp.where(game.cells == cell, jnp.where(has_conflict, g.WAIT, order), orders)
        passable &= has_conflict | (game.cells != target)
        reserved += jnp.where(has_conflict, 0, g.get_cost(order))
        return find_lowest_ranked(idle & (orders == 0), game.born), orders, passable, reserved

    initial_carry: tuple[Array, ...] = (
        find_lowest_ranked(idle, game.born),
        jnp.zeros_like(game.orders),
        (game.units == 0) & ~rules.find_claimed_cells(game),
        g.sum_by_player(game.units, g.get_cost(game.orders))[player],
    )
    return jax.lax.while_loop(lambda carry: carry[0] < len(idle), order_next_unit, initial_carry)[1]
