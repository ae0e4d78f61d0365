"""Random MDPs as dense float64 arrays, and reference solvers that share no code with rlx."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import rlx


class DenseMDP(NamedTuple):
    transitions: np.ndarray
    rewards: np.ndarray
    mask: np.ndarray
    terminal: np.ndarray
    gamma: float
    potential: np.ndarray
    rng: np.random.Generator

    @property
    def mdp(self):
        return rlx.tabular.MDP.from_dense(
            self.transitions, self.rewards, mask=self.mask, terminal=self.terminal, gamma=self.gamma
        )

    @property
    def shaping(self):
        shaping = self.gamma * self.potential - self.potential[:, None, None]
        return np.broadcast_to(shaping, self.transitions.shape)

    @property
    def possible(self):
        return (self.transitions > 0) & (self.mask & ~self.terminal[:, None])[..., None]


def make_random_mdp(seed, gamma, size=7, actions=3, terminals=1, density=0.4):
    """Return a random MDP. With `gamma` = 1 every action may terminate, so values are finite."""
    rng = np.random.default_rng(seed)
    shape = size, actions, size
    terminal = np.arange(size) >= size - max(terminals, gamma == 1)
    transitions = rng.random(shape) * (rng.random(shape) < density)
    transitions += np.eye(size)[rng.integers(size, size=shape[:2])]
    transitions[..., -1] += 0.2 * (gamma == 1)
    mask = rng.random(shape[:2]) < 0.7
    mask[np.arange(size), rng.integers(actions, size=size)] = True
    mask[0] = True
    potential = np.where(terminal, 0, rng.normal(0, 3, size))
    transitions /= transitions.sum(-1, keepdims=True)
    return DenseMDP(transitions, rng.normal(size=shape), mask, terminal, gamma, potential, rng)


dense_mdps = st.builds(
    make_random_mdp,
    seed=st.integers(0, 10**6),
    gamma=st.sampled_from([0.0, 0.5, 0.9, 0.99, 1.0]),
    size=st.integers(4, 8),
    terminals=st.integers(0, 2),
    density=st.sampled_from([0.2, 0.5, 1.0]),
)


def make_random_policy(dense):
    weights = dense.rng.random(dense.mask.shape) * dense.mask
    return weights / weights.sum(-1, keepdims=True)


def compute_dense_values(dense, policy):
    matrix = np.einsum("sa,sat->st", policy, dense.transitions) * ~dense.terminal[:, None]
    reward = np.einsum("sa,sat,sat->s", policy, dense.transitions, dense.rewards) * ~dense.terminal
    return np.linalg.solve(np.eye(len(matrix)) - dense.gamma * matrix, reward)


def run_value_iteration(mdp, bonus=0.0):
    """Return the optimal action values of `mdp` with `bonus`."""
    states, actions = np.indices(mdp.probs.shape)[:2]
    bonus = np.broadcast_to(bonus, (*mdp.mask.shape, len(mdp.mask)))[
        states, actions, mdp.next_states
    ]
    values = np.zeros(len(mdp.mask))
    for _ in range(50_000):
        q = (mdp.probs * (mdp.rewards + bonus + mdp.gamma * values[mdp.next_states])).sum(-1)
        q = np.where(mdp.mask, q, -np.inf)
        values, previous = np.where(mdp.terminal, 0, q.max(-1)), values
        if np.abs(values - previous).max() < 1e-11:
            return q
    raise AssertionError("value iteration did not converge")


def make_deterministic_mdp(next_states, gamma, terminal=(), rewards=0.0):
    """Return the MDP with the successor table `next_states` [S, A]."""
    is_terminal = np.isin(np.arange(len(next_states)), terminal)
    targets = np.array(next_states)[..., None]
    return rlx.tabular.MDP.from_sparse(targets, 1.0, rewards, terminal=is_terminal, gamma=gamma)


def make_mixing_mdp(size, gamma):
    """Return an MDP with three random outcomes per action, whose LU factors would be dense."""
    rng = np.random.default_rng(0)
    shape = size, 2, 3
    return rlx.tabular.MDP.from_sparse(
        rng.integers(size, size=shape),
        rng.dirichlet(np.ones(3), shape[:2]),
        -rng.random(shape),
        terminal=np.arange(size) % 100 == 0,
        gamma=gamma,
    )
