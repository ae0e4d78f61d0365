"""Observation features. Candidate features are invariant to the time unit and instance size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rlx_envs.flexible_jobshop.instance import get_size
from rlx_envs.flexible_jobshop.rules import (
    Schedule,
    compute_job_bounds,
    compute_lower_bound,
    get_assignments,
    get_upcoming_durations,
)
from rlx_envs.jobshop.features import compute_soft_maxima, squash_intervals
from rlx_envs.jobshop.time_constraints import NEVER, find_machine_ready_times

NUM_CANDIDATES = 3  # number of machines per job that get features


class Observation(NamedTuple):
    """Features of each job's best candidate machines, and global features for the critic."""

    candidates: Array  # float32 [NUM_CANDIDATES, J, 26]
    machines: Array  # the candidates' machine indices, or -1: int32 [NUM_CANDIDATES, J]
    shop: Array  # float32 [22]


def _compute_soft_assignment(duration: Array, price: Array) -> Array:
    """Return a distribution over machines, [M, ...], that favors low `duration * price`."""
    cost = (duration + 0.1) * jnp.expand_dims(price, range(1, duration.ndim))
    weight = jnp.where(duration < NEVER, (cost.min(0) / cost) ** 6, 0)
    return weight / jnp.maximum(weight.sum(0), 1)


def update_prices(schedule: Schedule) -> tuple[Schedule, Array]:
    """Return `schedule` with prices that balance the load better, and the expected load [M].

    Repeated at every step, this update approximates the dual solution of the load-balancing linear
    program.
    """
    duration = schedule.instance.duration
    work = jnp.where(
        schedule.start < 0, _compute_soft_assignment(duration, schedule.price) * duration, 0
    )
    load = work.sum((1, 2))
    finish = jnp.maximum(_get_machine_ready_times(schedule), _get_current_time(schedule)) + load
    mean_finish = (finish * load).sum() / jnp.maximum(load.sum(), 1e-3)
    excess = (finish - mean_finish) / jnp.maximum(load.max(), 1e-3)
    price = schedule.price * jnp.exp(0.3 * jnp.clip(excess, -1, 1))
    return schedule._replace(price=jnp.maximum(price / price.max(), 0.1) ** 0.98), load


def _get_machine_ready_times(schedule: Schedule) -> Array:
    """Return when each machine can next work, [M]."""
    if (constraints := schedule.instance.constraints) is None:
        return schedule.machine_free
    # Without the limit, a long outage of an avoidable machine would dominate every estimate.
    limit = compute_job_bounds(schedule).max()
    return jnp.minimum(find_machine_ready_times(constraints, schedule.machine_free), limit)


def _get_current_time(schedule: Schedule) -> Array:
    """Return the earliest start time of any next operation, or the makespan if there is none."""
    assignments = get_assignments(schedule)
    return jnp.where(assignments.end < NEVER, assignments.start, schedule.makespan).min()


def build_observation(schedule: Schedule, load: Array) -> Observation:
    """Return the observation of `schedule`. `load` is each machine's expected work, [M]."""
    assignments = get_assignments(schedule)
    instance = schedule.instance
    job_count, machine_count = get_size(instance)
    price, machine_ready = schedule.price[:, None], _get_machine_ready_times(schedule)
    legal, remaining = assignments.legal, instance.length - schedule.progress
    total_job_time = schedule.job_free.sum(dtype=jnp.float32)
    mean_duration = jnp.maximum(schedule.shortest.sum() + load.sum(), 1) / jnp.maximum(
        2 * remaining.sum(), 1
    )
    current_time = _get_current_time(schedule)
    bound = compute_lower_bound(schedule)
    job_end = compute_job_bounds(schedule)
    finish = jnp.maximum(machine_ready, current_time) + load
    estimate = jnp.maximum(job_end.max(), finish.max())
    best_end, shortest = assignments.end.min(0), assignments.duration.min(0)
    tail = jnp.where(schedule.unfinished, job_end - best_end, 0)
    cost = assignments.duration * price

    # The demand of other jobs for each machine, and the remaining work of those jobs.
    real_start = assignments.start
    if instance.size is not None:
        real_start = jnp.where(jnp.arange(len(price))[:, None] < machine_count, real_start, NEVER)
    demand = _compute_soft_assignment(
        jnp.where(assignments.end < NEVER, assignments.end - real_start.min(0), NEVER),
        schedule.price,
    )
    demand *= assignments.start < assignments.end.min() + mean_duration
    competition = demand.sum(1, keepdims=True) - demand
    competitor_tail = ((demand * tail).sum(1, keepdims=True) - demand * tail) / (competition + 0.3)
    forced_demand = demand * ((assignments.end < NEVER).sum(0) == 1)

    # The likely machine of each job's following operation, and the expected wait there.
    next_duration = get_upcoming_durations(schedule, 1)
    next_assignment = _compute_soft_assignment(next_duration, schedule.price)
    inflow = (next_assignment * (best_end < assignments.end.min() + mean_duration)).sum(
        1, keepdims=True
    )
    queue = machine_ready + (demand * jnp.minimum(assignments.duration, 99 * mean_duration)).sum(1)
    has_successor = remaining > 1
    next_wait = jnp.where(
        has_successor, jnp.where(next_duration < NEVER, queue[:, None], NEVER).min(0) - best_end, 0
    )
    next_slack = (next_assignment * (estimate - finish[:, None])).sum(0)

    rank, chosen = jnp.where(legal, assignments.end - current_time + 0.5 * cost, jnp.inf), []
    for _ in range(NUM_CANDIDATES):
        chosen.append(jnp.where(rank.min(0) < jnp.inf, rank.argmin(0), -1))
        rank = jnp.where(jnp.arange(len(rank))[:, None] == chosen[-1], jnp.inf, rank)
    machines = jnp.stack(chosen).astype(jnp.int32)

    def gather_candidates(x: Array) -> Array:
        """Gather `x`, [M, J] or [M, 1], at the candidate machines: [NUM_CANDIDATES, J]."""
        return jnp.take_along_axis(x, machines, 0, mode="clip")

    start, duration, end = map(gather_candidates, assignments)
    slack = estimate - gather_candidates(finish[:, None])
    features = squash_intervals(
        mean_duration,
        (start - current_time, 0.5),
        (start - jnp.maximum(gather_candidates(machine_ready[:, None]), current_time), 0.5),
        (start - schedule.job_free, 2),
        (duration - mean_duration, 0.7),
        (duration - shortest, 0.4),
        (end - best_end, 0.5),
        (gather_candidates(cost) - cost.min(0), 0.3),
        (tail - tail.sum() / jnp.maximum(schedule.unfinished.sum(), 1), 2),
        (tail - 2 * mean_duration, 3),
        (estimate - end - tail - mean_duration, 2),
        (job_end.max() - job_end - mean_duration, 2),
        (slack - mean_duration, 1.5),
        (
            estimate
            - end
            - gather_candidates(load[:, None])
            + duration
            * gather_candidates(_compute_soft_assignment(assignments.duration, schedule.price)),
            1,
        ),
        (
            estimate
            - gather_candidates((machine_ready + schedule.bound_to)[:, None])
            - 2 * mean_duration,
            3,
        ),
        (job_end.max() - finish.max(), 2),
        (gather_candidates(competitor_tail) - tail, 2),
        (next_wait, 1.5),
        (next_slack - mean_duration, 2),
        (jnp.where(has_successor, next_duration.min(0), 0) - mean_duration, 1),
        (mean_duration * (gather_candidates(competition) - 0.5), 1),
        (mean_duration * gather_candidates(forced_demand.sum(1, keepdims=True) - forced_demand), 1),
        (mean_duration * gather_candidates(inflow), 1),
        (mean_duration * ((assignments.end < NEVER).sum(0) - 2), 1.5),
        (mean_duration * (gather_candidates(price) - 0.7), 0.3),
        (mean_duration * (remaining - 3), 3),
        (estimate - current_time - 5 * mean_duration, 5),
    )
    horizon = jnp.maximum(bound, 1)
    finish_features = (
        compute_soft_maxima((x - bound) / mean_duration, count)
        for x, count in (
            (job_end, job_count),
            (finish, machine_count),
            (job_end + next_wait.clip(0), job_count),
        )
    )
    global_features = [
        squash_intervals(
            mean_duration,
            (estimate - bound, 1),
            (bound - current_time - 5 * mean_duration, 5),
            (bound - job_end.max(), 2),
        ),
        squash_intervals(1.0, *((x, 2) for x in finish_features)).ravel() * mean_duration / 50,
        jnp.array([estimate - bound, estimate - current_time, schedule.makespan - current_time])
        / jnp.array([50, 400, 50]),
        jnp.array(
            [
                mean_duration / 50,
                remaining.sum() / 50,
                schedule.unfinished.sum() / 8,
                (load > 0).sum() / 5,
            ]
        ),
        jnp.array(
            [
                total_job_time / horizon / 8,
                current_time / horizon,
                (assignments.end < NEVER).sum() / 30,
            ]
        ),
    ]
    candidates = jnp.where(machines[..., None] >= 0, features, 0).astype(jnp.float32)
    return Observation(candidates, machines, jnp.hstack(global_features, dtype=jnp.float32))
