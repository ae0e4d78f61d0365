"""The rules of the µRTS harvesting task: order validation and the state transition."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.mining import board as b
from rlx_envs.rts import units as u

DROPPED, ACCEPTED, ILLEGAL, CONFLICTING = range(4)


class UnitOptions(NamedTuple):
    """The orders available to the unit in one cell, if it is idle.

    Attributes:
        unit: The packed unit.
        neighbors: The flat indices of the four adjacent cells, clipped to the board, int32 [4].
        directions: The legal directions of move, harvest, return and produce, bool [4, 4].
        products: The legal products, bool [7].
        unclaimed: The directions whose cell no pending order claims, bool [4].
        within_budget: The products that the stock covers along with any pending cost, bool [7].
    """

    unit: Array
    neighbors: Array
    directions: Array
    products: Array
    unclaimed: Array
    within_budget: Array


class OrderResult(NamedTuple):
    """An order's `outcome` (DROPPED, ACCEPTED, ...), reward and invalid-action flags."""

    outcome: Array
    reward: Array
    empty_cell: Array
    not_owned: Array
    busy: Array


def get_unit_options(state: b.State, source: Array) -> UnitOptions:
    """Return the orders available to the unit in cell `source`, excluding attacks."""
    # At an edge, the clipped neighbor is the unit itself, which is never a legal target.
    neighbors = b.get_neighbors(b.get_side_length(state.cells), source)
    unit, neighbor_cells = b.hide_claims(state.cells[source]), state.cells[neighbors]
    unit_type = b.UNIT_TYPE.get_value(unit)
    load = b.LOAD.get_value(unit)
    neighbor_units = b.hide_claims(neighbor_cells)
    friendly_base = (b.UNIT_TYPE.get_value(neighbor_units) == u.BASE) & (
        b.OWNER.get_value(neighbor_units) == b.AGENT
    )
    directions = [
        (neighbor_units == 0) & (unit_type >= u.WORKER),
        (b.UNIT_TYPE.get_value(neighbor_units) == u.PILE) & (unit_type == u.WORKER) & (load == 0),
        friendly_base & (unit_type == u.WORKER) & (load == 1),
        neighbor_units == 0,
    ]
    cost = u.COST[1:]
    return UnitOptions(
        unit=unit,
        neighbors=neighbors,
        directions=jnp.stack(directions),
        products=(unit_type == u.PRODUCER_TYPE[1:]) & (state.stock >= cost),
        unclaimed=b.CLAIMED.get_value(neighbor_cells) == 0,
        # µRTS checks each pending cost separately, not their sum, so the stock can be negative.
        within_budget=state.stock - b.PENDING_COST.get_value(state.cells).max() >= cost,
    )


def can_attack(
    cells: Array, source: Array, target: Array | np.ndarray, target_unit: Array
) -> Array:
    """Return whether the unit in `source` can attack `target_unit` in the cells `target` [...]."""
    size = b.get_side_length(cells)
    attack_range = jnp.asarray(u.ATTACK_RANGE)[b.UNIT_TYPE.get_value(cells[source])]
    dx, dy = target % size - source % size, target // size - source // size
    return (b.OWNER.get_value(target_unit) == b.OPPONENT) & (
        dx * dx + dy * dy <= attack_range * attack_range
    )


def apply_action(state: b.State, action: Array) -> tuple[b.State, OrderResult]:
    """Issue the order `action`, int32 [8], and advance by `TICKS_PER_STEP` ticks."""
    state, result = _issue_order(state, action)
    return _advance_time(state), result


def is_exhausted(state: b.State) -> Array:
    """Return whether both piles are depleted, which terminates the episode."""
    return ~b.get_pile_contents(state.cells).any()


def _issue_order(state: b.State, action: Array) -> tuple[b.State, OrderResult]:
    """Update the source and target cells. Orders that finish within the step apply immediately."""
    source, order, product, target = action[0], action[1], action[6], action[7]
    options = get_unit_options(state, source)
    row = jnp.clip(order - u.MOVE, 0, 3)
    direction = action[2 + row]
    moves, harvests, returns, produces, attacks = (
        order == order_type for order_type in range(1, 6)
    )
    target_index = jnp.where(attacks, target, options.neighbors[direction])
    unit, target_cell = options.unit, state.cells[target_index]

    legal = options.directions[row, direction] & (~produces | options.products[product])
    legal = jnp.where(attacks, can_attack(state.cells, source, target_index, target_cell), legal)
    has_conflict = (moves | produces) & ~options.unclaimed[direction]
    has_conflict |= produces & ~options.within_budget[product]
    outcome = jnp.where(legal, jnp.where(has_conflict, CONFLICTING, ACCEPTED), ILLEGAL)
    outcome = jnp.where(b.is_idle(unit), jnp.where(order == u.NO_OP, ACCEPTED, outcome), DROPPED)
    accepted = outcome == ACCEPTED

    unit_type, product_type = b.UNIT_TYPE.get_value(unit), product + 1
    duration = jnp.where(moves | returns, jnp.asarray(u.MOVE_TIME)[unit_type], 0)
    timer = b.TICKS.to_bits(
        jnp.where(produces, jnp.asarray(u.PRODUCTION_TIME)[product_type], duration)
    )
    claim, unit_load = timer + b.CLAIMED.to_bits(1), b.LOAD.to_bits(1)
    damage = jnp.asarray(u.DAMAGE)[unit_type]
    product_cell = b.make_unit(product_type, b.AGENT) + b.PENDING_COST.to_bits(
        jnp.asarray(u.COST)[product_type]
    )
    damaged = jnp.where(
        b.HEALTH.get_value(target_cell) > damage, target_cell - b.HEALTH.to_bits(damage), 0
    )
    effects = [  # (condition, new source cell, new target cell)
        (moves, unit + timer + b.ORDER_TYPE.to_bits(u.MOVE), unit + claim),
        (
            harvests,
            unit + unit_load,
            jnp.where(b.LOAD.get_value(target_cell) > 1, target_cell - unit_load, 0),
        ),
        (returns, unit - unit_load, target_cell),
        (produces, unit + timer + b.ORDER_TYPE.to_bits(u.PRODUCE), product_cell + claim),
        (attacks, unit, damaged),
    ]
    # An illegal order becomes a wait of the same duration.
    new_source = state.cells[source] + jnp.where(outcome == ILLEGAL, timer, 0)
    new_target = target_cell
    for chosen, source_result, target_result in effects:
        new_source = jnp.where(accepted & chosen, source_result, new_source)
        new_target = jnp.where(accepted & chosen, target_result, new_target)
    cells = state.cells.at[jnp.stack([source, target_index])].add(
        jnp.stack([new_source - state.cells[source], new_target - target_cell])
    )

    owned = b.OWNER.get_value(unit) == b.AGENT
    result = OrderResult(
        outcome=outcome,
        reward=(accepted & (harvests | returns)).astype(jnp.float32),
        empty_cell=unit == 0,
        not_owned=(unit != 0) & ~owned,
        busy=owned & ~b.is_idle(unit) & (order != u.NO_OP),
    )
    return state._replace(cells=cells, stock=state.stock + (accepted & returns)), result


def _advance_time(state: b.State) -> b.State:
    """Complete the due orders: vacate source cells, fill claimed cells, and charge for products."""
    cells = state.cells
    due = b.TICKS.get_value(cells) <= b.TICKS_PER_STEP
    completed = jnp.where(b.ORDER_TYPE.get_value(cells) == u.MOVE, 0, b.UNIT.get_value(cells))
    return b.State(
        cells=jnp.where(due, completed, cells - b.TICKS.to_bits(b.TICKS_PER_STEP)),
        stock=state.stock - jnp.where(due, b.PENDING_COST.get_value(cells), 0).sum(dtype=jnp.int32),
        steps=state.steps + 1,
    )
