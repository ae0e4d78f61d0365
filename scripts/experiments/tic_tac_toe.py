"""Train tic-tac-toe by self-play, and compute the exact loss probability of the greedy policy.

The opponent chooses uniformly among the minimax-optimal moves.

    python scripts/tic_tac_toe.py --seeds 5
"""

import itertools
from collections.abc import Callable, Mapping
from functools import cache
from statistics import fmean

import jax
import numpy as np

import rlx

Board = tuple[int, ...]  # row-major: 1 for the current player, -1 for the opponent, 0 if empty

LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
EMPTY_BOARD: Board = (0,) * 9


def apply_move(board: Board, move: int) -> Board:
    """Return `board` after `move`, from the next player's perspective."""
    return tuple(-1 if cell == move else -stone for cell, stone in enumerate(board))


@cache
def is_lost(board: Board) -> bool:
    """Return whether the previous player has three in a row on `board`."""
    return any(all(board[cell] == -1 for cell in line) for line in LINES)


@cache
def get_legal_moves(board: Board) -> list[int]:
    """Return the legal moves on `board`, or an empty list if the game is over."""
    return [] if is_lost(board) else [cell for cell, stone in enumerate(board) if not stone]


@cache
def compute_value(board: Board) -> int:
    """Return the minimax value of `board` for the current player: 1, 0 or -1."""
    return max(
        (-compute_value(apply_move(board, move)) for move in get_legal_moves(board)),
        default=-is_lost(board),
    )


def get_optimal_moves(board: Board) -> list[int]:
    """Return the legal moves that preserve the minimax value of `board`."""
    return [
        move
        for move in get_legal_moves(board)
        if -compute_value(apply_move(board, move)) == compute_value(board)
    ]


def compute_loss_probabilities(get_moves: Callable[[Board], list[int]]) -> tuple[float, float]:
    """Return the loss probability of a uniform choice from `get_moves`, moving first and second."""

    @cache
    def compute_probability(board: Board, is_agent_turn: bool) -> float:
        if not get_legal_moves(board):
            return float(is_agent_turn and is_lost(board))
        moves = get_moves(board) if is_agent_turn else get_optimal_moves(board)
        next_boards = (apply_move(board, move) for move in moves)
        return fmean(compute_probability(child, not is_agent_turn) for child in next_boards)

    return compute_probability(EMPTY_BOARD, True), compute_probability(EMPTY_BOARD, False)


def make_observations(boards: list[Board]) -> np.ndarray:
    """Return `boards` as pgx observations, bool [boards, 3, 3, 2]."""
    return np.reshape(boards, (-1, 3, 3, 1)) == np.array([1, -1])


def get_greedy_moves(policy: rlx.Policy) -> Mapping[Board, list[int]]:
    """Return the greedy move of `policy`, in a list, for each board with an empty cell."""
    boards = [board for board in itertools.product((1, -1, 0), repeat=9) if 0 in board]
    actions = policy.greedy(make_observations(boards), np.array(boards) == 0)
    return dict(zip(boards, np.asarray(actions)[:, None].tolist(), strict=True))


def main(seeds: int = 5) -> None:
    """Train the preset once for each seed, and print its loss probabilities.

    Args:
        seeds: The number of runs.
    """
    env = rlx.make("pgx:tic_tac_toe")
    ppo = rlx.PPO(env, **env.preset)
    first, second = compute_loss_probabilities(get_legal_moves)
    print(f"random play loses {first:.2%} moving first, {second:.2%} second")
    for seed in range(seeds):
        state, _ = ppo.train(jax.random.key(seed))
        first, second = compute_loss_probabilities(get_greedy_moves(ppo.policy(state)).__getitem__)
        print(f"seed {seed} loses {first:.2%} moving first, {second:.2%} second")
