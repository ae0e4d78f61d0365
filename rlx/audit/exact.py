"""The exact audit of a bonus on a finite MDP, and its report."""

from collections.abc import Callable
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx.audit import evidence
from rlx.audit.bonus import resolve_gamma, wrap_bonus
from rlx.audit.potential_fit import fit_potential
from rlx.backend.cost import get_used_arguments
from rlx.env import Env
from rlx.tabular.mdp import MDP, Bonus
from rlx.types import PyTree, State

_MAX_LINES = 6

StateFormatter = Callable[[int], str]


class Audit:
    """The result of `audit_bonus`. Print it for an explanation. Evidence is computed lazily.

    Attributes:
        is_potential: Whether F = γ Φ(s') − Φ(s) on every possible transition.
        potential: That Φ [S], or else its least-squares approximation. It is 0 in terminal states.
            With γ = 1, it is also 0 in the first state of a component without a terminal state.
        nearest: The shaping term of `potential`, as a function of (s, a, s').
        distance: The maximum absolute difference between the bonus and `nearest`.
    """

    def __init__(self, mdp: MDP, bonus: Bonus, rtol: float) -> None:
        self._mdp, self._bonus = mdp, mdp.tabulate_bonus(bonus)
        self.potential, self.is_potential, self._tolerance = fit_potential(mdp, self._bonus, rtol)
        self.nearest = mdp.shaping(self.potential)
        self.distance = float(np.abs(self._bonus - mdp.tabulate_bonus(self.nearest)).max())

    @cached_property
    def cycle(self) -> evidence.Cycle | None:
        """A cycle that collects more bonus than a shortest path to a terminal state, or None."""
        arguments = self._mdp, self._bonus, self._tolerance
        return None if self.is_potential else evidence.find_cycle(*arguments)

    @cached_property
    def harm(self) -> evidence.Regret | None:
        """The optimal actions that the bonus changes under the MDP's rewards, and the regret."""
        return None if self.is_potential else evidence.compute_regret(self._mdp, self._bonus)

    @cached_property
    def counterexample(self) -> evidence.Counterexample | None:
        """An MDP with other rewards and probabilities, whose optimal policy the bonus changes."""
        arguments = self._mdp, self._bonus, self._tolerance
        return None if self.is_potential else evidence.find_counterexample(*arguments)

    def explain(self, name: StateFormatter = "state {}".format) -> str:
        """Format the result as text.

        Args:
            name: A function from a state index to a description of that state.

        Returns:
            The verdict, followed by the evidence if the bonus is not potential-based.
        """
        gamma = f"with gamma = {self._mdp.gamma:g}"
        rounded = np.where(np.abs(self.potential) > self._tolerance.max(), self.potential, 0)
        potential_range = f"Its potential ranges from {rounded.min():.4g} to {rounded.max():.4g}."
        if self.is_potential:
            verdict = f"The bonus is potential-based {gamma}, so it changes no optimal policy."
            return f"{verdict}\n{potential_range}"
        paragraphs = [
            f"The bonus is NOT potential-based {gamma}.",
            self.cycle and _format_cycle(self.cycle, name),
            self.harm and _format_regret(self.harm, name),
            self.counterexample and _format_counterexample(self.counterexample, name),
            f"The nearest potential-based bonus differs by at most {self.distance:.4g} per step. "
            f"{potential_range}",
        ]
        return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)

    def __str__(self) -> str:
        return self.explain()

    def __repr__(self) -> str:
        return f"Audit(is_potential={self.is_potential}, distance={self.distance:.4g})"


def audit_bonus(mdp: MDP, bonus: Bonus, *, rtol: float = 1e-6) -> Audit:
    """Determine whether `bonus` is potential-based on the possible transitions of `mdp`.

    Args:
        mdp: The MDP, with the discount of the learner.
        bonus: F(s, a, s') as an array [S, A, S], or as a function of three index arrays.
        rtol: The tolerance, relative to |F| + |Φ(s)| + γ |Φ(s')|. The default covers float32
            rounding. Use 1e-12 for a bonus that is computed in float64.

    Returns:
        An `Audit` with the verdict `is_potential`, the fitted `potential` [S], and the evidence.

    >>> mdp = MDP.from_sparse([[[1]], [[0]]], 1.0, 0.0, gamma=1)  # a cycle of two states
    >>> audit_bonus(mdp, lambda s, a, next_s: next_s - s).potential.tolist()
    [0.0, 1.0]
    >>> audit_bonus(mdp, lambda s, a, next_s: next_s > s).cycle
    Cycle(states=[0, 1], actions=[0, 0], pay=1.0)
    """
    if not 0 < rtol < 1:
        raise ValueError(f"rtol must be above 0 and below 1, not {rtol}")
    return Audit(mdp, bonus, rtol)


def _format_list(lines: list[str], total_count: int) -> str:
    remainder = [f"and {total_count - len(lines):,} more"] if total_count > len(lines) else []
    return "".join(f"\n  {line}" for line in lines + remainder)


def _format_cycle(cycle: evidence.Cycle, format_state: StateFormatter) -> str:
    steps = zip(cycle.states[:_MAX_LINES], cycle.actions, strict=False)
    lines = [f"{format_state(state)}: action {action}" for state, action in steps]
    return (
        f"This cycle collects a bonus of {cycle.pay:.4g}:{_format_list(lines, len(cycle.states))}"
    )


def _format_regret(regret: evidence.Regret, format_state: StateFormatter) -> str:
    if not len(regret.states):
        return "Under the task's rewards, no optimal action changes."
    lines = [
        f"{format_state(state)}: action {regret.policy[state]} becomes {regret.bonus_policy[state]}"
        for state in regret.states[:_MAX_LINES]
    ]
    note = f"Episodes no longer terminate, so returns use gamma = {evidence.FALLBACK_GAMMA}. "
    return (
        f"The optimal action changes in {len(regret.states):,} of {len(regret.policy):,} states:"
        f"{_format_list(lines, len(regret.states))}\n{note * regret.endless}"
        f"The task's return falls from {regret.best_return:.6g} "
        f"to {regret.best_return - regret.return_lost:.6g}."
    )


def _format_counterexample(example: evidence.Counterexample, format_state: StateFormatter) -> str:
    mdp, state, *actions = example
    lines = [
        f"action {action} leads to {format_state(mdp.next_states[state, action, 0])} "
        f"with reward {mdp.rewards[state, action, 0]:.4g}"
        for action in actions
    ]
    return (
        "Counterexample: a deterministic MDP whose only choice and reward are in "
        f"{format_state(state)}:{_format_list(lines, 2)}\n"
        f"Action {actions[0]} is optimal without the bonus, and action {actions[1]} with it."
    )


def audit_finite_env(
    env: Env, bonus: Callable[..., Array], gamma: float | None = None
) -> Audit | None:
    """Audit `bonus`, which has the signature of `audit_env`'s, exactly on `env.mdp(gamma)`.

    `env.states()` must return the batched states of the MDP, with None for each field that the MDP
    omits, such as a step counter. Return None if there is no MDP, or `bonus` reads such a field.
    """
    if not (hasattr(env, "mdp") and hasattr(env, "states")):
        return None
    gamma, states, compute_bonus = resolve_gamma(env, gamma), env.states(), wrap_bonus(env, bonus)
    initial_state = jax.tree.map(jnp.asarray, env.reset(jax.random.key(0))[0])
    omitted = _map_fields(lambda table, x: x if table is None else None, states, initial_state)

    def compute_entry(omitted: State, states: State, indices: PyTree, terminated: Array) -> Array:
        def get_state(index: Array) -> State:
            return _map_fields(
                lambda table, x: x if table is None else table[index], states, omitted
            )

        state, next_state = get_state(indices[0]), get_state(indices[2])
        return compute_bonus(state, indices[1], next_state, jnp.float32(gamma), terminated)

    traced = jax.make_jaxpr(compute_entry)(omitted, states, (0, 0, 0), False)
    if any(get_used_arguments(traced.jaxpr)[: len(jax.tree.leaves(omitted))]):
        return None
    mdp, batched = env.mdp(gamma), jax.jit(jax.vmap(compute_entry, (None, None, 0, 0)))
    return audit_bonus(
        mdp, lambda *indices: batched(omitted, states, indices, mdp.terminal[indices[2]])
    )


def _map_fields(function: Callable[..., PyTree], states: State, other: State) -> State:
    return jax.tree.map(function, states, other, is_leaf=lambda x: x is None)
