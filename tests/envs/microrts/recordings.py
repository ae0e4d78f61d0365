"""Loading and replay of games recorded from Gym-µRTS."""

from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from rlx_envs import microrts
from rlx_envs.microrts import game as g
from rlx_envs.microrts import grid, rewards, rules
from rlx_envs.rts import units as u

DATA_DIRECTORY = Path(__file__).parent / "data"


@cache
def load_recording(name):
    """Return the arrays of recording `name`, plus each row's episode and per-cell orders."""
    with np.load(DATA_DIRECTORY / f"{name}.npz") as file:
        recording = dict(file)
    rows, cells = len(recording["time"]), recording["walls"].size
    row = np.arange(rows).repeat(np.diff(recording["order_start"]))
    player, cell = recording["orders"][:, :2].T
    # The last axis holds seven action components, a bot's wait ticks, and the issue order.
    cell_orders = np.zeros((rows, 2, cells, 9), np.int32)
    sequence = np.arange(len(row)) - recording["order_start"][row]
    cell_orders[row, player, cell] = np.c_[recording["orders"][:, 2:], sequence]
    episode = np.arange(len(recording["versus"])).repeat(np.diff(recording["episode_start"]))
    return recording | {"cell_orders": cell_orders, "episode": episode}


@jax.jit
def tick_against_bot(game, cell_orders):
    """Advance one tick like `microrts.tick`, with player 1 controlled by a µRTS bot."""
    agent, bot = grid.to_orders(cell_orders[..., :7])
    wait, sequence = cell_orders[1, :, 7:].T
    bot += g.TICKS.to_bits(wait) + jnp.where(bot != 0, g.RANK.to_bits(sequence), 0)
    orders = jnp.where(g.OWNER.get_value(game.units) == 1, agent, bot)
    issued, accepted = rules.issue_orders(game, orders, cancel_races=True)
    next_game = rules.advance_time(issued)
    return next_game, rewards.compute_raw_rewards(game, accepted, next_game)


@cache
def replay_recording(name):
    """Replay recording `name` from its map file. Return the game and raw rewards of each row."""
    recording = load_recording(name)
    start = microrts.read_map(DATA_DIRECTORY / "maps" / f"{name}.xml")
    game, rows = start, []
    for cell_orders, time, episode in zip(
        recording["cell_orders"], recording["time"], recording["episode"], strict=True
    ):
        if time == 0:
            game, raw_rewards = start, np.zeros((2, 6), np.int32)
        elif recording["versus"][episode]:
            game, raw_rewards = tick_against_bot(game, cell_orders)
        else:
            game, raw_rewards = microrts.tick(game, cell_orders[..., :7])
        rows.append((game, raw_rewards))
    return jax.tree.map(lambda *leaves: np.stack(list(map(np.asarray, leaves))), *rows)


def to_recording_arrays(games):
    """Convert the batch `games` to the array format of a recording."""
    units, orders = (x.reshape(-1, *games.shape) for x in (games.units, games.orders))
    order_type, (dx, dy) = g.ORDER_TYPE.get_value(orders), g.get_target_offset(orders)
    side = sum(d * ((dx == x) & (dy == y)) for d, (x, y) in enumerate(u.DIRECTIONS))
    return {
        "unit_type": g.UNIT_TYPE.get_value(units),
        "unit_owner": g.OWNER.get_value(units),
        "unit_hp": g.HEALTH.get_value(units),
        "unit_resources": g.LOAD.get_value(units),
        "order_type": order_type,
        "order_ticks_left": g.TICKS.get_value(orders),
        "order_parameter": np.where(order_type == u.ATTACK, 7 * (dy + 3) + dx + 3, side),
        "order_product": np.maximum(g.PRODUCT.get_value(orders) - 1, 0),
        "stock": games.stock,
        "time": games.time,
    }


def select_rows(games, rows):
    return jax.tree.map(lambda x: x[rows], games)
