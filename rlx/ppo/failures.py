"""Detecting and reporting dead ends and non-finite numbers.

Compiled code cannot raise without a host callback. The state therefore records the first failure
and keeps its last valid parameters, and the host raises when it reads that state.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx.episodes import DEAD_END, DEAD_END_HINT, is_undeclared_dead_end
from rlx.errors import TrainingError
from rlx.ppo.batch import Batch
from rlx.ppo.rewards import Rewards
from rlx.ppo.rollout import Rollout
from rlx.ppo.state import TrainState
from rlx.trees import select_rows
from rlx.types import MeshAxes

# The stored error code is the index plus 1. A cause is listed before its effects.
_MESSAGES = (
    "non-finite observation",
    DEAD_END,
    "non-finite reward",
    "non-finite potential",
    "non-finite logits",
    "non-finite value",
    "non-finite gradient",
    "an opponent's illegal action",
    "a ts.player that is not below num_players",
    "a non-finite counter that has a cost limit",
)
_NON_FINITE_GRADIENT, _ILLEGAL_OPPONENT_ACTION, _INVALID_PLAYER, _NON_FINITE_COST = 7, 8, 9, 10


def find_failure(
    rollout: Rollout, rewards: Rewards, batch: Batch, cost_names: Iterable[str], axis: MeshAxes
) -> Array:
    """Return the error code of the first failure in `rollout`, or 0."""
    # A sum is finite only if all its terms are, and is faster than `isfinite(x).all()`.
    leaves = jax.tree.leaves((rollout.obs, rollout.critic_obs))
    obs_sums = [x.sum(dtype=jnp.float32) for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]
    per_step = (
        jnp.where(is_undeclared_dead_end(rollout.decision, rollout.infeasible), jnp.nan, 0.0),
        rollout.reward.reshape(*rollout.first.shape, -1).sum(-1) + rewards.discount[..., 0],
        rewards.total.sum(-1),
        rollout.log_prob.sum(-1),
        batch.target,
    )
    sums = jnp.append(sum(obs_sums, jnp.float32(0)), jnp.stack(per_step).sum((1, 2)))
    has_failed = ~jnp.isfinite(jax.lax.psum(sums, axis))
    code = jnp.where(has_failed.any(), has_failed.argmax().astype(jnp.int32) + 1, 0)
    for name in cost_names:
        is_finite = jnp.isfinite(jax.lax.psum(rollout.counters[name].sum(dtype=jnp.float32), axis))
        code = jnp.where((code > 0) | is_finite, code, _NON_FINITE_COST)
    turns = rollout.turns
    is_invalid_player = (turns.player < 0) | (turns.player >= rewards.task.shape[-1])
    code = jnp.where(jax.lax.psum(is_invalid_player.sum(), axis) > 0, _INVALID_PLAYER, code)
    if turns.is_learner is None:
        return code
    # An illegal opponent action takes precedence, because it can cause the other failures.
    illegal_count = jax.lax.psum((rollout.decision.illegal & ~turns.is_learner).sum(), axis)
    return jnp.where(illegal_count > 0, _ILLEGAL_OPPONENT_ACTION, code)


def record_failure(old: TrainState, new: TrainState, code: Array, is_finite: Array) -> TrainState:
    """Return `new` with its first error `code`, and after a failure the statistics of `old`."""
    code = jnp.where(code > 0, code, jnp.where(is_finite, 0, _NON_FINITE_GRADIENT))
    statistics = (
        "obs_moments",
        "critic_moments",
        "value_offset",
        "return_rms",
        "controllers",
        "feasibility",
        "extensions",
    )
    return new.replace(
        failure=jnp.where(old.failure > 0, old.failure, code),
        failure_update=jnp.where((old.failure == 0) & (code > 0), new.update, old.failure_update),
        **{x: select_rows(is_finite, getattr(new, x), getattr(old, x)) for x in statistics},
    )


def describe_fault(state: TrainState) -> str | None:
    """Describe the failure that stopped training.

    Args:
        state: The state of one run, or of a vmapped batch of runs.

    Returns:
        The cause and the update of the failure in the first failed run, or None if none failed.
    """
    codes, updates = np.asarray(state.failure), np.asarray(state.failure_update)
    if not codes.any():
        return None
    index = tuple(np.argwhere(codes)[0].tolist())
    suffix = f" of run {list(index)}" if index else ""
    return f"{_MESSAGES[codes[index] - 1]} in update {updates[index]}{suffix}"


def format_hint(message: str) -> str:
    """Return a suffix for the error `message` that says how to fix it, or an empty string."""
    return f"; {DEAD_END_HINT}" if DEAD_END in message else ""


def raise_on_failure(state: TrainState) -> None:
    """Raise TrainingError if `state` records a failure and is not traced."""
    if not isinstance(state.failure, jax.core.Tracer) and (message := describe_fault(state)):
        raise TrainingError(f"training stopped: {message}{format_hint(message)}")
