"""Compare the ticks per CPU second of rlx's engine and the original engine."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import jax
import numpy as np
from jax import Array

from experiments.microrts import original
from experiments.tables import print_table
from rlx import episodes
from rlx.trees import select_rows
from rlx.types import PyTree
from rlx_envs.microrts import grid, micro_rts
from rlx_envs.microrts.env import Interface

Timer = Callable[[int], float]
"""A function that advances all games by a number of ticks and returns the CPU seconds."""


def main(
    sizes: tuple[int, ...] = (8, 16),
    interfaces: tuple[Interface, ...] = ("slots",),
    games: int = 64,
    ticks: int = 1000,
    repeats: int = 3,
) -> None:
    """Time self-play with random legal orders, including both players' observations and masks.

    rlx's engine runs the step function of training, with one Python call for each player's step.
    Sampling the orders is not timed.

    Args:
        sizes: The sizes of the built-in maps.
        interfaces: The MicroRTS interfaces to time.
        games: The number of parallel games.
        ticks: The number of ticks in one timing.
        repeats: The number of alternating timings after one warm-up. The median is reported.
    """
    rows = []
    for size in sizes:
        timers = {"original": _make_original_timer(size, games)}
        timers |= {f"rlx, {name}": _make_rlx_timer(size, name, games) for name in interfaces}
        rounds = [
            [games * ticks / timer(ticks) for timer in timers.values()] for _ in range(repeats + 1)
        ]
        rates = list(zip(*rounds[1:], strict=True))
        for name, engine_rates in zip(timers, rates, strict=True):
            rate, original_rate = median(engine_rates), median(rates[0])
            rate_range = f"{min(engine_rates):,.0f} to {max(engine_rates):,.0f}"
            speedup = f"{rate / original_rate:.1f}"
            rows.append([f"{size}x{size}", name, f"{rate:,.0f}", rate_range, speedup])
    print_table(["map", "engine", "ticks per CPU second", "range", "speedup"], rows)


def _make_original_timer(size: int, games: int) -> Timer:
    engine = original.make_engine(micro_rts(size).start, 2000, self_play_games=games)
    rng = np.random.default_rng(0)
    engine.reset()

    def time_ticks(ticks: int) -> float:
        seconds = 0.0
        for _ in range(ticks):
            seconds -= time.process_time()
            masks = engine.get_action_mask()
            seconds += time.process_time()
            orders = _sample_legal_choices(rng, masks, grid.COMPONENT_SIZES)
            seconds -= time.process_time()
            engine.step(orders)
            seconds += time.process_time()
        return seconds

    return time_ticks


def _make_rlx_timer(size: int, interface: Interface, games: int) -> Timer:
    env, key = micro_rts(size, interface=interface), jax.random.key(0)
    start = jax.vmap(lambda: episodes.start_episode(env, key), axis_size=games)()

    @jax.jit
    def step_batch(batch: PyTree, actions: Array) -> tuple[PyTree, Array]:
        batch, ts = jax.vmap(partial(episodes.step_episode, env, key))(batch, actions)
        return select_rows(ts.done, start, batch), ts.reward

    rng, batch = np.random.default_rng(0), start
    sizes, shape = [head.size for head in env.action_space.heads], env.action_space.no_action.shape

    def time_ticks(ticks: int) -> float:
        nonlocal batch
        seconds = 0.0
        for _ in range(2 * ticks):
            choices = _sample_legal_choices(rng, np.asarray(batch.mask), sizes)
            actions = choices.reshape(games, *shape)
            seconds -= time.process_time()
            batch, _ = jax.block_until_ready(step_batch(batch, actions))
            seconds += time.process_time()
        return seconds

    return time_ticks


def _sample_legal_choices(
    rng: np.random.Generator, masks: np.ndarray, sizes: Sequence[int]
) -> np.ndarray:
    """Return a random legal choice for each head, [..., heads], given `masks` [..., sum(sizes)]."""
    choices, is_idle = np.zeros((*masks.shape[:-1], len(sizes)), np.int32), masks[..., 0] != 0
    scores = masks[is_idle] * (1 + rng.random(masks[is_idle].shape))
    heads = np.split(scores, np.cumsum(sizes)[:-1], -1)
    choices[is_idle] = np.stack([head.argmax(-1) for head in heads], -1)
    return choices
