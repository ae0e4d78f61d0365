"""Measure how often a Connect Four policy plays a suboptimal move in solved positions."""

import csv
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx
from rlx.types import State

Position = tuple[State, rlx.TimeStep]

CELL_COUNT = 42


def read_positions(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Read solved positions from the CSV file `path`.

    Returns:
        The name of each position's set, [N]. The columns played, padded with -1, [N, 42]. The
        outcome of each column as 1, 0 or -1, or NaN if the column is full, [N, 7].
    """
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    padded_moves = [row["moves"].strip().ljust(CELL_COUNT, "0") for row in rows]
    moves = [[int(digit) - 1 for digit in digits] for digits in padded_moves]
    scores = [[float(row[f"col{n}"].strip() or "nan") for n in range(1, 8)] for row in rows]
    return np.array([row.get("set", "") for row in rows]), np.array(moves), np.sign(scores)


def replay_moves(env: rlx.Env, moves: Array) -> Position:
    """Return the state and time step after `moves`. Negative entries of `moves` are padding."""
    key = jax.random.key(0)

    def apply_move(position: Position, move: Array) -> tuple[Position, None]:
        stepped = env.step(key, position[0], move)
        return jax.tree.map(lambda old, new: jnp.where(move < 0, old, new), position, stepped), None

    return jax.lax.scan(apply_move, env.step(key, env.reset(key)[0], moves[0]), moves[1:])[0]


def main(run: Path, positions: Path, /, simulations: int = 128) -> None:
    """Print the error rates of random play, of the greedy policy and of search.

    Args:
        run: A run directory of pgx:connect_four.
        positions: A CSV file. `moves` lists the columns played, 1 to 7. `col1` to `col7` hold the
            current player's score after each legal move: positive for a win, 0 for a draw and
            negative for a loss.
        simulations: The number of simulations in each search.
    """
    loaded_run, (set_names, moves, outcomes) = rlx.runs.load(run), read_positions(positions)
    env, policy, key = loaded_run.env, loaded_run.policy(), jax.random.key(0)
    states, ts = jax.jit(jax.vmap(lambda row: replay_moves(env, row)))(moves)
    if mismatch_count := (np.isnan(outcomes) == ts.mask).any(1).sum():
        raise SystemExit(
            f"{positions}: expected a score for exactly the legal moves, "
            f"but {mismatch_count} of {len(moves)} rows differ"
        )
    is_error = outcomes < np.nanmax(outcomes, axis=1, keepdims=True)
    search = jax.vmap(lambda state, ts: rlx.search(env, policy, key, state, ts, simulations))
    row_indices = np.arange(len(moves))
    errors_by_method = {
        "random": is_error.sum(1) / ts.mask.sum(1),
        "greedy": is_error[row_indices, policy.greedy(ts.obs, ts.mask)],
        "search": is_error[row_indices, jax.jit(search)(states, ts)],
    }
    for method, errors in errors_by_method.items():
        rates = (f"{name} {errors[set_names == name].mean():.1%}" for name in np.unique(set_names))
        summary = f"error rate {errors.mean():.2%} on {len(errors):,} positions"
        print(f"{method}: {summary} ({', '.join(rates)})")
