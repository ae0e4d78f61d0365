"""The µRTS rules: order legality, conflicts between orders, and order execution.

All cells are processed in parallel. The only loop is over productions whose total cost exceeds the
stock.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.microrts import game as g
from rlx_envs.microrts.game import Game
from rlx_envs.rts import units as u

_HARVEST_TIME = np.where(np.arange(8) == u.WORKER, 20, 10)
_ATTACK_TIME = np.where(np.arange(8) >= u.WORKER, 5, 10)
_NO_TARGET = -(1 << 30)


def is_legal(unit: Array, order: u.Integers, target_unit: Array, stock: Array) -> Array:
    """Return whether an idle `unit` may execute `order`, whose target cell holds `target_unit`."""
    unit_type = g.UNIT_TYPE.get_value(unit)
    owner = g.OWNER.get_value(unit)
    load = g.LOAD.get_value(unit)
    order_type = g.ORDER_TYPE.get_value(order)
    target_type = g.UNIT_TYPE.get_value(target_unit)
    target_owner = g.OWNER.get_value(target_unit)
    dx, dy = g.get_target_offset(order)
    can_produce = (g.select_entry(u.PRODUCER_TYPE, g.PRODUCT.get_value(order)) == unit_type) & (
        stock >= g.get_cost(order)
    )
    in_range = dx * dx + dy * dy <= g.select_entry(u.ATTACK_RANGE**2, unit_type)
    worker, friendly_base = unit_type == u.WORKER, (target_type == u.BASE) & (target_owner == owner)
    return (
        (order_type == u.NO_OP)
        | (order_type == u.MOVE) & (unit_type >= u.WORKER) & (target_unit == 0)
        | (order_type == u.HARVEST) & worker & (load == 0) & (target_type == u.PILE)
        | (order_type == u.RETURN) & worker & (load > 0) & friendly_base
        | (order_type == u.PRODUCE) & can_produce & (target_unit == 0)
        | (order_type == u.ATTACK) & in_range & (target_owner == 3 - owner)
    )


def find_claimed_cells(game: Game) -> Array:
    """Return the cells in which pending orders will place a unit, bool [H·W]."""
    orders = jnp.where(g.claims_cell(game.orders), game.orders, 0)
    return _sum_at_targets(game, orders, jnp.ones_like(orders), u.DIRECTIONS) > 0


def issue_orders(game: Game, orders: Array, cancel_races: bool) -> tuple[Game, Array]:
    """Assign `orders` [H·W] to the idle units. Return the game and the accepted orders.

    If both players claim the same cell and `cancel_races` is set, both units wait. Otherwise player
    0 gets the cell.
    """
    owner = g.OWNER.get_value(game.units)
    orders = g.prevent_fusion(jnp.where((owner > 0) & (game.orders == 0), orders, 0))
    if not cancel_races:
        game, accepted_0 = _issue_independent_orders(game, jnp.where(owner == 1, orders, 0))
        game, accepted_1 = _issue_independent_orders(game, jnp.where(owner == 2, orders, 0))
        return game, accepted_0 + accepted_1
    game, accepted = _issue_independent_orders(game, orders)
    ticks = g.TICKS.get_value(accepted)
    claim = jnp.where(g.claims_cell(accepted), _get_target_cells(game, accepted), _NO_TARGET)
    competitor_ticks = sum(
        jnp.where(same, other, 0) for same, other in _match_competitors(game, claim, ticks)
    )
    wait = g.TICKS.to_bits(jnp.minimum(ticks, competitor_ticks))
    return game.replace(orders=jnp.where(competitor_ticks > 0, wait, game.orders)), accepted


def count_skippable_ticks(game: Game) -> Array:
    """Return the number of ticks until some unit is idle, and at least 1."""
    ticks = jnp.where(
        g.OWNER.get_value(game.units) > 0, g.TICKS.get_value(game.orders), g.TICKS.max_value
    )
    return jnp.maximum(ticks.min(), 1)


def advance_time(game: Game, ticks: Array | int = 1) -> Game:
    """Advance by `ticks`, at most `count_skippable_ticks`, and execute the orders that are due."""
    is_due = g.TICKS.get_value(game.orders) <= ticks
    due, time = jnp.where(is_due, game.orders, 0), game.time + ticks
    order_type = g.ORDER_TYPE.get_value(due)
    unit_type = g.UNIT_TYPE.get_value(game.units)
    owner = g.OWNER.get_value(game.units)
    # Productions are applied later, with the moves. They take longer than a harvest, so no due
    # harvest targets their cell.
    units = _apply_harvests(game, jnp.where(order_type == u.HARVEST, due, 0))

    target_unit = g.gather_cells(units, _get_target_cells(game, due))
    returns = (
        (order_type == u.RETURN) & (g.UNIT_TYPE.get_value(target_unit) == u.BASE) & (units != 0)
    )
    units = jnp.where(returns, units - g.LOAD.to_bits(1), units)
    stock = game.stock + g.sum_by_player(game.units, returns - g.get_cost(due)).astype(jnp.int32)

    product_type = g.PRODUCT.get_value(due)
    product = (
        g.UNIT_TYPE.to_bits(product_type)
        + g.OWNER.to_bits(owner)
        + g.HEALTH.to_bits(g.select_entry(u.HIT_POINTS, product_type))
    )
    moves, claiming_orders = order_type == u.MOVE, jnp.where(g.claims_cell(due), due, 0)
    arriving = _sum_at_targets(
        game, claiming_orders, jnp.where(moves, units, product), u.DIRECTIONS
    )
    born = _sum_at_targets(game, claiming_orders, jnp.where(moves, game.born, time), u.DIRECTIONS)
    units = jnp.where(moves, 0, units) + arriving

    attacks = jnp.where(order_type == u.ATTACK, due, 0)
    damage = _sum_at_targets(
        game, attacks, g.select_entry(u.DAMAGE, unit_type), g.ATTACK_OFFSETS[g.IN_RANGE]
    )
    killed = (damage > 0) & (g.HEALTH.get_value(units) <= damage)
    units = jnp.where(killed, 0, units - g.HEALTH.to_bits(damage))
    return game.replace(
        units=units,
        orders=jnp.where(is_due | (units == 0), 0, game.orders - g.TICKS.to_bits(ticks)),
        born=jnp.where(units == 0, 0, jnp.where(arriving != 0, born, game.born)),
        stock=stock,
        time=time,
    )


def _issue_independent_orders(game: Game, orders: Array) -> tuple[Game, Array]:
    """Issue `orders` without resolving conflicts between the two players' new orders."""
    stock = jnp.where(g.OWNER.get_value(game.units) == 1, game.stock[0], game.stock[1])
    legal = is_legal(
        game.units, orders, game.get_units_at(game.cells, *g.get_target_offset(orders)), stock
    )
    timer = g.TICKS.to_bits(_get_duration(g.UNIT_TYPE.get_value(game.units), orders))
    # An illegal order becomes a wait of the same duration.
    issued = jnp.where(_find_conflicts(game, orders), 0, jnp.where(legal, orders + timer, timer))
    issued = g.prevent_fusion(issued)
    return game.replace(orders=game.orders + issued), issued


def _get_duration(unit_type: Array, orders: Array) -> Array:
    order_type = g.ORDER_TYPE.get_value(orders)
    ticks = jnp.where(order_type == u.NO_OP, 0, g.select_entry(u.MOVE_TIME, unit_type))
    ticks = jnp.where(order_type == u.HARVEST, g.select_entry(_HARVEST_TIME, unit_type), ticks)
    ticks = jnp.where(order_type == u.ATTACK, g.select_entry(_ATTACK_TIME, unit_type), ticks)
    return jnp.where(
        order_type == u.PRODUCE,
        g.select_entry(u.PRODUCTION_TIME, g.PRODUCT.get_value(orders)),
        ticks,
    )


def _find_conflicts(game: Game, orders: Array) -> Array:
    """Return which `orders`, legal or not, lose their target cell or funds to an earlier order."""
    target = _get_target_cells(game, orders)  # as in µRTS, the index may wrap around a row
    on_board = (target >= 0) & (target < len(orders))
    taken = g.claims_cell(orders) & on_board & g.gather_cells(find_claimed_cells(game), target)
    claim = jnp.where(g.claims_cell(orders), 4 * target + g.OWNER.get_value(game.units), _NO_TARGET)
    unaffordable = _find_unaffordable_orders(game, claim, jnp.where(taken, 0, g.get_cost(orders)))
    claim = jnp.where(unaffordable, _NO_TARGET, claim)
    earlier = g.shift_board(
        claim, (-offset for offset in _get_competitor_offsets(game)), _NO_TARGET
    )
    return (
        taken
        | unaffordable
        | (claim != _NO_TARGET) & (sum(other == claim for other in earlier) > 0)
    )


def _find_unaffordable_orders(game: Game, claim: Array, cost: Array) -> Array:
    """Return the orders that exceed the stock, which productions reserve in cell index order."""
    cells, owner = game.cells, g.OWNER.get_value(game.units)

    def process_next_order(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        cell, reserved, unaffordable = carry
        player = g.gather_cells(owner, cell) - 1
        old_reserved, stock = g.gather_cells(reserved, player), g.gather_cells(game.stock, player)
        new_reserved = old_reserved + g.gather_cells(cost, cell)
        has_cell = ~((claim == g.gather_cells(claim, cell)) & (cells < cell) & ~unaffordable).any()
        rejected = (old_reserved > 0) & (new_reserved > stock)
        reserves = has_cell & ~rejected
        # The first production may exceed the stock, which blocks every later order.
        blocked = reserves & (new_reserved > stock) & (cells > cell) & (owner == player + 1)
        unaffordable |= blocked | rejected & (cells == cell)
        return (
            find_next_contested(cell),
            jnp.where(reserves & (np.arange(2) == player), new_reserved, reserved),
            unaffordable,
        )

    def find_next_contested(cell: Array | int) -> Array:
        return jnp.where(contested & (cells > cell), cells, len(cells)).min()

    reserved = g.sum_by_player(game.units, g.get_cost(game.orders))
    is_over_budget = reserved + g.sum_by_player(game.units, cost) > game.stock
    contested = (cost > 0) & jnp.where(owner == 1, is_over_budget[0], is_over_budget[1])
    initial_carry = find_next_contested(-1), reserved, jnp.zeros(len(cells), bool)
    return jax.lax.while_loop(
        lambda carry: carry[0] < len(cells), process_next_order, initial_carry
    )[2]


def _apply_harvests(game: Game, harvests: Array) -> Array:
    """Return the units after `harvests`, which take from any unit in the target cell."""
    target = jnp.where(harvests != 0, _get_target_cells(game, harvests), _NO_TARGET)
    rank = (g.OWNER.get_value(game.units) << 28) + (g.RANK.get_value(harvests) << 16) + game.cells
    earlier_count = sum(
        same & (other < rank) for same, other in _match_competitors(game, target, rank)
    )
    available = jnp.where(
        g.UNIT_TYPE.get_value(game.units) == u.EMPTY,
        0,
        jnp.maximum(g.LOAD.get_value(game.units), 1),
    )
    succeeds = (harvests != 0) & (earlier_count < g.gather_cells(available, target))
    taken = _sum_at_targets(game, harvests, jnp.ones_like(harvests), u.DIRECTIONS)
    depleted = (taken > 0) & (taken >= available)
    return jnp.where(depleted, 0, game.units + g.LOAD.to_bits(succeeds - taken))


def _get_target_cells(game: Game, orders: Array) -> Array:
    return game.cells + game.get_index_offset(*g.get_target_offset(orders))


def _sum_at_targets(game: Game, orders: Array, values: Array, offsets: np.ndarray) -> Array:
    """Return, per cell, the sum of `values` over the `orders` that target it with `offsets`."""
    index_offsets = sorted(set(game.get_index_offset(*offsets.T).tolist()))
    order_offset = jnp.where(
        orders != 0, game.get_index_offset(*g.get_target_offset(orders)), _NO_TARGET
    )
    reverse_offsets = [-offset for offset in index_offsets]
    senders = zip(
        index_offsets,
        g.shift_board(order_offset, reverse_offsets, _NO_TARGET),
        g.shift_board(values, reverse_offsets),
        strict=True,
    )
    return jnp.asarray(
        sum(
            jnp.where(sender_offset == offset, value, 0) for offset, sender_offset, value in senders
        )
    )


def _get_competitor_offsets(game: Game) -> list[int]:
    """Return the positive index offsets between two cells that share a neighbor."""
    return sorted({2, game.width - 1, game.width + 1, 2 * game.width} - {0})


def _match_competitors(game: Game, target: Array, values: Array) -> list[tuple[Array, Array]]:
    """Return, per cell with a shared neighbor, whether its `target` is equal, and its `values`."""
    offsets = [sign * offset for offset in _get_competitor_offsets(game) for sign in (-1, 1)]
    others = zip(
        g.shift_board(target, offsets, _NO_TARGET), g.shift_board(values, offsets), strict=True
    )
    return [((other == target) & (target != _NO_TARGET), value) for other, value in others]
