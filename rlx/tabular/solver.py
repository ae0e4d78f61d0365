"""Exact policy evaluation and policy iteration, by sparse linear solves in float64."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from rlx.tabular.linear import make_linear_solver
from rlx.tabular.mdp import MDP, is_distribution, reject_entries

MAX_EXPECTED_STEPS = 1e10
"""With γ = 1, the rounding error would dominate the values of longer episodes."""

_MAX_SWEEPS = 30


class NonTerminationError(ValueError):
    """With γ = 1, an episode does not terminate, so its return is undefined."""


class Solution(NamedTuple):
    """A `policy` with its `values` [S] and `q` [S, A], which is -inf for illegal actions."""

    values: np.ndarray
    q: np.ndarray
    policy: np.ndarray


def evaluate(mdp: MDP, policy: ArrayLike) -> Solution:
    """Compute the exact values of a policy.

    Args:
        mdp: The MDP. With γ = 1, `policy` must terminate from every state.
        policy: One action per state, int [S], or action probabilities [S, A].

    Returns:
        A `Solution` with `values` [S], `q` [S, A] and `policy`.
    """
    policy = np.asarray(policy)
    weights = _to_action_probs(mdp, policy)[..., None] * mdp.probs
    if mdp.gamma == 1:
        _require_termination(mdp.replace(probs=weights), "the policy never terminates")
    index, size = np.nonzero(weights), len(weights)
    matrix = sparse.csr_array((weights[index], (index[0], mdp.next_states[index])), (size, size))
    solve_system = make_linear_solver(sparse.eye_array(size) - mdp.gamma * matrix)
    if mdp.gamma == 1:
        try:
            lengths = solve_system(np.ones(size))
        except RuntimeError:  # singular to working precision
            lengths = np.full(size, np.inf)
        if not np.all((lengths > 0) & (lengths < MAX_EXPECTED_STEPS)):
            raise NonTerminationError(
                f"with gamma = 1, the expected episode length exceeds {MAX_EXPECTED_STEPS:g} steps"
            )
    values = np.where(mdp.terminal, 0.0, solve_system((weights * mdp.rewards).sum((1, 2))))
    return Solution(values, _compute_q(mdp, values), policy)


def solve(mdp: MDP, initial_policy: ArrayLike | None = None) -> Solution:
    """Find an optimal policy by policy iteration. With γ = 1, the best one that terminates.

    Args:
        mdp: The MDP.
        initial_policy: The policy to start from, int [S]. Its actions are kept in case of a tie.

    Returns:
        A `Solution` with `values` [S], `q` [S, A] and `policy`, int [S].

    Raises:
        ValueError: If γ = 1, and a state cannot terminate or the optimal return is unbounded.

    >>> go, stay = [0, 1], [1, 0]
    >>> mdp = MDP.from_dense([[stay, go], [go, go]], -1, terminal=[False, True], gamma=1)
    >>> solve(mdp).q[0].tolist()
    [-2.0, -1.0]
    """
    policy = _make_terminating_policy(mdp) if initial_policy is None else np.asarray(initial_policy)
    if mdp.gamma < 1:
        return _iterate_policy(mdp, policy, rtol=1e-12)
    _require_termination(mdp, "no policy terminates")
    # Shaping terms in float32 leave cycles with a reward of 1e-8. A relative penalty of 1e-6
    # prevents policy iteration from treating their return as unbounded.
    penalized = mdp.replace(rewards=mdp.rewards - 1e-6 * np.abs(mdp.rewards))
    try:
        return evaluate(mdp, _iterate_policy(penalized, policy, rtol=1e-10).policy)
    except NonTerminationError as error:
        raise NonTerminationError(f"the optimal return of mdp is unbounded: {error}") from None


def _iterate_policy(mdp: MDP, policy: np.ndarray, rtol: float) -> Solution:
    states, policy = np.arange(len(policy)), np.where(mdp.terminal, mdp.mask.argmax(-1), policy)
    visited = set()  # rounding could make tied policies alternate
    while (policy_hash := hash(policy.tobytes())) not in visited:
        visited.add(policy_hash)
        solution = values, q, _ = evaluate(mdp, policy)
        margin = rtol * (np.abs(values) + 1e-2 * np.abs(values).max())
        # A sweep is much cheaper than a solve, and propagates each improvement by one step.
        for _ in range(_MAX_SWEEPS):
            improves = q.max(-1) > q[states, policy] + margin
            if not improves.any():
                break
            policy = np.where(improves, q.argmax(-1), policy)
            q = _compute_q(mdp, np.where(mdp.terminal, 0.0, q[states, policy]))
    return solution


def _compute_q(mdp: MDP, values: np.ndarray) -> np.ndarray:
    q = np.einsum("sak,sak->sa", mdp.probs, mdp.rewards + mdp.gamma * values[mdp.next_states])
    return np.where(mdp.mask, q, -np.inf)


def _make_terminating_policy(mdp: MDP) -> np.ndarray:
    """Return a policy [S] that terminates from every state from which any policy does."""
    distances = np.minimum(mdp.compute_terminal_distances(), len(mdp.terminal))
    next_distances = distances[mdp.next_states]
    can_approach = ((mdp.probs > 0) & (next_distances < distances[:, None, None])).any(-1)
    cost = (mdp.probs * next_distances).sum(-1) + np.where(can_approach, 0, len(distances) + 1)
    return np.where(mdp.mask, cost, np.inf).argmin(-1)


def _require_termination(mdp: MDP, problem: str) -> None:
    if np.isinf(distances := mdp.compute_terminal_distances()).any():
        raise NonTerminationError(f"with gamma = 1, {problem} from state {distances.argmax()}")


def _to_action_probs(mdp: MDP, policy: np.ndarray) -> np.ndarray:
    if policy.shape == mdp.terminal.shape:
        policy = policy[:, None] == np.arange(mdp.mask.shape[1])
    if policy.shape != mdp.mask.shape:
        raise ValueError(
            f"policy must have shape {mdp.terminal.shape} or {mdp.mask.shape}, not {policy.shape}"
        )
    probs = np.where(mdp.mask & ~mdp.terminal[:, None], policy, 0.0).astype(float)
    reason = "has a policy that is not a distribution over its legal actions"
    reject_entries(~mdp.terminal & ~is_distribution(probs), reason)
    return probs / np.where(mdp.terminal, 1.0, probs.sum(-1))[:, None]
