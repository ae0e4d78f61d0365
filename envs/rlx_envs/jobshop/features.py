"""Observation features. Each is invariant to the time unit and lies in [-2, 2]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.jobshop.instance import get_size
from rlx_envs.jobshop.rules import Schedule, compute_lower_bounds, get_next_operations
from rlx_envs.jobshop.time_constraints import find_machine_ready_times

LOOKAHEAD = 3  # number of operations after a job's next one that get individual features
_TEMPERATURES = np.array([0.5, 2.0, 8.0], np.float32)


class Observation(NamedTuple):
    """Per-job features, float32 [jobs, 24], and global features for the critic, float32 [14]."""

    jobs: Array
    shop: Array


def build_observation(schedule: Schedule, legal: Array) -> Observation:
    """Return the observation of `schedule`. `legal` is the action mask, bool [jobs]."""
    instance = schedule.instance
    bounds = compute_lower_bounds(schedule)
    next_operation = get_next_operations(schedule)
    jobs, machines = get_size(instance)
    padded_jobs, padded_machines = schedule.start.shape
    mean_duration = jnp.maximum(instance.duration.sum(), 1) / (jobs * machines)
    bound = bounds.makespan
    machine_ready = find_machine_ready_times(instance.constraints, schedule.machine_free)
    current_time = jnp.where(legal, next_operation.start, bound).min()
    mean_progress = (
        schedule.progress.mean() if instance.size is None else schedule.progress.sum() / jobs
    )
    remaining_fraction = 1 - 2 * mean_progress / machines

    # The time at which each machine would start each job in first-come, first-served order.
    service_start = bounds.resume + _estimate_queued_work(
        bounds.head / mean_duration, schedule.work
    )
    is_later_machine = (schedule.work > 0) & (
        jnp.arange(padded_machines) != next_operation.machine[:, None]
    )
    longest_wait = jnp.where(is_later_machine, service_start - bounds.head, 0).max(1, initial=0)
    # The makespan if each machine serves this job before all jobs that arrive later.
    queued_makespan = jnp.where(
        is_later_machine, bounds.machine + bounds.head - service_start, current_time
    ).max(1)

    next_features = squash_intervals(
        mean_duration,
        (next_operation.start - current_time, 0.7),
        (next_operation.start - machine_ready[next_operation.machine], 1),
        (next_operation.duration - mean_duration, 0.7),
        (bounds.job - next_operation.start - next_operation.duration - 3 * mean_duration, 3),
        (bound - bounds.job - 2 * mean_duration, 2),
        (bound - bounds.machine[next_operation.machine] - 2 * mean_duration, 2),
        (longest_wait - mean_duration, 2),
        (bound - queued_makespan, 2),
        (bounds.job.max() - bounds.machine.max(), 2),
    )

    upcoming_index = schedule.progress[:, None] + jnp.arange(1, LOOKAHEAD + 1)
    job, operation = jnp.arange(padded_jobs)[:, None], jnp.minimum(upcoming_index, machines - 1)
    machine, duration = instance.machine[job, operation], instance.duration[job, operation]
    arrival = bounds.head[job, machine]
    upcoming_features = squash_intervals(
        mean_duration,
        (duration - mean_duration, 0.7),
        (bound - bounds.machine[machine] - 2 * mean_duration, 2),
        (
            machine_ready[machine] - (next_operation.start + next_operation.duration)[:, None],
            2,
        ),
        (service_start[job, machine] - arrival, 2),
    )
    upcoming_features = jnp.where(
        upcoming_index[..., None] < machines, upcoming_features, 0
    ).reshape(padded_jobs, -1)
    context = jnp.stack(
        jnp.broadcast_arrays(legal, 1 - 4 / (legal.sum() + 2), remaining_fraction), 1
    )

    static_bound = jnp.maximum(instance.duration.sum(1).max(), mean_duration * jobs)
    bound_features = squash_intervals(
        mean_duration,
        (bound - static_bound - 4 * mean_duration, 8),
        (bound - current_time - 8 * mean_duration, 8),
        (bound - bounds.job.max(), 2),
        (bound - bounds.machine.max(), 2),
    )
    finish_times = (bounds.job, jobs), (bounds.machine, machines), (bounds.job + longest_wait, jobs)
    finish_features = squash_intervals(
        1.0, *((compute_soft_maxima((x - bound) / mean_duration, n), 2) for x, n in finish_times)
    )
    return Observation(
        jobs=jnp.hstack([context, next_features, upcoming_features], dtype=jnp.float32),
        shop=jnp.hstack(
            [remaining_fraction, bound_features, finish_features.ravel()], dtype=jnp.float32
        ),
    )


def squash_intervals(unit: Array | float, *intervals: tuple[Array, float]) -> Array:
    """Squash time intervals into (-2, 2) and stack them as [..., len(intervals)].

    Each of `intervals` is a pair `(time, scale)`. A time of `scale * unit` maps to 1.
    """
    times, scales = zip(*intervals, strict=True)
    time = jnp.stack(jnp.broadcast_arrays(*times), -1)
    return 2 * time / (jnp.array(scales) * unit + jnp.abs(time))


def _estimate_queued_work(head: Array, work: Array) -> Array:
    """Estimate the work of other jobs that reaches each machine before each job, [J, M].

    `head` holds arrival times in mean durations. A job that arrives at least 1 earlier counts
    fully.
    """

    def add_job_work(total: Array, other: tuple[Array, Array]) -> tuple[Array, None]:
        other_head, other_work = other
        return total + other_work * jnp.clip(0.5 + 0.5 * (head - other_head), 0, 1), None

    # Scan over jobs: a sum over [J, J, M] is several times slower on a CPU.
    return jax.lax.scan(add_job_work, -0.5 * work, (head, work.astype(head.dtype)), unroll=16)[0]


def compute_soft_maxima(x: Array, count: Array | int) -> Array:
    """Return the log-mean-exp of `x[:count]` at each temperature: between its mean and max."""
    if isinstance(count, int):
        x, is_real = x[:count], None
    else:
        is_real = jnp.arange(len(x)) < count
        x = jnp.where(is_real, x, -jnp.inf)
    return x.max() + _TEMPERATURES * jnp.log(
        jnp.exp((x - x.max()) / _TEMPERATURES[:, None]).mean(1, where=is_real)
    )
