"""Incremental schedule construction and a lower bound on the makespan.

In shapes, M is the number of machines, J the number of jobs, and O the maximum number of operations
per job.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rlx_envs.flexible_jobshop.instance import AnyInstance
from rlx_envs.jobshop.time_constraints import (
    NEVER,
    compute_preemptive_end,
    find_earliest_start,
    get_release_times,
)


class Schedule(NamedTuple):
    """A partial schedule."""

    instance: AnyInstance
    start: Array  # start time of each operation, or -1 if not dispatched, [J, O]
    machine: Array  # machine assigned to each operation, [J, O]
    progress: Array  # number of dispatched operations of each job, [J]
    job_free: Array  # end time of each job's last dispatched operation, [J]
    machine_free: Array  # end time of each machine's last operation that is not fixed, [M]
    shortest: Array  # minimum duration of each remaining operation, else 0, [J, O]
    bound_to: Array  # remaining work for which the machine is the only eligible one, [M]
    price: Array  # shadow price of each machine's time, float32 [M]; see `update_prices`

    @property
    def unfinished(self) -> Array:
        """Whether each job has an operation that is not dispatched, bool [J]."""
        return self.progress < self.instance.length

    @property
    def makespan(self) -> Array:
        """The latest end time of any dispatched operation."""
        return self.job_free.max()


class Assignments(NamedTuple):
    """Each job's next operation on each machine, [M, J]. `end` is NEVER if it is ineligible."""

    start: Array
    duration: Array
    end: Array

    @property
    def legal(self) -> Array:
        """Whether each assignment starts before the earliest end time, bool [M, J].

        These choices can generate every active schedule, and therefore an optimal one.
        """
        earliest_end = self.end.min()
        return (self.end < NEVER) & ((self.start < earliest_end) | (self.end == earliest_end))


def make_empty_schedule(instance: AnyInstance) -> Schedule:
    """Return the schedule of `instance` with only its fixed operations dispatched."""
    machines, jobs, operations = instance.duration.shape
    eligible = instance.duration < NEVER
    constraints, used = instance.constraints, eligible.any((1, 2))
    if constraints is not None:
        eligible &= constraints.fixed_start < 0
    schedule = Schedule(
        instance=instance,
        start=jnp.full((jobs, operations), -1, jnp.int32),
        machine=jnp.zeros((jobs, operations), jnp.int32),
        progress=jnp.zeros(jobs, jnp.int32),
        job_free=jnp.zeros(jobs, jnp.int32),
        machine_free=jnp.zeros(machines, jnp.int32),
        shortest=jnp.where(eligible.any(0), instance.duration.min(0), 0),
        bound_to=jnp.where(eligible & (eligible.sum(0) == 1), instance.duration, 0).sum(
            (1, 2), jnp.int32
        ),
        price=jnp.ones(machines, jnp.float32),
    )
    if constraints is None:
        return schedule
    fixed = constraints.fixed_start >= 0
    duration = jnp.take_along_axis(instance.duration, constraints.fixed_machine[None], 0)[0]
    return schedule._replace(
        start=constraints.fixed_start,
        machine=constraints.fixed_machine,
        progress=fixed.sum(1, jnp.int32),
        job_free=jnp.where(fixed, constraints.fixed_start + duration, 0).max(1),
        # Unused machines stay at 0, because the total-work bound sums over all machines.
        machine_free=constraints.now * used,
    )


def get_upcoming_durations(schedule: Schedule, offset: int) -> Array:
    """Return the durations [M, J] of each job's operation `progress + offset`, or NEVER."""
    duration, operation = schedule.instance.duration, schedule.progress + offset
    upcoming = duration.at[:, jnp.arange(len(operation)), operation].get(mode="clip")
    return jnp.where(operation < schedule.instance.length, upcoming, NEVER)


def get_assignments(schedule: Schedule) -> Assignments:
    """Return the start, duration and end of each job's next operation on each machine."""
    start = jnp.maximum(schedule.job_free, schedule.machine_free[:, None])
    duration = get_upcoming_durations(schedule, 0)
    if (constraints := schedule.instance.constraints) is not None:
        ready = jnp.maximum(start, get_release_times(constraints, schedule.progress))
        start = find_earliest_start(constraints, jnp.arange(len(start))[:, None], ready, duration)
    return Assignments(start, duration, jnp.minimum(start + duration, NEVER))


def dispatch_operation(schedule: Schedule, job: Array, machine: Array) -> Schedule:
    """Schedule the next operation of `job` on `machine` at its earliest start time."""
    assignments = get_assignments(schedule)
    start, duration, end = (field[machine, job] for field in assignments)
    machines, jobs, operations = schedule.instance.duration.shape
    is_job, is_machine = jnp.arange(jobs) == job, jnp.arange(machines) == machine
    is_operation = is_job[:, None] & (jnp.arange(operations) == schedule.progress[job])
    forced = (assignments.duration[:, job] < NEVER).sum() == 1
    return schedule._replace(
        start=jnp.where(is_operation, start, schedule.start),
        machine=jnp.where(is_operation, machine, schedule.machine),
        progress=schedule.progress + is_job,
        job_free=jnp.where(is_job, end, schedule.job_free),
        machine_free=jnp.where(is_machine, end, schedule.machine_free),
        shortest=jnp.where(is_operation, 0, schedule.shortest),
        bound_to=schedule.bound_to - duration * (is_machine & forced),
    )


def compute_job_bounds(schedule: Schedule) -> Array:
    """Return each job's end time, [J], if it never waits after its next operation."""
    assignments = get_assignments(schedule)
    end = assignments.end.min(0) + schedule.shortest.sum(1) - assignments.duration.min(0)
    return jnp.where(schedule.unfinished, end, schedule.job_free)


def compute_lower_bound(schedule: Schedule) -> Array:
    """Return the largest of the per-job, per-machine and total-work bounds on the makespan.

    The bound is exact for a complete schedule.
    """
    used = (schedule.instance.duration < NEVER).any((1, 2))
    constraints = schedule.instance.constraints
    machine_end = compute_preemptive_end(constraints, schedule.machine_free, schedule.bound_to)
    single_bound = jnp.maximum(compute_job_bounds(schedule).max(), machine_end.max())
    # Times are measured from `now`, so that a late origin causes no float32 rounding.
    origin = 0 if constraints is None else constraints.now
    busy_time = schedule.machine_free - origin * used
    work = busy_time.sum(dtype=jnp.float32) + schedule.shortest.sum()
    return jnp.maximum(single_bound, origin + jnp.floor(work / used.sum()))
