"""Finite MDPs with action masks and sparse transitions, in float64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csgraph

Bonus = ArrayLike | Callable[[np.ndarray, np.ndarray, np.ndarray], ArrayLike]
"""F(s, a, s'): an array [S, A, S], or a function of three index arrays of equal length."""


class Transitions(NamedTuple):
    """A list of transitions, as three integer arrays [n]."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray


class MDP(struct.PyTreeNode):
    """An MDP with S states, A actions and at most K outcomes per action.

    Construct it with `from_dense` or `from_sparse`.

    Attributes:
        next_states: The next state of each outcome, int [S, A, K].
        probs: Its probability, [S, A, K]: 0 for padding, illegal actions and terminal states.
        rewards: Its reward, [S, A, K].
        mask: The legal actions, bool [S, A].
        terminal: The terminal states, bool [S]. Their value is 0.
        start: The distribution of the initial state, [S].
        gamma: The discount, from 0 to 1.
    """

    next_states: np.ndarray
    probs: np.ndarray
    rewards: np.ndarray
    mask: np.ndarray
    terminal: np.ndarray
    start: np.ndarray
    gamma: float

    @classmethod
    def from_dense(cls, transitions: ArrayLike, rewards: ArrayLike, **kwargs: Any) -> "MDP":
        """Build an MDP from a dense transition tensor.

        Args:
            transitions: The probability of each next state, [S, A, S].
            rewards: The rewards, [S, A, S], [S, A] or a scalar.
            **kwargs: `gamma`, `mask`, `terminal` and `start`, as in `from_sparse`.

        Returns:
            The MDP. K is the maximum number of next states of an action.

        >>> MDP.from_dense([[[0, 1]], [[0, 1]]], -1, terminal=[False, True], gamma=1).probs.shape
        (2, 1, 1)
        """
        probs = np.asarray(transitions, float)
        if probs.ndim != 3 or probs.shape[0] != probs.shape[2] or not probs.size:
            raise ValueError(f"transitions must have shape [S, A, S], not {probs.shape}")
        outcome_count = max(np.count_nonzero(probs, -1).max(), 1)
        next_states = np.argsort(probs == 0, -1, stable=True)[..., :outcome_count]
        tables = probs, _broadcast_to_outcomes("rewards", rewards, probs.shape)
        probs, rewards = (np.take_along_axis(x, next_states, -1) for x in tables)
        return cls.from_sparse(next_states, probs, rewards, **kwargs)

    @classmethod
    def from_sparse(
        cls,
        next_states: ArrayLike,
        probs: ArrayLike,
        rewards: ArrayLike,
        *,
        gamma: float,
        mask: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        start: ArrayLike | None = None,
    ) -> "MDP":
        """Build an MDP from the outcomes of each action.

        The entries of impossible transitions are ignored, even if they are NaN.

        Args:
            next_states: The next state of each outcome, int [S, A, K].
            probs: The probabilities, broadcast with `next_states`. They sum to 1 per legal action.
            rewards: The rewards, [S, A, K], [S, A] or a scalar.
            gamma: The discount, from 0 to 1.
            mask: The legal actions, bool [S, A]. By default every action is legal.
            terminal: The terminal states, bool [S]. By default there are none.
            start: A state index, or probabilities [S]. By default, any non-terminal state.

        Returns:
            The validated MDP.
        """
        targets, probs = np.broadcast_arrays(np.asarray(next_states), np.asarray(probs, float))
        if targets.ndim != 3 or not targets.size or targets.dtype.kind not in "iu":
            raise ValueError(f"next_states must be int [S, A, K], not {targets.dtype}{probs.shape}")
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must be between 0 and 1, not {gamma}")
        size = len(targets)
        mask = _convert_flags("mask", mask, targets.shape[:2], default=True)
        terminal = _convert_flags("terminal", terminal, (size,), default=False)
        reject_entries(~terminal & ~mask.any(-1), "is not terminal, but has no legal action")
        usable = mask & ~terminal[:, None]
        probs = np.where(usable[..., None], probs, 0.0)
        reject_entries(
            usable & ~is_distribution(probs), "has probs that are negative or do not sum to 1"
        )
        # Renormalize, because rows that were rounded to float32 do not sum to exactly 1.
        probs /= np.where(usable, probs.sum(-1), 1.0)[..., None]
        targets = np.where(probs > 0, targets, 0)
        reject_entries(
            ((targets < 0) | (targets >= size)).any(-1), f"has next_states outside [0, {size - 1}]"
        )
        rewards = np.where(probs > 0, _broadcast_to_outcomes("rewards", rewards, probs.shape), 0.0)
        reject_entries(~np.isfinite(rewards).all(-1), "has a reward that is not finite")
        start = _convert_start(start, terminal)
        return cls(targets.astype(np.int32), probs, rewards, mask, terminal, start, float(gamma))

    @property
    def transitions(self) -> Transitions:
        """The possible transitions, in the order of `probs[probs > 0]`."""
        state, action, outcome = np.nonzero(self.probs)
        return Transitions(state, action, self.next_states[state, action, outcome])

    def tabulate_bonus(self, bonus: Bonus) -> np.ndarray:
        """Return `bonus` for each outcome, [S, A, K]. Impossible outcomes get 0."""
        table, shape = np.zeros(self.probs.shape), (*self.mask.shape, len(self.mask))
        table[self.probs > 0] = (
            bonus(*self.transitions)
            if callable(bonus)
            else _broadcast_to_outcomes("bonus", bonus, shape)[self.transitions]
        )
        reject_entries(~np.isfinite(table).all(-1), "has a bonus that is not finite")
        return table

    def with_bonus(self, bonus: Bonus) -> "MDP":
        """Add a bonus to the rewards.

        Args:
            bonus: F(s, a, s') as an array [S, A, S], or as a function of three index arrays.

        Returns:
            A copy of this MDP with the new rewards.
        """
        return self.replace(rewards=self.rewards + self.tabulate_bonus(bonus))

    def shaping(self, potential: ArrayLike) -> Callable[..., np.ndarray]:
        """Convert a potential to its shaping term.

        Args:
            potential: Φ, [S]. Its entries for terminal states are replaced by 0.

        Returns:
            The bonus γ Φ(s') − Φ(s), as a function of the index arrays `(s, a, s')`.
        """
        _require_shape("potential", potential, self.terminal.shape)
        phi = np.where(self.terminal, 0.0, np.asarray(potential, float))
        return lambda state, action, next_state: self.gamma * phi[next_state] - phi[state]

    def compute_terminal_distances(self) -> np.ndarray:
        """Return the length of the shortest path from each state to a terminal one, [S], or inf."""
        state, _, next_state = self.transitions
        size, terminals = len(self.terminal), np.flatnonzero(self.terminal)
        reverse = sparse.csr_matrix((np.ones(len(state)), (next_state, state)), (size, size))
        return csgraph.dijkstra(reverse, indices=terminals, unweighted=True, min_only=True)


def _require_shape(name: str, values: ArrayLike, shape: tuple[int, ...]) -> None:
    if np.shape(values) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {np.shape(values)}")


def _broadcast_to_outcomes(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(values, float)
    array = array[..., None] if array.shape == shape[:2] else array
    fits = array.ndim == 3 and all(n in (1, m) for n, m in zip(array.shape, shape, strict=True))
    if array.ndim and not fits:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return np.broadcast_to(array, shape)


def _convert_flags(
    name: str, values: ArrayLike | None, shape: tuple[int, ...], default: bool
) -> np.ndarray:
    flags = np.full(shape, default) if values is None else np.asarray(values)
    _require_shape(name, flags, shape)
    if (invalid := flags[~np.isin(flags, (0, 1))]).size:
        raise ValueError(f"{name} must contain only True and False, not {invalid[0]}")
    return flags.astype(bool)


def is_distribution(probs: np.ndarray) -> np.ndarray:
    """Return whether `probs` is nonnegative and sums to 1 along its last axis."""
    return (probs >= 0).all(-1) & (np.abs(probs.sum(-1) - 1) < 1e-4)


def _convert_start(start: ArrayLike | None, terminal: np.ndarray) -> np.ndarray:
    """Return `start` as a distribution [S] over the non-terminal states."""
    if terminal.all():
        raise ValueError("terminal must be False for at least one state")
    start = ~terminal / np.sum(~terminal) if start is None else start
    probs = np.asarray(np.arange(len(terminal)) == start if np.ndim(start) == 0 else start, float)
    if probs.shape != terminal.shape or not is_distribution(probs) or probs[terminal].any():
        raise ValueError(
            f"start must be the index of a non-terminal state, or {len(terminal)} probabilities "
            f"that sum to 1 over the non-terminal states, not {np.asarray(start)}"
        )
    return probs / probs.sum()


def reject_entries(invalid: ArrayLike, reason: str) -> None:
    """Raise ValueError for the first state [S], or state and action [S, A], that is `invalid`."""
    for state, *action in np.argwhere(invalid):
        raise ValueError(f"{f'action {action[0]} in ' if action else ''}state {state} {reason}")
