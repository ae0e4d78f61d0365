"""The Gym-µRTS interface: observation planes, and an action and a mask for every cell."""

from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.microrts import game as g
from rlx_envs.microrts import rewards, rules
from rlx_envs.microrts.game import Game
from rlx_envs.rts import planes as p
from rlx_envs.rts import units as u

# Order type, directions of move, harvest, return and produce, product, and attack target.
COMPONENT_SIZES = (6, 4, 4, 4, 4, 7, 49)
_FIRST_BITS = tuple(accumulate(COMPONENT_SIZES, initial=1))  # bit 0 is the source bit
_FIRST_PRODUCT_BIT, _FIRST_TARGET_BIT = _FIRST_BITS[5:7]
_BITS_PER_WORD = 27  # the 79 bits of a mask are computed as three integers


@jax.jit
def tick(game: Game, orders: Array) -> tuple[Game, Array]:
    """Advance `game` by one tick, as Gym-µRTS does in self-play. The game is never reset.

    Args:
        game: The game state.
        orders: Both players' action components for every cell, int [2, H·W, 7].

    Returns:
        The next game state, and each player's raw rewards, int32 [2, 6].
    """
    if (orders := jnp.asarray(orders)).shape != (2, len(game.cells), len(COMPONENT_SIZES)):
        raise ValueError(f"orders must have shape {(2, len(game.cells), 7)}, got {orders.shape}")
    components = jnp.where((g.OWNER.get_value(game.units) == 1)[:, None], orders[0], orders[1])
    issued, accepted = rules.issue_orders(game, to_orders(components), cancel_races=False)
    next_game = rules.advance_time(issued)
    return next_game, rewards.compute_raw_rewards(game, accepted, next_game)


@jax.jit
def planes(game: Game, player: int | Array) -> Array:
    """Return the Gym-µRTS observation of `player` (0 or 1) in `game`, uint8 [H, W, 27]."""
    unit_type, owner = g.UNIT_TYPE.get_value(game.units), g.OWNER.get_value(game.units)
    # Gym-µRTS encodes piles as friendly units in player 1's observation.
    owner = jnp.where((player == 0) | (unit_type == u.EMPTY), owner, jnp.where(owner == 1, 2, 1))
    bits = p.pack_planes(
        g.HEALTH.get_value(game.units),
        g.LOAD.get_value(game.units),
        owner,
        unit_type,
        g.ORDER_TYPE.get_value(game.orders),
    )
    return p.unpack_planes(g.prevent_fusion(bits.reshape(game.shape)))


@jax.jit
def cell_masks(game: Game, player: int | Array) -> Array:
    """Return the Gym-µRTS action mask of `player` (0 or 1) in `game`, bool [H, W, 79].

    The first entry is whether the cell holds an idle unit of `player`. The other 78 are the masks
    of the seven action components.
    """
    offsets = g.ATTACK_OFFSETS[g.IN_RANGE].tolist()
    x, units_by_offset = game.get_coordinates(game.cells)[0], {}
    for (dx, dy), units in zip(
        offsets,
        g.shift_board(game.units, (game.get_index_offset(*offset) for offset in offsets), g.WALL),
        strict=True,
    ):
        units_by_offset[dx, dy] = jnp.where((x + dx >= 0) & (x + dx < game.width), units, g.WALL)

    def is_legal_order(order_type: int, dx: int, dy: int, product: int = 0) -> Array:
        order = g.make_order(order_type, dx, dy, product)
        return rules.is_legal(game.units, order, units_by_offset[dx, dy], game.stock[player])

    words = [jnp.full_like(game.units, 0b11), *[jnp.zeros_like(game.units)] * 2]  # source, no-op

    def set_mask_bits(flag: Array, order_type: int, *bits: int) -> None:
        for bit in (1 + order_type, *bits):
            words[bit // _BITS_PER_WORD] |= jnp.where(flag, 1 << bit % _BITS_PER_WORD, 0)

    for side, (dx, dy) in enumerate(u.DIRECTIONS.tolist()):
        for order_type in (u.MOVE, u.HARVEST, u.RETURN):
            set_mask_bits(
                is_legal_order(order_type, dx, dy), order_type, _FIRST_BITS[order_type] + side
            )
        for unit_type in range(u.BASE, u.RANGED + 1):
            bits = _FIRST_BITS[u.PRODUCE] + side, _FIRST_PRODUCT_BIT + unit_type - 1
            set_mask_bits(is_legal_order(u.PRODUCE, dx, dy, unit_type), u.PRODUCE, *bits)
    for index, offset in zip(np.flatnonzero(g.IN_RANGE).tolist(), offsets, strict=True):
        set_mask_bits(is_legal_order(u.ATTACK, *offset), u.ATTACK, _FIRST_TARGET_BIT + index)

    packed = g.prevent_fusion([jnp.where(game.is_idle(player), word, 0) for word in words])
    word, bit = np.divmod(np.arange(_FIRST_BITS[-1], dtype=np.int32), _BITS_PER_WORD)
    low, middle, high = (bits.reshape(*game.shape, 1) for bits in packed)
    return jnp.where(word == 0, low, jnp.where(word == 1, middle, high)) & (1 << bit) != 0


def to_orders(components: Array) -> Array:
    """Convert `components` [..., 7] to packed orders [...]. Out-of-range values give a no-op."""
    order_type, *sides, product, cell = jnp.unstack(jnp.asarray(components, jnp.int32), axis=-1)
    side = sum(
        jnp.where(order_type == u.MOVE + index, direction, 0)
        for index, direction in enumerate(sides)
    )
    dx = jnp.where(
        order_type == u.ATTACK, cell % 7 - g.MAX_RANGE, g.select_entry(u.DIRECTIONS[:, 0], side)
    )
    dy = jnp.where(
        order_type == u.ATTACK, cell // 7 - g.MAX_RANGE, g.select_entry(u.DIRECTIONS[:, 1], side)
    )
    orders = g.make_order(order_type, dx, dy, jnp.where(order_type == u.PRODUCE, product + 1, 0))
    used = side, product * (order_type == u.PRODUCE), cell * (order_type == u.ATTACK)
    is_valid = (order_type > u.NO_OP) & (order_type <= u.ATTACK)
    for value, size in zip(used, COMPONENT_SIZES[-3:], strict=True):
        is_valid &= (value >= 0) & (value < size)
    return jnp.where(is_valid, orders, 0)


def to_components(orders: Array) -> Array:
    """Convert packed `orders` to components [..., 7]. Unused components and waits become 0."""
    order_type, (dx, dy) = g.ORDER_TYPE.get_value(orders), g.get_target_offset(orders)
    side = jnp.where(dx == 0, 1 + dy, 2 - dx)
    sides = [
        jnp.where(order_type == directed_type, side, 0) for directed_type in range(u.MOVE, u.ATTACK)
    ]
    cell = jnp.where(order_type == u.ATTACK, 7 * g.DY.get_value(orders) + g.DX.get_value(orders), 0)
    return jnp.stack(
        [order_type, *sides, jnp.maximum(g.PRODUCT.get_value(orders) - 1, 0), cell], -1
    )


def project_to_mask(masks: Array, components: Array) -> Array:
    """Return `components` [..., 7] with each value that `masks` [..., 78] forbids replaced."""
    groups = jnp.split(masks, np.cumsum(COMPONENT_SIZES[:-1]), -1)
    one_hots = (
        components[..., i, None] == np.arange(size) for i, size in enumerate(COMPONENT_SIZES)
    )
    scores = (legal * (1 + one_hot) for legal, one_hot in zip(groups, one_hots, strict=True))
    return jnp.stack([score.argmax(-1) for score in scores], -1).astype(jnp.int32)


def reconstruct_game(start: Game, planes: Array, masks: Array, player: int | Array) -> Game:
    """Return a game on the map of `start` in which `player` observes `planes` and `masks`.

    Hidden quantities get their smallest consistent values, which suffices to run a policy.
    """
    cells = jnp.reshape(planes, (-1, p.NUM_PLANES))
    masks = jnp.reshape(masks, (len(start.cells), -1))
    groups = [p.LOAD_PLANES, p.OWNER_PLANES, p.UNIT_TYPE_PLANES, p.ORDER_PLANES]
    health, load, relative_owner, unit_type, order_type = (
        group.argmax(-1).astype(jnp.int32) for group in jnp.split(cells, groups, -1)
    )
    owner = jnp.where(
        unit_type <= u.PILE, 0, jnp.where(relative_owner == 1, player + 1, 2 - player)
    )
    units = (
        g.UNIT_TYPE.to_bits(unit_type)
        + g.OWNER.to_bits(owner)
        + g.HEALTH.to_bits(health)
        + g.LOAD.to_bits(load)
    )
    busy = (order_type != u.NO_OP) | (owner == player + 1) & (masks[:, 0] == 0)
    stock = jnp.where(masks[:, _FIRST_PRODUCT_BIT:_FIRST_TARGET_BIT] != 0, u.COST[1:], 0).max()
    return start.replace(
        units=units + (start.units & g.WALL),
        orders=jnp.where(busy, g.make_order(order_type, 0, 0) + g.TICKS.to_bits(1), 0),
        stock=jnp.where(np.arange(2) == player, stock, 0),
    )
