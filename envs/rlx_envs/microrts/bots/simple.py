"""The passive and random bots."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.microrts import game as g
from rlx_envs.microrts import rules
from rlx_envs.microrts.bots.order_loop import order_idle_units
from rlx_envs.microrts.game import Game
from rlx_envs.rts import units as u

_DX, _DY = u.DIRECTIONS.T
_ORDERS = np.concatenate(
    [
        [g.WAIT],
        *(g.make_order(order_type, _DX, _DY) for order_type in (u.MOVE, u.HARVEST, u.RETURN)),
        *(
            g.make_order(u.PRODUCE, _DX, _DY, unit_type)
            for unit_type in range(u.BASE, u.RANGED + 1)
        ),
        g.make_order(u.ATTACK, *g.ATTACK_OFFSETS[g.IN_RANGE].T),
    ],
    dtype=np.int32,
)
_WEIGHTS = np.where(np.isin(g.ORDER_TYPE.get_value(_ORDERS), (u.HARVEST, u.RETURN, u.ATTACK)), 5, 1)
_WEIGHTED_CUMSUM_MATRIX = np.triu(np.ones((len(_ORDERS),) * 2, np.float32)) * _WEIGHTS[
    :, None
].astype(np.float32)


def play_passive(key: Array, game: Game, player: Array, start: Game) -> Array:
    """Return a wait order for every idle unit of `player`."""
    return jnp.where(game.is_idle(player), g.WAIT, 0)


def play_random_biased(key: Array, game: Game, player: Array, start: Game) -> Array:
    """Sample a legal order per idle unit, with weight 5 for attack, harvest and return, else 1."""
    uniform = jax.random.uniform(key, game.units.shape)

    def choose_order(cell: Array, passable: Array) -> Array:
        target_unit = game.get_units_at(cell, *g.get_target_offset(_ORDERS))
        legal = rules.is_legal(
            g.gather_cells(game.units, cell), _ORDERS, target_unit, game.stock[player]
        )
        # On a CPU, this matrix product is faster than a cumulative sum.
        cumulative = legal.astype(jnp.float32) @ _WEIGHTED_CUMSUM_MATRIX
        return g.gather_cells(
            jnp.asarray(_ORDERS),
            (cumulative < g.gather_cells(uniform, cell) * cumulative[-1]).sum(),
        )

    return order_idle_units(game, player, choose_order)
