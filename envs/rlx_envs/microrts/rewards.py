"""The rewards and the material potential."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.microrts import game as g
from rlx_envs.microrts.game import Game, StepState
from rlx_envs.rts import units as u

EVENT_WEIGHTS = np.array([10, 1, 1, 0.2, 1, 4], np.float32)  # from the Gym-µRTS paper

# In resources, by unit type. Combat units count double, so that producing one beats saving its
# cost.
_UNIT_VALUE = np.where(np.arange(8) >= u.WORKER, 2 * u.COST, u.COST)
_MATERIAL_SCALE = 16.0


def compute_result(game: Game) -> Array:
    """Return int32 [2]: 1 for the winner, −1 for a player without units, and 0 otherwise."""
    alive = game.is_alive()
    return jnp.where(alive, jnp.where(alive.all(), 0, 1), -1).astype(jnp.int32)


def compute_raw_rewards(before: Game, accepted: Array, after: Game) -> Array:
    """Return each player's result and counts of five classes of `accepted` orders, int32 [2, 6]."""
    order_type, product = g.ORDER_TYPE.get_value(accepted), g.PRODUCT.get_value(accepted)
    events = (
        (order_type == u.HARVEST) | (order_type == u.RETURN),
        product == u.WORKER,
        (product == u.BASE) | (product == u.BARRACKS),
        order_type == u.ATTACK,
        product > u.WORKER,
    )
    return jnp.stack(
        [compute_result(after), *(g.sum_by_player(before.units, x) for x in events)],
        -1,
        dtype=jnp.int32,
    )


def compute_material_potential(state: StepState) -> Array:
    """Return each player's advantage in units and resources, squashed into (−1, 1), [2]."""
    game = state.game
    unit_type, load = g.UNIT_TYPE.get_value(game.units), g.LOAD.get_value(game.units)
    per_hit_point = g.select_entry(_UNIT_VALUE / np.maximum(u.HIT_POINTS, 1), unit_type)
    material = (
        g.sum_by_player(game.units, per_hit_point * g.HEALTH.get_value(game.units) + load / 2)
        + game.stock
    )
    return jnp.tanh((material - material[::-1]) / _MATERIAL_SCALE).astype(jnp.float32)
