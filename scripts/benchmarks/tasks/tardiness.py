"""Single-machine weighted tardiness, a problem for which no network or setting was tuned.

rlx train scripts/benchmarks/tasks/tardiness.py:Tardiness --network entities --total-steps 1e6
rlx eval DIR --greedy --episodes 2000 --baseline earliest-due --baseline modified-due
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import rlx


class Tardiness(rlx.Env):
    """Each action schedules one job. The cost is the job's weight times its tardiness."""

    jobs: int = rlx.static(20)

    @property
    def action_space(self) -> rlx.spaces.Discrete:
        return rlx.spaces.Discrete(self.jobs)

    @property
    def named_players(self) -> dict[str, Any]:
        return {
            "earliest-due": select_earliest_due,
            "best-ratio": select_best_ratio,
            "modified-due": select_modified_due,
        }

    def reset(self, key: Array) -> tuple[Array, rlx.TimeStep]:
        duration, weight, due = jax.random.uniform(key, (3, self.jobs), minval=0.05)
        table = jnp.stack([duration, weight, 0.7 * due * duration.sum()], 1)
        return table, rlx.TimeStep(table, jnp.ones(self.jobs, bool))

    def step(self, key: Array, table: Array, action: Array) -> tuple[Array, rlx.TimeStep]:
        duration, weight, time_until_due = table[action]
        pending = table[:, 0].at[action].set(0) > 0
        table = jnp.where(pending[:, None], table.at[:, 2].add(-duration), 0)  # zeros are padding
        cost = weight * jnp.maximum(duration - time_until_due, 0)
        return table, rlx.TimeStep(table, pending, -cost, ~pending.any())


def select_earliest_due(key: Array, obs: Array, mask: Array) -> Array:
    """Return the legal job with the earliest due date."""
    return jnp.where(mask, obs[:, 2], jnp.inf).argmin()


def select_best_ratio(key: Array, obs: Array, mask: Array) -> Array:
    """Return the legal job with the minimum ratio of duration to weight."""
    return jnp.where(mask, obs[:, 0] / obs[:, 1], jnp.inf).argmin()


def select_modified_due(key: Array, obs: Array, mask: Array) -> Array:
    """Return the legal job with the minimum `max(duration, time until due) / weight`."""
    return jnp.where(mask, jnp.maximum(obs[:, 0], obs[:, 2]) / obs[:, 1], jnp.inf).argmin()
