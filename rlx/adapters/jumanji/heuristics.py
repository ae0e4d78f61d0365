"""Heuristic policies for jumanji problems, which serve as baselines and as imitation targets."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.signal import convolve2d
from jumanji.environments.packing.tetris.constants import TETROMINOES_LIST

from rlx.types import Observation, State


def _select_min_cost(cost: Array, mask: Array) -> Array:
    """Return the legal action with the minimum `cost`. Ties go to the lowest index."""
    index = jnp.where(mask, jnp.minimum(cost, 1e30), jnp.inf).argmin()
    return index if mask.ndim == 1 else jnp.stack(jnp.unravel_index(index, mask.shape))


def _compute_distances(obs: Observation) -> Array:
    return jnp.linalg.norm(obs["coordinates"] - obs["coordinates"][obs["position"]], axis=-1)


def select_nearest_city(key: Array, obs: Observation, mask: Array) -> Array:
    """Select the nearest unvisited city."""
    return _select_min_cost(_compute_distances(obs), mask)


def select_nearest_customer(key: Array, obs: Observation, mask: Array) -> Array:
    """Select the nearest customer whose demand fits the capacity, or else the depot."""
    return _select_min_cost(_compute_distances(obs).at[0].set(jnp.inf), mask)


def select_best_ratio(key: Array, obs: Observation, mask: Array) -> Array:
    """Select the item with the highest ratio of value to weight."""
    return _select_min_cost(-obs["values"] / jnp.maximum(obs["weights"], 1e-9), mask)


def select_best_fit(key: Array, obs: Observation, mask: Array) -> Array:
    """Select the largest item that fits, and the smallest empty space that can contain it."""
    item_volumes = obs["items.x_len"] * obs["items.y_len"] * obs["items.z_len"]
    space_volumes = jnp.stack([obs[f"ems.{axis}2"] - obs[f"ems.{axis}1"] for axis in "xyz"]).prod(0)
    item = _select_min_cost(-item_volumes, mask.any(0))
    return jnp.stack([_select_min_cost(space_volumes, mask[:, item]), item])


def select_first_fit(key: Array, obs: Observation, mask: Array) -> Array:
    """Select the lowest color that no adjacent node has."""
    return mask.argmax()


def select_lowest_risk(key: Array, obs: Observation, mask: Array) -> Array:
    """Select the cell whose revealed neighbors have the fewest mines per unrevealed cell.

    A cell adjacent to a 0 is safe. One without revealed neighbors gets the board's mine density.
    """
    board = obs["board"]
    unrevealed_counts = convolve2d(mask.astype(float), jnp.ones((3, 3)), "same")
    density = jnp.pad(
        jnp.where(mask, -1, board / jnp.maximum(unrevealed_counts, 1)), 1, constant_values=-1
    )
    rows, columns = board.shape
    window = jnp.stack([density[y : y + rows, x : x + columns] for y in range(3) for x in range(3)])
    risk = jnp.where(window.max(0) < 0, obs["num_mines"] / mask.sum(), window.max(0))
    return _select_min_cost(jnp.where((window == 0).any(0), 0, risk), mask)


def select_fewest_candidates(key: Array, obs: Observation, mask: Array) -> Array:
    """Select the cell with the fewest legal digits, and the lowest of those digits."""
    return _select_min_cost(mask.sum(-1, keepdims=True), mask)


def select_lowest_landing(key: Array, obs: Observation, mask: Array, state: State) -> Array:
    """Select the rotation and column that minimize the mean height of the dropped piece."""
    pieces = jnp.array(TETROMINOES_LIST)[state.tetromino_index] > 0  # [rotation, row, column]
    rows, columns = obs["grid"].shape
    depths = jnp.where(obs["grid"].any(0), obs["grid"].argmax(0), rows)
    piece_depths = depths.at[jnp.arange(columns)[:, None] + jnp.arange(4)].get(mode="clip")
    row = jnp.arange(4)[:, None]
    top = jnp.where(pieces[:, None], piece_depths[:, None] - row, rows).min((2, 3))
    return _select_min_cost(-top - (pieces * row).sum((1, 2))[:, None] / 4, mask)


HEURISTICS: dict[str, dict[str, Any]] = {
    "TSP": {"nearest": select_nearest_city},
    "CVRP": {"nearest": select_nearest_customer},
    "Knapsack": {"best-ratio": select_best_ratio},
    "BinPack": {"best-fit": select_best_fit},
    "GraphColoring": {"first-fit": select_first_fit},
    "Minesweeper": {"lowest-risk": select_lowest_risk},
    "Sudoku": {"fewest-candidates": select_fewest_candidates},
    "Tetris": {"lowest-landing": select_lowest_landing},
}
