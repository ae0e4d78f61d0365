"""Single-machine scheduling with hard deadlines. Every instance has a feasible schedule.

rlx train scripts/benchmarks/tasks/deadlines.py:Deadlines --network entities
rlx eval DIR --greedy --episodes 2000 --baseline earliest-deadline
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import rlx


class Schedule(NamedTuple):
    """The duration, weight and time until the deadline of each pending job, and the time."""

    jobs: Array  # [jobs, 3], with zeros for a finished job
    time: Array


class Deadlines(rlx.Env):
    """Each action runs one job, at the cost of its weight times its completion time.

    A job that ends after its deadline makes the episode infeasible. The mask does not look ahead.
    """

    jobs: int = rlx.static(16)
    slack: float = 0.3  # the largest slack of a deadline, as a fraction of the total duration
    reward_scale: float = 1.0

    @property
    def action_space(self) -> rlx.spaces.Discrete:
        return rlx.spaces.Discrete(self.jobs)

    @property
    def named_players(self) -> dict[str, Any]:
        return {"earliest-deadline": select_earliest_deadline}

    def reset(self, key: Array) -> tuple[Schedule, rlx.TimeStep]:
        duration, weight, slack, priority = jax.random.uniform(key, (4, self.jobs), minval=0.05)
        completion = (priority <= priority[:, None]) @ duration  # in a random order
        deadline = completion + self.slack * slack * duration.sum()
        state = Schedule(jnp.stack([duration, weight, deadline], 1), jnp.float32(0))
        return state, rlx.TimeStep(state._asdict(), jnp.ones(self.jobs, bool))

    def step(self, key: Array, state: Schedule, action: Array) -> tuple[Schedule, rlx.TimeStep]:
        duration, weight, time_left = state.jobs[action]
        pending = state.jobs[:, 0].at[action].set(0) > 0
        jobs = jnp.where(pending[:, None], state.jobs.at[:, 2].add(-duration), 0)
        state = Schedule(jobs, state.time + duration)
        reward = -self.reward_scale * weight * state.time
        return state, rlx.TimeStep(
            state._asdict(), pending, reward, ~pending.any(), infeasible=duration > time_left
        )


def select_earliest_deadline(key: Array, obs: dict[str, Array], mask: Array) -> Array:
    """Return the pending job with the earliest deadline, which is feasible if any order is."""
    return jnp.where(mask, obs["jobs"][:, 2], jnp.inf).argmin()
