"""An environment with a configurable observation shape and player count."""

import math

import jax
import jax.numpy as jnp
from jax import Array

import rlx

PickingState = tuple[Array, Array]  # the cell values, and the step count

_EPISODE_LENGTH = 40


class Picking(rlx.Env):
    """Players take turns to pick a cell of a random array. The reward is the cell's value."""

    shape: tuple[int, ...] = rlx.static((16,))
    player_count: int = rlx.static(1)

    @property
    def num_players(self) -> int:
        return self.player_count

    @property
    def action_space(self) -> rlx.spaces.Space:
        return rlx.spaces.Discrete(math.prod(self.shape))

    def _make_time_step(self, cells: Array, step_count: Array) -> rlx.TimeStep:
        obs = jnp.stack([cells, cells > 0], axis=-1)
        return rlx.TimeStep(obs, jnp.ones(cells.size, bool), player=step_count % self.player_count)

    def reset(self, key: Array) -> tuple[PickingState, rlx.TimeStep]:
        state = jax.random.normal(key, self.shape), jnp.int32(0)
        return state, self._make_time_step(*state)

    def step(
        self, key: Array, state: PickingState, action: Array
    ) -> tuple[PickingState, rlx.TimeStep]:
        cells, step_count = state
        reward = cells.ravel()[action]
        if self.player_count > 1:
            reward *= jax.nn.one_hot(step_count % self.player_count, self.player_count)
        state = cells, step_count + 1
        terminated = step_count == _EPISODE_LENGTH - 1
        return state, self._make_time_step(*state).replace(reward=reward, terminated=terminated)
