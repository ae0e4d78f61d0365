"""A Gymnasium environment with an action mask."""

import gymnasium
import numpy as np

_CAPACITY = 5.0


class Packing(gymnasium.Env):
    """A knapsack problem with 20 random items, with the mask interface of MaskablePPO."""

    observation_space = gymnasium.spaces.Box(0, 1, (41,), np.float32)
    action_space = gymnasium.spaces.Discrete(20)

    def reset(
        self, *, seed: int | None = None, options: dict | None = None
    ) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.weights, self.values = self.np_random.random((2, 20), np.float32)
        self.remaining_capacity, self.is_available = _CAPACITY, np.ones(20, bool)
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.remaining_capacity -= self.weights[action]
        self.is_available[action] = False
        terminated = not self.action_masks().any()
        return self._get_observation(), float(self.values[action]), terminated, False, {}

    def action_masks(self) -> np.ndarray:
        return self.is_available & (self.weights <= self.remaining_capacity)

    def _get_observation(self) -> np.ndarray:
        capacity_fraction = self.remaining_capacity / _CAPACITY
        return np.concatenate([self.weights, self.values, [capacity_fraction]], dtype=np.float32)
