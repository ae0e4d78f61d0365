"""Shaping potentials. Each is an estimate of the remaining steps times `-STEP_VALUE`."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.mining import board as b
from rlx_envs.rts import units as u

STEP_VALUE = 0.5  # the first worker's round trip gives a reward of 2 in 4 steps
BUILD_STEPS = int(u.PRODUCTION_TIME[u.BASE]) // b.TICKS_PER_STEP


def compute_distance_potential(state: b.State) -> Array:
    """Return the potential of the worker nearest to a pile.

    It counts the steps to that pile or, if the worker carries a load, to the nearest base.
    """
    cells, size = b.hide_claims(state.cells), b.get_side_length(state.cells)
    piles = b.get_pile_cells(size)
    to_piles = jnp.where(
        b.get_pile_contents(cells)[:, None] > 0, _compute_distances(size, piles), 2 * size
    )
    to_pile = jnp.where(_is_agent_unit(cells, u.WORKER), to_piles.min(0), 4 * size)
    worker = to_pile.argmin()
    to_base = jnp.where(
        _is_agent_unit(cells, u.BASE), _compute_distances(size, worker), 2 * size
    ).min()
    steps = jnp.where(b.LOAD.get_value(cells[worker]) == 1, to_base, to_pile[worker]) - 1
    return -STEP_VALUE * steps * b.get_pile_contents(cells).any()


def compute_subgoal_potential(state: b.State) -> dict[str, Array]:
    """Return potentials for two subgoals per nonempty pile: reach it, and have a base next to it.

    `route` counts the steps of one worker's shortest path to all piles. `bases` counts the steps to
    transport their contents, or to build a base if that is less. A base under construction counts.
    """
    cells, size = state.cells, b.get_side_length(state.cells)
    piles = b.get_pile_cells(size)
    distances = _compute_distances(size, piles)
    remaining = b.get_pile_contents(cells)
    # Allow a loaded worker one more cell, so that its step to the base is not penalized.
    approach = jnp.maximum(distances - 1 - b.LOAD.get_value(cells), 0)
    workers = _is_agent_unit(b.hide_claims(cells), u.WORKER) & (remaining[:, None] > 0)
    route = jnp.where(workers, approach, 2 * size).min() + (remaining > 0).all() * (
        distances[0, piles[1]] - 2
    )
    haul = jnp.maximum(jnp.where(_is_agent_unit(cells, u.BASE), distances, 2 * size).min(1) - 2, 0)
    bases = jnp.minimum(2 * haul * remaining, BUILD_STEPS).sum()
    return {"route": -STEP_VALUE * route * (remaining > 0).any(), "bases": -STEP_VALUE * bases}


def _is_agent_unit(cells: Array, unit_type: int) -> Array:
    return (b.UNIT_TYPE.get_value(cells) == unit_type) & (b.OWNER.get_value(cells) == b.AGENT)


def _compute_distances(size: int, origins: Array | np.ndarray) -> Array | np.ndarray:
    """Return the Manhattan distance from `origins` [...] to every cell, [..., N²]."""
    y, x = np.divmod(np.arange(size * size, dtype=np.int32), size)
    return abs(origins[..., None] % size - x) + abs(origins[..., None] // size - y)
