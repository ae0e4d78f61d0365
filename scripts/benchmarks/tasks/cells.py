"""Environments with seven action heads for each cell, as in µRTS."""

import time

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx

HEAD_SIZES = (6, 4, 4, 4, 4, 7, 49)


def _compute_head_mask(mask: Array, earlier_choices: tuple[Array, ...]) -> Array:
    head_index = len(earlier_choices)
    head_mask = jnp.split(mask, np.cumsum(HEAD_SIZES)[:-1].tolist())[head_index]
    return head_mask & (earlier_choices[0] == min(head_index, 5)) if head_index else head_mask


class Cells(rlx.Env):
    """A JAX environment whose heads are dependent: a cell's first choice masks its other heads."""

    cell_count: int = rlx.static()

    @property
    def action_space(self) -> rlx.spaces.Space:
        cell_space = rlx.spaces.Dependent(HEAD_SIZES, _compute_head_mask)
        return rlx.spaces.Each(cell_space, self.cell_count)

    def reset(self, key: Array) -> tuple[int, rlx.TimeStep]:
        obs = jax.random.uniform(key, (self.cell_count,))
        mask = jnp.broadcast_to(obs[:, None] < 0.5, (self.cell_count, sum(HEAD_SIZES)))
        return 0, rlx.TimeStep(obs, mask)

    def step(self, key: Array, state: int, action: Array) -> tuple[int, rlx.TimeStep]:
        return state, self.reset(key)[1].replace(reward=action.mean(), terminated=True)


class PythonCells(gymnasium.Env):
    """A Gymnasium environment with one MultiDiscrete. Each step sleeps for `step_seconds`."""

    def __init__(self, cell_count: int = 1, step_seconds: float = 0.0) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 1, (cell_count,))
        self.action_space = gymnasium.spaces.MultiDiscrete(HEAD_SIZES * cell_count)
        self._obs, self._step_seconds = np.zeros(cell_count, np.float32), step_seconds

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[np.ndarray, dict]:
        return self._obs, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        time.sleep(self._step_seconds)
        return self._obs, action.mean(), bool(action[0]), False, {}

    def action_masks(self) -> np.ndarray:
        return np.ones(len(self._obs) * sum(HEAD_SIZES), bool)
