"""Shortest paths by breadth-first search on a bitboard."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.microrts.game import Game
from rlx_envs.rts import units as u

_BITS_PER_WORD = 32


def find_path_directions(game: Game, cell: Array, goals: Array, passable: Array) -> Array:
    """Return the directions, bool [4], that start a shortest path from `cell` to `goals`."""
    origin, passable = _pack_rows(game, game.cells == cell), _pack_rows(game, passable)

    def expand_frontier(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        reached, frontier = carry
        frontier = _find_adjacent_cells(frontier) & passable & ~reached
        return reached | frontier, frontier

    def should_continue(carry: tuple[Array, Array]) -> Array:
        frontier = carry[1]
        return jnp.where(frontier & adjacent != 0, 2, jnp.where(frontier != 0, 1, 0)).max() == 1

    adjacent, goals = _find_adjacent_cells(origin), _pack_rows(game, goals) & passable
    frontier = jax.lax.while_loop(should_continue, expand_frontier, (goals, goals))[1]
    neighbors = jnp.stack([_shift_rows(origin, dx, dy) for dx, dy in u.DIRECTIONS.tolist()])
    return (neighbors & frontier).max((1, 2)) != 0


def _pack_rows(game: Game, flags: Array) -> Array:
    """Pack `flags` [H·W] into uint32 [words, H], with one word per 32 columns."""
    parts = jnp.split(
        flags.reshape(game.shape), list(range(_BITS_PER_WORD, game.width, _BITS_PER_WORD)), 1
    )
    bits = 1 << np.arange(_BITS_PER_WORD, dtype=np.uint32)
    return jnp.stack([jnp.where(x, bits[: x.shape[1]], 0).sum(1, dtype=jnp.uint32) for x in parts])


def _shift_rows(rows: Array, dx: int, dy: int) -> Array:
    padded = jax.lax.pad(rows, jnp.uint32(0), [(dx, -dx, 0), (dy, -dy, 0)])
    if dx == 0:
        return padded
    return (
        rows << 1 | padded >> _BITS_PER_WORD - 1
        if dx > 0
        else rows >> 1 | padded << _BITS_PER_WORD - 1
    )


def _find_adjacent_cells(rows: Array) -> Array:
    return (
        _shift_rows(rows, 0, -1)
        | _shift_rows(rows, 1, 0)
        | _shift_rows(rows, 0, 1)
        | _shift_rows(rows, -1, 0)
    )
