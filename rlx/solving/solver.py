"""`solve`: validating the problem, running the search until the deadline, and the final replay."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, get_args

import jax
import numpy as np
from jax import Array

from rlx.backend import get_backend
from rlx.env import Env, TimeStep
from rlx.episodes import EnvState, start_episode
from rlx.errors import make_name_error, require_integer
from rlx.policy.evaluation import MAX_STEPS
from rlx.policy.hidden_information import require_perfect_information
from rlx.policy.keys import convert_to_default_impl
from rlx.policy.policy import Policy
from rlx.solving.plans import Plan
from rlx.solving.sampler import PlanSampler
from rlx.solving.strategies import Method, Strategy, make_strategy
from rlx.trees import cast_like, is_prng_key
from rlx.types import Action, State

_CALLBACK_SECONDS = 1.0

_start_episode = jax.jit(start_episode)


class Solution(NamedTuple):
    """The result of `solve`.

    Attributes:
        actions: The plan, as NumPy arrays [steps, ...].
        total_reward: Its undiscounted return from the start of the search.
        feasible: False if no plan was found that satisfies the hard constraints.
        final_state: The environment state after the last action.
        plan_count: The number of plans that were sampled.
        interrupted: Whether Ctrl-C ended the search.
    """

    actions: Action
    total_reward: float
    feasible: bool
    final_state: State
    plan_count: int
    interrupted: bool = False


def solve(
    env: Env,
    policy: Policy,
    key: Array,
    seconds: float = 10.0,
    *,
    start: tuple[State, TimeStep] | None = None,
    method: Method = "auto",
    callback: Callable[[Solution], None] | None = None,
    max_steps: int = MAX_STEPS,
) -> Solution:
    """Search for the best feasible plan. Ctrl-C ends the search, and returns the best so far.

    Args:
        env: A deterministic, fully observable, single-player JAX environment.
        policy: The policy that proposes actions.
        key: A PRNG key. The instance is that of `env.reset(key)`.
        seconds: The time limit, including compilation. The first plan is completed regardless.
        start: The state and the time step to plan from, instead of a reset. A recurrent policy
            starts there from its initial state.
        method: The search strategy: "auto", "sampling", "prefixes" or "windows".
        callback: Called with the first solution, and then with a better one at most once a second.
        max_steps: A longer episode raises TrainingError.

    Returns:
        The best plan, after a replay has confirmed it.
    """
    _check_arguments(env, policy, seconds, method, start)
    require_integer("max_steps", max_steps, 1)
    deadline = time.monotonic() + seconds
    key = convert_to_default_impl(key)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)).tolist())
    with get_backend().override_lowerings():
        if start is None:
            current = _start_episode(env, key)
        else:  # the loop needs the dtypes that a step returns
            current = cast_like(EnvState.from_timestep(*start), _start_episode.eval_shape(env, key))
        policy = policy.bind_env(env, current.obs).replace(potential=None)
        sampler = PlanSampler(env, policy, current, rng, max_steps)
        # The first batch includes the greedy plan.
        plan = sampler.sample_best_plan(None, 0, np.linspace(0, 1, sampler.batch_size), math.inf)
        assert plan is not None
        with _defer_interrupt() as interrupts:
            first = _make_solution(sampler, policy, plan)  # rejects a stochastic environment
            require_perfect_information(env)
            if callback:
                callback(first)
            replay_start = time.monotonic()  # the first replay's time included its compilation
            _make_solution(sampler, policy, plan)
            deadline -= 2 * (time.monotonic() - replay_start)
            sampler.should_stop = lambda: bool(interrupts) or time.monotonic() > deadline
            strategy = make_strategy(method, sampler.choice_count > 0, rng)
            plans = _improve_plan(sampler, plan, strategy, deadline)
            reported, report_time = plan, time.monotonic()
            for plan in plans:
                is_due = time.monotonic() > report_time + _CALLBACK_SECONDS
                if callback and is_due and plan.sort_key > reported.sort_key:
                    callback(_make_solution(sampler, policy, plan))
                    reported, report_time = plan, time.monotonic()
            return _make_solution(sampler, policy, plan)._replace(interrupted=bool(interrupts))


def _improve_plan(
    sampler: PlanSampler, best: Plan, strategy: Strategy, deadline: float
) -> Iterator[Plan]:
    """Yield the best plan after each batch, until the sampler should stop."""
    start_time = time.monotonic()
    while not sampler.should_stop():
        progress = (time.monotonic() - start_time) / max(deadline - start_time, 1e-9)
        length, window, bounds = strategy(best, progress)
        temperatures = np.geomspace(*bounds, sampler.batch_size)
        plan = sampler.sample_best_plan(best, length, temperatures, window)
        if plan and plan.sort_key >= best.sort_key:  # a tie moves the search across a plateau
            best = plan
        yield best


@contextmanager
def _defer_interrupt() -> Iterator[list[int]]:
    """Record the first Ctrl-C in the yielded list. A second one goes to the previous handler."""
    received: list[int] = []
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield received
        return

    def record_signal(number: int, _: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, previous)

    signal.signal(signal.SIGINT, record_signal)
    try:
        yield received
    finally:
        signal.signal(signal.SIGINT, previous)


def _check_arguments(
    env: Env, policy: Policy, seconds: float, method: str, start: tuple[State, TimeStep] | None
) -> None:
    """Raise an error if the arguments of `solve` are invalid."""
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise ValueError(f"seconds must be a finite number of at least 0, not {seconds!r}")
    if method not in get_args(Method):
        raise make_name_error("method", method, get_args(Method))
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be an rlx.Policy, not {type(policy).__name__}")
    if env.on_host:
        raise ValueError("solve copies states, so env must be written in JAX, not in Python")
    if env.num_players > 1:
        raise ValueError(f"solve needs one player, but num_players is {env.num_players}")
    if env.hidden_information:
        raise ValueError("solve would use hidden information: env.hidden_information is True")
    if start is not None and start[1].done:
        raise ValueError("start is the end of an episode, so there is nothing to plan")


def _make_solution(sampler: PlanSampler, policy: Policy, plan: Plan) -> Solution:
    """Return `plan` as a solution. Raise ValueError unless every replay gives its result."""
    batch = sampler.replay_plan(plan)
    rewards, lengths, feasible = jax.device_get(
        (batch.total_reward, batch.length, batch.is_feasible)
    )
    is_valid = np.asarray(batch.is_done) & ~np.asarray(batch.has_illegal_action)
    is_valid &= (lengths == plan.length) & (feasible == plan.feasible)
    if not (is_valid.all() and np.allclose(rewards, plan.total_reward, rtol=1e-4, atol=1e-6)):
        raise ValueError(
            "the environment is stochastic: the same actions gave different results, so a fixed "
            "plan does not apply; call the policy in each state instead"
        )
    state = jax.tree.map(lambda x: (x if is_prng_key(x) else np.asarray(x))[0], batch.current.state)
    actions = _convert_to_actions(policy, plan)
    return Solution(actions, plan.total_reward, plan.feasible, state, sampler.plan_count)


def _convert_to_actions(policy: Policy, plan: Plan) -> Action:
    """Return the actions of `plan`. The padding avoids a compilation for each length."""
    size = 1 << max(plan.length, 2**10).bit_length()
    padded = tuple(np.resize(x, (size, *x.shape[1:])) for x in plan.choices)
    return jax.tree.map(lambda x: np.asarray(x)[: plan.length], _to_actions(policy, padded))


@jax.jit
def _to_actions(policy: Policy, choices: tuple[Array, ...]) -> Action:
    return jax.vmap(policy.space.to_action)(choices)
