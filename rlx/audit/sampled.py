"""The sampled audit of a bonus on any JAX environment."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx import episodes
from rlx.audit.bonus import resolve_gamma, wrap_bonus
from rlx.audit.trajectories import Trajectory, TrajectoryPair, TrajectoryTree
from rlx.env import Env
from rlx.errors import require_integer
from rlx.trees import select_rows, unwrap_key
from rlx.types import Action, PyTree, State

MAX_STEPS = 4096

# The instances of a group share their initial state and random events, and differ only in their
# actions. Short trajectories merge most often, so a group periodically copies its first state.
_GROUP_COUNT, _GROUP_SIZE = 32, 16
_SYNC_PERIODS = np.resize([2, 4, 16, MAX_STEPS + 1], _GROUP_COUNT).repeat(_GROUP_SIZE)
_MAX_ITEMS = 8


@dataclass(frozen=True)
class SampledAudit:
    """The result of `audit_env`. Print it for an explanation.

    Attributes:
        fault: A counterexample, or None, which does not prove that the bonus is potential-based.
        gamma: The discount of the audit.
        transitions: The number of sampled steps.
        comparisons: The number of trajectory pairs that merged, and so tested the bonus.
        endings: The number of those pairs that merged by terminating.
        rounding: The approximate difference per step that was tolerated as rounding error.
    """

    fault: TrajectoryPair | None
    gamma: float
    transitions: int
    comparisons: int
    endings: int
    rounding: float

    def __str__(self) -> str:
        sample = f"{self.transitions:,} steps of random legal play"
        if self.fault:
            verdict = f"The bonus is NOT potential-based with gamma = {self.gamma:g}."
            summary = f"{verdict}\n\n{_format_pair(self.fault)}\n"
        elif not self.comparisons:
            summary = f"Nothing was tested: in {sample}, no two trajectories merged."
        else:
            endings = f"{self.endings:,} of those pairs merged by terminating."
            summary = (
                f"No counterexample found with gamma = {self.gamma:g}, in {sample}.\n"
                f"{self.comparisons:,} pairs of merging trajectories collected the same bonus, to "
                f"within {self.rounding:.1g} per step.\n"
                f"{endings if self.endings else 'No pair terminated, so termination is untested.'}"
            )
        return f"{summary}\nSampled play can find a counterexample, but cannot prove there is none."


def audit_env(
    env: Env,
    bonus: Callable[..., Array],
    key: Array | None = None,
    *,
    gamma: float | None = None,
    steps: int = 256,
) -> SampledAudit:
    """Search random legal play for a counterexample to `bonus` being potential-based.

    Args:
        env: A JAX environment.
        bonus: A JAX function `bonus(state, action, next_state)` that returns a scalar. Parameters
            named `env`, `gamma` or `terminated` are passed too. That `gamma` is the discount of the
            step: `gamma ** duration`, negated when a zero-sum turn passes. If the rewards are per
            player, audit the bonus of one player.
        key: A PRNG key. By default, that of seed 0.
        gamma: The discount of the learner. By default, that of `env.preset`.
        steps: The number of steps in each of 512 environment instances, at most 4,096.

    Returns:
        A `SampledAudit`, whose `fault` is the counterexample or None.
    """
    if env.on_host:
        raise ValueError("env must be a JAX environment, because the audit copies its states")
    steps = require_integer("steps", steps, 1, MAX_STEPS)
    gamma = resolve_gamma(env, gamma)
    start_key, key = jax.random.split(jax.random.key(0) if key is None else key)
    starts = jax.jit(jax.vmap(partial(episodes.start_episode, env)))(_split_by_group(start_key))
    step_batch = jax.jit(partial(_step_batch, env, wrap_bonus(env, bonus), gamma))
    tree, max_bonus, min_decay = TrajectoryTree(), 0.0, 1.0
    nodes = roots = [tree.add_root(state) for state in _hash_states(starts.state)]
    current, indices = starts, np.arange(len(roots))
    for time in range(1, steps + 1):
        sources = np.where(time % _SYNC_PERIODS == 0, indices - indices % _GROUP_SIZE, indices)
        current, states, step = step_batch(jax.random.fold_in(key, time), starts, current, sources)
        step = jax.device_get(step)
        if step.dead_end.any():
            raise ValueError(
                f"the action mask is empty at step {time}: run `rlx check` for details"
            )
        if not np.isfinite(step.bonus).all():
            raise ValueError(f"bonus is not finite at step {time} of random play")
        max_bonus = max(max_bonus, float(np.abs(step.bonus).max()))
        min_decay = min(min_decay, 1 - float(np.abs(step.discount).max()))
        columns = step.action, step.bonus, step.discount, step.duration * (gamma < 1)
        children = list(
            map(tree.add_step, nodes, *(x.tolist() for x in columns), _hash_states(states))
        )
        nodes = [roots[index] if step.done[index] else children[index] for index in sources]
    # The float32 error is proportional to Φ, which can be 1 / (1 − γ) times its shaping term.
    tolerance = 1e-6 * max_bonus / max(min_decay, 1e-3)
    fault = min(islice(tree.find_mismatches(tolerance), 200), key=_get_sort_key, default=None)
    endings = sum(not node.discount for node, _ in tree.merges.values())
    return SampledAudit(fault, gamma, steps * len(nodes), len(tree.merges), endings, tolerance)


class _Transition(NamedTuple):
    action: Array
    bonus: Array
    discount: Array
    duration: Array
    done: Array
    dead_end: Array


def _flatten_action(action: Action) -> Array:
    """Concatenate the leaves of a composite `action` into one vector."""
    leaves = jax.tree.leaves(action)
    return jnp.concatenate([x.ravel() for x in leaves]) if leaves[1:] else leaves[0]


def _split_by_group(key: Array) -> Array:
    """Return one key per instance, equal within each group."""
    return jax.random.split(key, _GROUP_COUNT)[np.arange(_GROUP_COUNT).repeat(_GROUP_SIZE)]


def _step_batch(
    env: Env,
    compute_bonus: Callable[..., Array],
    gamma: float,
    key: Array,
    starts: episodes.EnvState,
    current: episodes.EnvState,
    sources: Array,
) -> tuple[episodes.EnvState, State, _Transition]:
    """Step all instances, reset those that are done, and move row `sources[i]` to row `i`."""

    def step_instance(env_key: Array, action_key: Array, before: episodes.EnvState) -> PyTree:
        decision = env.action_space.sample(action_key, before.mask)
        action = env.action_space.to_action(decision.choices)
        after, ts = episodes.step_episode(env, env_key, before, action)
        discount = episodes.compute_discount(gamma, ts, before.player)
        bonus = compute_bonus(before.state, action, after.state, discount, ts.terminated)
        discount = jnp.where(ts.terminated, 0, discount)
        done = ts.done | (discount == 0)
        return after, _Transition(
            _flatten_action(action), bonus, discount, ts.duration, done, decision.dead_end
        )

    env_key, action_key = jax.random.split(key)
    action_keys = jax.random.split(action_key, len(sources))
    following, step = jax.vmap(step_instance)(_split_by_group(env_key), action_keys, current)
    current = jax.tree.map(lambda x: x[sources], select_rows(step.done, starts, following))
    return current, following.state, step


def _hash_states(states: State) -> Iterator[bytes]:
    """Return a digest of each row of the batched `states`."""
    count = _GROUP_COUNT * _GROUP_SIZE
    leaves = [np.ascontiguousarray(unwrap_key(x)) for x in jax.tree.leaves(states)]
    columns = [x.reshape(count, x.size // count).view(np.uint8) for x in leaves]
    rows = np.hstack([np.zeros((count, 0), np.uint8), *columns])
    return (hashlib.blake2b(row.tobytes(), digest_size=16).digest() for row in rows)


def _get_sort_key(pair: TrajectoryPair) -> tuple[int, float]:
    """Order pairs by increasing length, then by decreasing difference."""
    return len(pair.richer.actions + pair.poorer.actions), pair.poorer.total - pair.richer.total


def _format_items(items: list[Action]) -> str:
    words = [f"{item:.4g}" if isinstance(item, float) else str(item) for item in items[:_MAX_ITEMS]]
    return ", ".join(words) + f" and {len(items) - _MAX_ITEMS} more" * (len(items) > _MAX_ITEMS)


def _format_trajectory(trajectory: Trajectory) -> str:
    actions, bonuses, total = trajectory
    steps = f"actions {_format_items(actions)}; bonus {_format_items(bonuses)}"
    return f"{steps if actions else 'no action'}; sum {total:.6g}"


def _format_pair(pair: TrajectoryPair) -> str:
    origin = f"After actions {_format_items(pair.lead_in)}" if pair.lead_in else "After a reset"
    outcome = "both terminate" if pair.ended else "reach the same state"
    return (
        f"{origin}, these two trajectories {outcome}:\n"
        f"  {_format_trajectory(pair.richer)}\n  {_format_trajectory(pair.poorer)}\n"
        "A potential would give them the same discounted sum. This bonus favors the first."
    )
