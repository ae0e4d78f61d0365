"""A round-robin tournament of the built-in bots."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from experiments.tables import print_table
from rlx import episodes
from rlx_envs.microrts import MicroRTS, micro_rts

BOT_NAMES = ("random-biased", "worker-rush", "light-rush")


def play_tournament(env: MicroRTS, key: Array, game_count: int) -> np.ndarray:
    """Return player 0's result in each game of each pair of `BOT_NAMES`, [3, 3, game_count]."""
    bots = [env.named_players[name] for name in BOT_NAMES]

    def play_game(key: Array, bot_indices: Array) -> Array:
        def play_step(carry: tuple) -> tuple:
            key, episode, _, _ = carry
            key, step_key = jax.random.split(key)
            actions = [bot(step_key, episode.obs, episode.mask, episode.state) for bot in bots]
            action = jnp.stack(actions)[bot_indices[episode.player]]
            episode, ts = episodes.step_episode(env, step_key, episode, action)
            return key, episode, ts.reward[0], ts.done

        carry = key, episodes.start_episode(env, key), jnp.float32(0), jnp.array(False)
        return jax.lax.while_loop(lambda carry: ~carry[3], play_step, carry)[2]

    pairs = np.array(list(product(range(len(bots)), repeat=2)), np.int32)
    play_batch = jax.jit(jax.vmap(play_game, (0, None)))
    results = list(map(play_batch, jax.random.split(key, (len(pairs), game_count)), pairs))
    return np.reshape(results, (len(bots), len(bots), game_count))


def _format_record(results: np.ndarray) -> str:
    return "–".join(str((results == result).sum()) for result in (1, -1, 0))


def main(sizes: tuple[int, ...] = (8, 16), games: int = 20, slots: int = 6, seed: int = 0) -> None:
    """Print the wins, losses and truncated games of each row's bot as player 0.

    Args:
        sizes: The sizes of the built-in maps.
        games: The number of games of each pair.
        slots: The maximum number of units that a bot can order in one tick.
        seed: The seed of the random-biased bot.
    """
    for size in sizes:
        env = micro_rts(size, slots=slots, skip=True)
        results = play_tournament(env, jax.random.key(seed), games)
        rows = [
            [name, *map(_format_record, row)] for name, row in zip(BOT_NAMES, results, strict=True)
        ]
        print_table([f"{size}x{size}", *BOT_NAMES], rows)
