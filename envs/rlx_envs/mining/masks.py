"""Masks for the eight action heads: the paper's partial masks, and exact dependent masks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.mining import board as b
from rlx_envs.mining import rules
from rlx_envs.rts import units as u


def get_head_sizes(size: int) -> tuple[int, ...]:
    """Return the head sizes: source, order type, four directions, product and target."""
    return (size * size, 6, 4, 4, 4, 4, 7, size * size)


def compute_paper_masks(state: b.State) -> tuple[Array, ...]:
    """Return one mask per head. Only the source and the target heads are restricted.

    Sources are the agent's units that appear idle, and targets are the opponent's units.
    """
    cells = b.hide_claims(state.cells)
    source = (b.OWNER.get_value(cells) == b.AGENT) & (b.ORDER_TYPE.get_value(cells) == u.NO_OP)
    unmasked = [jnp.ones(size, bool) for size in get_head_sizes(b.get_side_length(cells))[1:-1]]
    return (source, *unmasked, b.OWNER.get_value(cells) == b.OPPONENT)


def compute_full_mask(state: b.State, previous_choices: tuple[Array, ...]) -> Array:
    """Return the next head's mask, given `previous_choices`. An unused head's mask is empty.

    Only the orders of the chosen source unit are evaluated. While every unit is busy, the only
    legal action is a no-op to one of the agent's units, which increments no counter.
    """
    if not previous_choices:
        idle = b.is_idle(state.cells)
        return jnp.where(idle.any(), idle, b.OWNER.get_value(b.hide_claims(state.cells)) == b.AGENT)
    orders, *parameter_masks = compute_order_masks(state, previous_choices[0])
    if len(previous_choices) == 1:
        return orders
    head = len(previous_choices) - 2
    used_by = (u.MOVE, u.HARVEST, u.RETURN, u.PRODUCE, u.PRODUCE, u.ATTACK)[head]
    return parameter_masks[head] & (previous_choices[1] == used_by)


@jax.jit(inline=True)  # traced once, although seven heads call it
def compute_order_masks(state: b.State, source: Array) -> tuple[Array, ...]:
    """Return the masks of the seven heads after `source`, each for the order type that uses it."""
    options = rules.get_unit_options(state, source)
    move, harvest, deliver, produce = options.directions & options.unclaimed
    products = options.products & options.within_budget
    targets = rules.can_attack(state.cells, source, np.arange(state.cells.size), state.cells)
    possible = [move.any(), harvest.any(), deliver.any(), produce.any() & products.any()]
    orders = jnp.stack([True, *possible, targets.any()])
    orders &= b.is_idle(options.unit) | (np.arange(6) == u.NO_OP)
    return orders, move, harvest, deliver, produce, products, targets
