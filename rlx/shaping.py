"""Potential-based reward shaping (Ng, Harada and Russell, ICML 1999), and common potentials.

Each potential is a pytree whose numbers are leaves, so that `jax.vmap` can sweep them.
"""

import inspect
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, Protocol

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from rlx.env import Potential
from rlx.types import Memory, Observation, State

DistanceMetric = Literal["manhattan", "euclidean", "chebyshev"]
StateFunction = Callable[[State], ArrayLike]

_NORM_ORDERS = {"manhattan": 1, "euclidean": 2, "chebyshev": jnp.inf}


class _Critic(Protocol):
    """The members of `rlx.Policy` that `critic_potential` uses."""

    def initial_memory(self) -> Memory:
        """Return the initial recurrent state, or None."""

    def value(self, obs: Observation, state: State, *, critic_obs: Observation) -> Array:
        """Return the expected discounted task return."""


def shaping_reward(
    potential: ArrayLike, next_potential: ArrayLike, *, gamma: ArrayLike, terminated: ArrayLike
) -> Array:
    """Compute F = γ Φ(s') − Φ(s), where Φ(s') counts as 0 if s' is terminal.

    Args:
        potential: Φ(s), [...].
        next_potential: Φ(s') of the state after the step and before any reset, [...].
        gamma: The learner's discount: a scalar, or [...] if steps differ in duration.
        terminated: Whether s' is terminal, [...]. It is false for a truncation.

    Returns:
        The shaping reward, [...].

    >>> float(shaping_reward(2.0, 5.0, gamma=0.9, terminated=True))
    -2.0
    """
    before, after = jnp.asarray(potential, jnp.float32), jnp.asarray(next_potential, jnp.float32)
    chex.assert_equal_shape([before, after])
    is_terminal = jnp.broadcast_to(jnp.asarray(terminated, bool), after.shape)
    return jnp.asarray(gamma) * jnp.where(is_terminal, 0.0, after) - before


def distance_potential(
    position: StateFunction,
    goal: StateFunction | ArrayLike,
    *,
    cost: ArrayLike = 1.0,
    metric: DistanceMetric = "manhattan",
) -> Partial:
    """Return the potential Φ(s) = −cost × the distance to the nearest goal.

    Args:
        position: A function from the state to coordinates [D].
        goal: Coordinates [D] or [goals, D], or a function from the state to them.
        cost: The reward lost per unit of distance.
        metric: The distance metric.

    >>> float(distance_potential(lambda state: state, [3, 4], metric="euclidean")(jnp.zeros(2)))
    -5.0
    """
    if metric not in _NORM_ORDERS:
        raise ValueError(f"metric must be one of {', '.join(_NORM_ORDERS)}, not {metric!r}")
    if not callable(goal):
        goal = Partial(_get_constant, jnp.asarray(goal, float))
    functions = make_pytree_function(position), make_pytree_function(goal)
    return Partial(_DISTANCE_POTENTIALS[metric], *functions, cost)


def subgoal_potential(reached: StateFunction, count: int, *, cost: ArrayLike = 1.0) -> Partial:
    """Return the potential Φ(s) = −cost × max(count − n − ½, 0) / count after n subgoals.

    The ½ assumes that the agent is midway to the next one (Ng, Harada and Russell, ICML 1999).

    Args:
        reached: A function from the state to n, or to flags [count] whose sum is n.
        count: The number of subgoals, including the final goal.
        cost: The reward lost over the whole task, such as its length if each step gives −1.

    >>> float(subgoal_potential(lambda state: state, 5, cost=10)(jnp.int32(2)))
    -5.0
    """
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    return Partial(_compute_subgoal_potential, make_pytree_function(reached), count, cost)


def weighted_sum(**terms: tuple[ArrayLike, Potential]) -> Partial:
    """Return the potential Σ weight × Φ. Training logs each scalar term by name.

    Args:
        **terms: Pairs `(weight, potential)` by name.

    >>> potential = weighted_sum(near=(2.0, jnp.negative), high=(0.5, jnp.square))
    >>> {name: float(term) for name, term in potential(4.0).items()}
    {'high': 8.0, 'near': -8.0}
    """
    if not terms:
        raise ValueError("weighted_sum needs at least one term")
    for name, term in terms.items():
        if not (isinstance(term, tuple | list) and len(term) == 2 and callable(term[1])):
            raise ValueError(f"the term {name} must be a pair (weight, potential), not {term!r}")
    pairs = {name: (w, make_pytree_function(f)) for name, (w, f) in sorted(terms.items())}
    return Partial(_compute_weighted_terms, pairs)


def critic_potential(
    policy: _Critic,
    observe: Callable[[State], Observation],
    observe_critic: Callable[[State], Observation] | None = None,
) -> Partial:
    """Return the potential Φ(s) = `policy.value` of s, in the task's units.

    Args:
        policy: A feed-forward `rlx.Policy`, from `PPO.policy` or a run directory.
        observe: A function from the state to the observation that `policy` was trained on.
        observe_critic: A function from the state to `critic_obs`, if `policy` was trained with it.
    """
    if policy.initial_memory() is not None:
        raise ValueError("policy must not be recurrent: a potential is a function of the state")
    functions = (
        function and make_pytree_function(function) for function in (observe, observe_critic)
    )
    return Partial(_compute_critic_potential, policy, *functions)


def make_pytree_function(function: Callable[..., Any]) -> Partial:
    """Wrap `function` as a pytree. If it is a pytree or a method of one, it keeps those leaves."""
    if isinstance(function, Partial):
        return function
    if inspect.ismethod(function) and not jax.tree_util.all_leaves([function.__self__]):
        return Partial(function.__func__, function.__self__)
    if jax.tree_util.all_leaves([function]):
        return Partial(function)
    return Partial(operator.call, function)


def _get_constant(value: Array, state: State) -> Array:
    return value


def _compute_distance_potential(
    order: float, position: StateFunction, goal: StateFunction, cost: Array, state: State
) -> Array:
    point, goals = (jnp.atleast_1d(jnp.asarray(f(state), float)) for f in (position, goal))
    if point.ndim != 1 or goals.ndim > 2 or goals.shape[-1:] != point.shape:
        raise ValueError(f"position has shape {point.shape}, but goal has shape {goals.shape}")
    return -cost * jnp.linalg.norm(goals - point, order, axis=-1).min()


# A new partial for each call would recompile the trainer.
_DISTANCE_POTENTIALS = {
    metric: partial(_compute_distance_potential, order) for metric, order in _NORM_ORDERS.items()
}


def _compute_subgoal_potential(
    reached: StateFunction, count: int, cost: Array, state: State
) -> Array:
    return -cost * jnp.maximum(count - jnp.sum(reached(state), dtype=float) - 0.5, 0) / count


def _compute_weighted_terms(
    terms: Mapping[str, tuple[Array, Potential]], state: State
) -> dict[str, Array]:
    flat: dict[str, Array] = {}
    for name, (weight, potential) in terms.items():
        value = potential(state)
        if isinstance(value, Mapping):
            flat |= {f"{name}/{inner}": weight * term for inner, term in value.items()}
        else:
            flat[name] = weight * value
    return flat


def _compute_critic_potential(
    policy: _Critic, observe: StateFunction, observe_critic: StateFunction | None, state: State
) -> Array:
    critic_obs = observe_critic(state) if observe_critic else None
    return policy.value(observe(state), state, critic_obs=critic_obs)
