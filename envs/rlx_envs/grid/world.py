"""Stochastic grid worlds: go from the bottom left to the top right corner through waypoints."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

import rlx
from rlx_envs.grid.render import draw_grid

MOVES = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)], np.int32)
"""The (row, column) offsets of actions 0 to 3: up, right, down and left."""

MAX_SIZE = 1000


class GridState(NamedTuple):
    """The state of a grid world.

    Attributes:
        position: The agent's (row, column), int32 [2].
        reached: The number of waypoints reached, including the goal.
        time: The number of steps taken, or None in the states of the MDP.
    """

    position: Array
    reached: Array
    time: Any


class GridWorld(rlx.Env):
    """Navigation from one corner of a square grid to the opposite corner.

    The observation is float32 [2 * size]: the one-hot row and the one-hot column. Moves off the
    grid are masked. If one is taken anyway, or results from a slip, the position is unchanged.

    Attributes:
        size: The number of rows and of columns.
        reward: "step" gives −1 for every step; "goal" gives 1 at the goal only.
        slip: The probability that the action is replaced by a uniformly random one.
        max_steps: The time limit. Defaults to 20 times the length of the shortest path.
    """

    size: int = rlx.static(10)
    reward: str = rlx.static("step")
    slip: float = 0.2
    max_steps: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.size, int | np.integer) or not 2 <= self.size <= MAX_SIZE:
            raise ValueError(f"size must be an integer from 2 to {MAX_SIZE}, got {self.size!r}")
        if self.reward not in ("step", "goal"):
            raise ValueError(f"reward must be 'step' or 'goal', got {self.reward!r}")
        if _is_out_of_range(self.slip, 0, 1):
            raise ValueError(f"slip must be at least 0 and below 1, got {self.slip!r}")
        if _is_out_of_range(self.max_steps, 1, 2**31):
            raise ValueError(f"max_steps must be from 1 to 2**31 - 1, got {self.max_steps!r}")

    @property
    def waypoints(self) -> np.ndarray:
        """The cells to visit in order, int [n, 2]. The last one is the goal."""
        return np.array([(0, self.size - 1)])

    @property
    def action_space(self) -> rlx.spaces.Discrete:
        return rlx.spaces.Discrete(len(MOVES))

    @jax.jit
    def reset(self, key: Array) -> tuple[GridState, rlx.TimeStep]:
        # Not checked in `__post_init__`, because the `in_axes` pytree of `jax.vmap` holds None.
        if self.slip is None:
            raise ValueError("slip must be a number, got None")
        state, illegal = self._make_initial_state(), jnp.array(False)
        return state, self._make_time_step(state, jnp.float32(0), illegal=illegal)

    @jax.jit
    def step(self, key: Array, state: GridState, action: Array) -> tuple[GridState, rlx.TimeStep]:
        slip_sample, direction = jax.random.uniform(key, (2,))
        executed = jnp.where(slip_sample < self.slip, (direction * len(MOVES)).astype(int), action)
        illegal = ~jnp.any(self._compute_mask(state) & (jnp.arange(len(MOVES)) == action))
        state = self._apply_move(state, executed)._replace(time=state.time + 1)
        return state, self._make_time_step(state, self._compute_reward(state), illegal)

    @property
    def potentials(self) -> dict[str, Callable[[GridState], Array]]:
        return {"distance": Partial(GridWorld._compute_distance_potential, self)}

    @property
    def preset(self) -> dict[str, Any]:
        return {
            "total_steps": max(50_000, 2000 * self.size),
            "num_envs": 8,
            "rollout_length": 128,
            "learning_rate": 1e-3,
            "gamma": 1 - 1 / max(100, self._shortest_path_length),
        }

    def observe(self, state: GridState) -> Array:
        """Return the observation of `state`."""
        # One-hot, because from raw coordinates a critic immediately learns a distance potential,
        # which cancels the shaping.
        cells = state.position + np.array([0, self.size])
        return (jnp.arange(2 * self.size) == cells[:, None]).any(0).astype(jnp.float32)

    def render(self, state: GridState, ts: rlx.TimeStep) -> np.ndarray:
        legal_moves = MOVES[np.asarray(ts.mask)]
        position = np.asarray(state.position)
        return draw_grid(self.size, self.waypoints, int(state.reached), position, legal_moves)

    def states(self) -> GridState:
        """Return all states as a batch, in the order of `mdp`. Their `time` is None."""
        flat_indices = np.delete(
            np.arange(len(self.waypoints) * self.size**2), self._waypoint_indices[:-1]
        )
        segment, *position = np.unravel_index(
            flat_indices, (len(self.waypoints), self.size, self.size)
        )
        reached = segment + (flat_indices == self._waypoint_indices[-1])
        return GridState(jnp.int32(np.stack(position, -1)), jnp.int32(reached), time=None)

    def index(self, state: GridState) -> Array:
        """Return the index of `state` in `mdp`. Without flags, it is `row * size + column`."""
        segment = jnp.minimum(state.reached, len(self.waypoints) - 1)
        flat_index = (segment * self.size + state.position[0]) * self.size + state.position[1]
        return flat_index - (flat_index > self._waypoint_indices[:-1]).sum()

    def mdp(self, gamma: float = 1.0) -> "rlx.tabular.MDP":
        """Return the exact MDP of this environment, without the time limit.

        Args:
            gamma: The discount factor of the MDP.
        """
        next_states, rewards, mask, terminal = jax.device_get(
            self._compute_transitions(self.states())
        )
        slip = float(self.slip)
        return rlx.tabular.MDP.from_sparse(
            next_states[:, None],
            (1 - slip) * np.eye(len(MOVES)) + slip / len(MOVES),
            rewards[:, None],
            mask=mask,
            terminal=terminal,
            start=int(self.index(self._make_initial_state())),
            gamma=gamma,
        )

    @jax.jit
    def _compute_transitions(self, states: GridState) -> tuple[Array, ...]:
        def expand_state(state: GridState) -> tuple[Array, ...]:
            next_states = jax.vmap(self._apply_move, (None, 0))(state, jnp.arange(len(MOVES)))
            indices = jax.vmap(self.index)(next_states)
            rewards = jax.vmap(self._compute_reward)(next_states)
            return indices, rewards, self._compute_mask(state), self._is_finished(state)

        return jax.vmap(expand_state)(states)

    def _make_initial_state(self) -> GridState:
        return GridState(jnp.array([self.size - 1, 0], jnp.int32), jnp.int32(0), jnp.int32(0))

    def _apply_move(self, state: GridState, direction: Array) -> GridState:
        move = jnp.where(jnp.arange(len(MOVES))[:, None] == direction, MOVES, 0).sum(0)
        position = jnp.clip(state.position + move, 0, self.size - 1).astype(jnp.int32)
        arrived = jnp.all(position == self._get_next_waypoint(state)) & ~self._is_finished(state)
        return state._replace(position=position, reached=state.reached + arrived)

    def _get_next_waypoint(self, state: GridState) -> Array:
        return jnp.take(self.waypoints, state.reached, axis=0, mode="clip")

    def _is_finished(self, state: GridState) -> Array:
        return state.reached == len(self.waypoints)

    def _compute_reward(self, next_state: GridState) -> Array:
        if self.reward == "goal":
            return self._is_finished(next_state).astype(jnp.float32)
        return jnp.float32(-1)

    def _compute_mask(self, state: GridState) -> Array:
        targets = state.position + MOVES
        return jnp.all((targets >= 0) & (targets < self.size), -1)

    def _make_time_step(self, state: GridState, reward: Array, illegal: Array) -> rlx.TimeStep:
        max_steps = 20 * self._shortest_path_length if self.max_steps is None else self.max_steps
        finished = self._is_finished(state)
        return rlx.TimeStep(
            obs=self.observe(state),
            mask=self._compute_mask(state),
            reward=reward,
            terminated=finished,
            truncated=(state.time >= max_steps) & ~finished,
            info={"illegal": illegal},
        )

    @property
    def _waypoint_indices(self) -> np.ndarray:
        """The flat index of each segment's last cell in a [segments, size, size] array."""
        shape = (len(self.waypoints), self.size, self.size)
        return np.ravel_multi_index((np.arange(shape[0]), *self.waypoints.T), shape)

    @property
    def _segment_lengths(self) -> np.ndarray:
        """The Manhattan distance to each waypoint from the previous one or from the start."""
        return np.abs(np.diff(self.waypoints, axis=0, prepend=[(self.size - 1, 0)])).sum(-1)

    @property
    def _shortest_path_length(self) -> int:
        return int(self._segment_lengths.sum())

    def _estimate_value(self, distance: Array) -> Array:
        """Estimate the value of a state that is `distance` cells from the goal."""
        if self.reward == "goal":
            return 1 - distance / self._shortest_path_length
        return -distance / (1 - self.slip)

    def _compute_distance_potential(self, state: GridState) -> Array:
        later_distance = jnp.take(
            self._shortest_path_length - self._segment_lengths.cumsum(), state.reached, mode="clip"
        )
        return self._estimate_value(
            jnp.abs(state.position - self._get_next_waypoint(state)).sum() + later_distance
        )


class Flags(GridWorld):
    """A 5x5 grid world whose four flags must be collected in order before the goal.

    The observation is float32 [15]: the one-hot row, column and number of collected flags.
    """

    size: int = rlx.static(5)

    def __post_init__(self) -> None:
        if self.size != 5:
            raise ValueError(f"size must be 5 for Flags, got {self.size!r}")
        super().__post_init__()

    @property
    def waypoints(self) -> np.ndarray:
        return np.array([(3, 4), (1, 1), (3, 0), (4, 4), (0, 4)])

    @property
    def potentials(self) -> dict[str, Callable[[GridState], Array]]:
        return super().potentials | {"subgoal": Partial(Flags._compute_subgoal_potential, self)}

    def observe(self, state: GridState) -> Array:
        collected = jax.nn.one_hot(state.reached, len(self.waypoints), dtype=jnp.float32)
        return jnp.concatenate([super().observe(state), collected])

    def _compute_subgoal_potential(self, state: GridState) -> Array:
        # This potential uses only the segment index, so assume the middle of the segment.
        remaining_segments = jnp.maximum(len(self.waypoints) - state.reached - 0.5, 0)
        return self._estimate_value(
            self._shortest_path_length * remaining_segments / len(self.waypoints)
        )


def _is_out_of_range(value: object, low: float, high: float) -> bool:
    """Return whether `value` is a Python scalar outside [`low`, `high`), a string or a container.

    Arrays and the placeholder leaves that JAX passes when it unflattens a pytree are accepted.
    """
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        return not low <= value < high
    return isinstance(value, str | list | tuple | dict | set)
