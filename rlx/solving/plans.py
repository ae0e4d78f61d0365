"""A complete sequence of actions, and the tables that let another episode follow its order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

NO_STEP = 2**30
_MIN_TABLE_SIZE = 2**14  # plans of any length up to this share one compiled program


@dataclass(frozen=True, eq=False)
class Plan:
    """One episode.

    Attributes:
        choices: The choices of each head of the policy, [length, ...].
        total_reward: Its undiscounted return.
        feasible: Whether it ended without violating a hard constraint.
    """

    choices: tuple[np.ndarray, ...]
    total_reward: float
    feasible: bool

    @property
    def length(self) -> int:
        """The number of steps."""
        return len(self.choices[0])

    @property
    def sort_key(self) -> tuple[bool, float]:
        """A key that is higher for a better plan. Of two infeasible plans, the longer is better."""
        return self.feasible, self.total_reward if self.feasible else self.length

    @cached_property
    def successors(self) -> np.ndarray:
        """For each step, the next step with the same choice of the first head, or `NO_STEP`."""
        table = np.full(max(_MIN_TABLE_SIZE, 1 << self.length.bit_length()), NO_STEP, np.int32)
        if not self.length:
            return table
        steps = np.argsort(self.choices[0], kind="stable")
        is_repeated = np.diff(self.choices[0][steps]) == 0
        table[steps[:-1][is_repeated]] = steps[1:][is_repeated]
        return table

    def find_next_steps(self, start: int, choice_count: int) -> np.ndarray:
        """Return for each choice of the first head its first step from `start` on, or `NO_STEP`.

        >>> Plan((np.array([2, 0, 2, 0]),), 0.0, True).find_next_steps(1, 3)[[0, 2]].tolist()
        [1, 2]
        """
        steps = np.full(choice_count, NO_STEP, np.int32)
        np.minimum.at(steps, self.choices[0][start:], np.arange(start, self.length))
        return steps
