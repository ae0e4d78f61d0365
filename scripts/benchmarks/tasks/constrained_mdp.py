"""Small constrained MDPs, with the exact value of a policy and the optimum of a linear program."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import linprog

import rlx

COSTS = ("fuel", "labor")


class ConstrainedMDP(rlx.Env):
    """A finite MDP with S states, A actions and the two counters `COSTS`. It starts in state 0."""

    transitions: Any  # [S, A, S + 1], where the last state ends the episode
    signals: Any  # [3, S, A]: the reward and the costs
    masks: Any  # [S, A]

    counters = COSTS

    @classmethod
    def from_seed(cls, seed: int, horizon: int | None = None) -> "ConstrainedMDP":
        """Return a random MDP, in which a higher reward tends to have higher costs.

        It has 3 states for each step of `horizon`. Without one it has 8 states, and each step
        ends the episode with probability 0.05.
        """
        rng, action_count = np.random.default_rng(seed), 4
        count = 3 * horizon if horizon else 8
        transitions = np.zeros((count, action_count, count + 1))
        if horizon:
            for start in range(0, count - 3, 3):
                rows = rng.dirichlet(np.full(3, 0.3), (3, action_count))
                transitions[start : start + 3, :, start + 3 : start + 6] = rows
        else:
            transitions[..., :-1] = 0.95 * rng.dirichlet(np.full(count, 0.3), transitions.shape[:2])
        transitions[..., -1] = np.maximum(1 - transitions.sum(-1), 0)
        reward, *noise = rng.random((3, count, action_count))
        signals = np.stack([reward, *(2 * reward * x for x in noise)]) ** 2
        masks = (rng.random((count, action_count)) < 0.8) | (np.arange(action_count) < 2)
        return cls(jnp.asarray(transitions), jnp.asarray(signals), jnp.asarray(masks))

    @property
    def action_space(self) -> rlx.spaces.Discrete:
        return rlx.spaces.Discrete(self.masks.shape[1])

    def reset(self, key: Array) -> tuple[Array, rlx.TimeStep]:
        return jnp.int32(0), rlx.TimeStep(jnp.arange(len(self.masks)) == 0, self.masks[0])

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, rlx.TimeStep]:
        count, (reward, *costs) = len(self.masks), self.signals[:, state, action]
        state = jax.random.choice(key, count + 1, p=self.transitions[state, action])
        obs, info = jnp.arange(count) == state, dict(zip(COSTS, costs, strict=True))
        return state, rlx.TimeStep(
            obs, self.masks[state % count], reward, state == count, info=info
        )

    def compute_totals(self, policy: rlx.Policy) -> np.ndarray:
        """Return the expected episode sums of the reward and of each cost under `policy`, [3]."""
        logits = policy.logits(np.eye(len(self.masks), dtype=bool))
        probabilities = np.asarray(jax.nn.softmax(logits, where=self.masks), float)
        flow = np.einsum("sa,sat->ts", probabilities, np.asarray(self.transitions)[..., :-1])
        visits = np.linalg.solve(np.eye(len(flow)) - flow, np.eye(len(flow))[0])
        return np.einsum("s,sa,ksa->k", visits, probabilities, np.asarray(self.signals))

    def solve_linear_program(
        self, limits: np.ndarray | None = None, weights: tuple[float, ...] = (1, 0, 0)
    ) -> np.ndarray:
        """Return the episode sums [3] with the highest weighted sum, given the cost `limits`.

        The variables are the expected visit counts of each state and action.
        """
        (count, action_count), signals = self.masks.shape, np.asarray(self.signals).reshape(3, -1)
        inflow = np.asarray(self.transitions, float)[..., :-1].reshape(-1, count).T
        result = linprog(
            -np.dot(weights, signals),
            A_ub=None if limits is None else signals[1:],
            b_ub=limits,
            A_eq=np.eye(count).repeat(action_count, 1) - inflow,
            b_eq=np.eye(count)[0],
            bounds=[(0, None if is_legal else 0) for is_legal in np.ravel(self.masks)],
        )
        if not result.success:
            raise ValueError(f"the linear program has no solution: {result.message}")
        return signals @ result.x

    def choose_limits(self, fraction: float) -> np.ndarray:
        """Return costs at `fraction` of the way from the cheapest policy to the most rewarding."""
        cheapest, greediest = (self.solve_linear_program(None, x) for x in ((0, -1, -1), (1, 0, 0)))
        return (cheapest + fraction * (greediest - cheapest))[1:]
