"""Evidence against a bonus on a finite MDP: a positive cycle, the regret, and a counterexample.

Whether a bonus is potential-based depends on which transitions exist, not on their probabilities.
The search therefore runs on a deterministic graph, in which the agent also selects the outcome.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from rlx.tabular.mdp import MDP
from rlx.tabular.solver import NonTerminationError, evaluate, solve

FALLBACK_GAMMA = 1 - 1e-6
"""The discount that replaces γ = 1 if episodes do not terminate."""


def _build_graph(mdp: MDP, rewards: np.ndarray, allowed: np.ndarray) -> MDP:
    """Return a deterministic MDP whose action `a * K + k` is outcome `k` of action `a`.

    `allowed` [S, A, K] is its mask. A state without an allowed outcome becomes terminal.
    """
    mask = allowed.reshape(len(allowed), -1)
    return mdp.replace(
        next_states=mdp.next_states.reshape(*mask.shape, 1),
        probs=mask[..., None].astype(float),
        rewards=rewards.reshape(*mask.shape, 1),
        mask=mask,
        terminal=~mask.any(-1),
    )


def _find_likeliest_outcomes(mdp: MDP) -> np.ndarray:
    """Return the mask of the most probable outcomes of each action, [S, A, K]."""
    return (mdp.probs > 0) & (mdp.probs == mdp.probs.max(-1, keepdims=True))


def _compute_direct_policy(mdp: MDP) -> np.ndarray:
    """Return the graph policy [S] that takes the most probable outcome toward a terminal state."""
    distances = mdp.compute_terminal_distances()
    is_closer = distances[mdp.next_states] < distances[:, None, None]
    return np.where(mdp.probs > 0, mdp.probs + is_closer, 0).reshape(len(distances), -1).argmax(-1)


def _get_successors(graph: MDP, policy: np.ndarray) -> np.ndarray:
    """Return the next state [S] of each state under `policy` [S]. Terminal states are absorbing."""
    states = np.arange(len(policy))
    return np.where(graph.terminal, states, graph.next_states[states, policy, 0])


class Cycle(NamedTuple):
    """A cycle in which `actions[i]` can lead from `states[i]` to the next state.

    `pay` is the undiscounted sum of the bonus over one traversal.
    """

    states: list[int]
    actions: list[int]
    pay: float


class Regret(NamedTuple):
    """The task return that is lost by optimizing the sum of the reward and the bonus.

    Attributes:
        states: The states whose optimal action becomes a worse one, int [n], by decreasing regret.
        policy: The optimal policy without the bonus, int [S].
        bonus_policy: The optimal policy with the bonus, int [S].
        best_return: The expected discounted return of `policy` from the start distribution.
        return_lost: `best_return` minus the return of `bonus_policy`.
        endless: Whether a policy never terminates with γ = 1, so that γ = 0.999999 was used.
    """

    states: np.ndarray
    policy: np.ndarray
    bonus_policy: np.ndarray
    best_return: float
    return_lost: float
    endless: bool = False


def compute_regret(mdp: MDP, bonus: np.ndarray) -> Regret:
    """Compare the optimal policies with and without `bonus` [S, A, K]."""
    try:
        values, q, policy = solve(mdp)
        bonus_policy = solve(mdp.replace(rewards=mdp.rewards + bonus), initial_policy=policy).policy
    except NonTerminationError:
        return compute_regret(mdp.replace(gamma=FALLBACK_GAMMA), bonus)._replace(endless=True)
    regret = np.where(mdp.terminal, 0, values - q[np.arange(len(policy)), bonus_policy])
    worse = np.flatnonzero(regret > 1e-9 * (np.abs(values) + 1e-3 * np.abs(values).max()))
    loss = mdp.start @ (values - evaluate(mdp, bonus_policy).values) if len(worse) else 0.0
    states = worse[np.argsort(-regret[worse], stable=True)]
    return Regret(states, policy, bonus_policy, float(mdp.start @ values), max(float(loss), 0.0))


def find_cycle(mdp: MDP, bonus: np.ndarray, tolerance: np.ndarray) -> Cycle | None:
    """Return a cycle that exploits `bonus` [S, A, K], preferring the most probable outcomes."""
    possible, discounted = mdp.probs > 0, mdp.replace(gamma=min(mdp.gamma, FALLBACK_GAMMA))
    direct = evaluate(_build_graph(discounted, bonus, possible), _compute_direct_policy(mdp))
    for allowed in (_find_likeliest_outcomes(mdp), possible):
        # Subtracting the tolerance prevents a positive cycle that is due to rounding.
        graph = _build_graph(discounted, bonus - tolerance, allowed)
        values, _, policy = solve(graph)
        successors, states = _get_successors(graph, policy), np.arange(len(policy))
        edges = sparse.csr_matrix((np.ones(len(states)), (states, successors)), (len(states),) * 2)
        _, component = csgraph.connected_components(edges, connection="strong")
        totals = np.bincount(component, graph.rewards[states, policy, 0])[component]
        # With γ < 1, a valid negative potential is positive on every cycle too, but no more than
        # on any other trajectory. So a cycle counts only if it also beats the direct policy.
        is_exploit = (component[successors] == component) & (totals > 0)
        is_exploit &= (values > direct.values) | (mdp.gamma == 1)
        if is_exploit.any():
            means = np.where(is_exploit, totals / np.bincount(component)[component], 0)
            cycle = csgraph.depth_first_order(edges, means.argmax(), return_predecessors=False)
            actions, outcomes = np.divmod(policy[cycle], bonus.shape[-1])
            total = float(bonus[cycle, actions, outcomes].sum())
            return Cycle(cycle.tolist(), actions.tolist(), total)
    return None


class Counterexample(NamedTuple):
    """An MDP in whose `state` the bonus changes the optimal `action` to `bonus_action`.

    `mdp` is deterministic, has the state and action indices of the audited MDP, and uses only
    transitions that are possible there. So `mdp.with_bonus` accepts the same bonus.
    """

    mdp: MDP
    state: int
    action: int
    bonus_action: int


def find_counterexample(
    mdp: MDP, bonus: np.ndarray, tolerance: np.ndarray
) -> Counterexample | None:
    """Return a counterexample for `bonus` [S, A, K], or None if it affects no choice.

    This is the necessity part of the shaping theorem. The paper's proof moves every state directly
    to one fixed state; here each follows a shortest path of possible transitions. If a deviation
    collects D more bonus, a cost of D / 2 makes it worse without the bonus, and better with it.
    """
    allowed = mdp.probs > 0
    if mdp.gamma == 1:
        allowed &= np.isfinite(mdp.compute_terminal_distances())[mdp.next_states]
    graph, outcome_count = _build_graph(mdp, bonus, allowed), bonus.shape[-1]
    tolerance = tolerance.reshape(graph.mask.shape)
    is_likeliest = _find_likeliest_outcomes(mdp).reshape(graph.mask.shape)
    for policy in _iterate_policies(graph, _compute_direct_policy(mdp), tolerance):
        differs = (
            np.arange(graph.mask.shape[1]) // outcome_count != policy[:, None] // outcome_count
        )
        for candidates in (differs & is_likeliest, differs):  # probable outcomes are clearer
            for deviation in _find_deviations(
                graph, policy, np.where(candidates, tolerance, np.inf)
            ):
                return _build_counterexample(mdp, graph, policy, *deviation)
    return None


def _iterate_policies(
    graph: MDP, policy: np.ndarray, tolerance: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield `policy`, then up to eight copies that each include one deviation.

    An invalid bonus on another outcome of the policy's action offers no choice. Once the policy
    includes that outcome, it changes the value of choices in earlier states.
    """
    yield policy
    for state, edge, _ in islice(_find_deviations(graph, policy, tolerance), 8):
        yield np.where(np.arange(len(policy)) == state, edge, policy)


def _find_deviations(
    graph: MDP, policy: np.ndarray, tolerance: np.ndarray
) -> Iterator[tuple[int, int, float]]:
    """Yield `(state, edge, advantage)` for each advantage above `tolerance`, largest first."""
    values, q, _ = evaluate(graph, policy)
    advantages = np.where(graph.mask, q - values[:, None], 0.0)
    states, edges = np.nonzero(np.abs(advantages) > tolerance)
    if graph.gamma == 1:
        # A deviation that returns to its state would never terminate, so it has no value.
        origins = graph.next_states[states, edges, 0]
        is_acyclic = ~_is_reachable(_get_successors(graph, policy), origins, states)
        states, edges = states[is_acyclic], edges[is_acyclic]
    for i in np.argsort(-np.abs(advantages[states, edges]), stable=True):
        yield int(states[i]), int(edges[i]), float(advantages[states[i], edges[i]])


def _is_reachable(successors: np.ndarray, origins: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return whether each origin leads to its target in the forest `successors` [S].

    This uses binary lifting: `ancestors[i]` is the state after `2**i` steps.
    """
    ancestors, depths = [successors], (successors != np.arange(len(successors))).astype(int)
    for _ in range(len(successors).bit_length()):
        depths = depths + depths[ancestors[-1]]
        ancestors.append(ancestors[-1][ancestors[-1]])
    distances = np.maximum(depths[origins] - depths[targets], 0)
    for bit, ancestor in enumerate(ancestors):
        origins = np.where(distances >> bit & 1, ancestor[origins], origins)
    return origins == targets


def _build_counterexample(
    mdp: MDP, graph: MDP, policy: np.ndarray, state: int, edge: int, advantage: float
) -> Counterexample:
    outcome_count = mdp.probs.shape[-1]
    mask = np.arange(mdp.mask.shape[1]) == policy[:, None] // outcome_count
    next_states = np.where(mask, _get_successors(graph, policy)[:, None], 0)
    rewards = np.zeros(mask.shape)
    direct, deviation = int(policy[state] // outcome_count), edge // outcome_count
    mask[state, deviation], rewards[state, deviation] = True, -advantage / 2
    next_states[state, deviation] = graph.next_states[state, edge, 0]
    example = MDP.from_sparse(
        next_states[..., None],
        1.0,
        rewards,
        mask=mask,
        terminal=graph.terminal,
        start=state,
        gamma=mdp.gamma,
    )
    actions = (direct, deviation) if advantage > 0 else (deviation, direct)
    return Counterexample(example, state, *actions)
