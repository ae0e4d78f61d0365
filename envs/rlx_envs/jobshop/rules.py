"""Incremental schedule construction and lower bounds on the makespan.

In shapes, J is the number of jobs, and M is the number of machines and of operations per job.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rlx_envs.jobshop.instance import AnyInstance, get_size
from rlx_envs.jobshop.time_constraints import NEVER as NEVER
from rlx_envs.jobshop.time_constraints import (
    compute_preemptive_end,
    find_earliest_start,
    get_release_times,
)


class Schedule(NamedTuple):
    """A partial schedule. Every field is int32."""

    instance: AnyInstance
    start: Array  # start time of each operation, or -1 if not dispatched, [J, M]
    progress: Array  # number of dispatched operations of each job, [J]
    job_free: Array  # end time of each job's last dispatched operation, [J]
    machine_free: Array  # end time of each machine's last operation that is not fixed, [M]
    work: Array  # remaining processing time of each job on each machine, [J, M]
    onward: Array  # a job's processing time from its first visit to each machine on, [J, M]
    tail: Array  # a job's processing time after its last visit to each machine, [J, M]

    @property
    def unfinished(self) -> Array:
        """Whether each job has an operation that is not dispatched, bool [J]."""
        jobs, machines = get_size(self.instance)
        if self.instance.size is None:
            return self.progress < machines
        return (self.progress < machines) & (jnp.arange(len(self.progress)) < jobs)

    @property
    def makespan(self) -> Array:
        """The latest end time of any dispatched operation."""
        return self.job_free.max()


class Operations(NamedTuple):
    """The next operation of each job, [J]. For a finished job, its duration is 0."""

    machine: Array
    duration: Array
    start: Array  # earliest start time


class Bounds(NamedTuple):
    """Lower bounds that hold for every completion of a schedule."""

    head: Array  # arrival time of each job at each machine it still needs, else NEVER, [J, M]
    resume: Array  # next start time of each machine, [M]
    job: Array  # makespan if the job never waits again, [J]
    machine: Array  # makespan if the machine is never idle after `resume`, [M]

    @property
    def makespan(self) -> Array:
        """The largest of the job and machine bounds."""
        return jnp.maximum(self.job.max(), self.machine.max())


def make_empty_schedule(instance: AnyInstance) -> Schedule:
    """Return the schedule of `instance` with only its fixed operations dispatched."""
    jobs, machines = instance.machine.shape
    visits = instance.machine[:, :, None] == jnp.arange(machines)
    duration = instance.duration[:, :, None]
    onward = duration[:, ::-1].cumsum(1)[:, ::-1]
    schedule = Schedule(
        instance=instance,
        start=jnp.full((jobs, machines), -1, jnp.int32),
        progress=jnp.zeros(jobs, jnp.int32),
        job_free=jnp.zeros(jobs, jnp.int32),
        machine_free=jnp.zeros(machines, jnp.int32),
        work=jnp.where(visits, duration, 0).sum(1, jnp.int32),
        onward=jnp.where(visits, onward, 0).max(1),
        tail=jnp.where(visits, onward - duration, NEVER).min(1),
    )
    if (constraints := instance.constraints) is None:
        return schedule
    fixed = constraints.fixed_start >= 0
    return schedule._replace(
        start=constraints.fixed_start,
        progress=fixed.sum(1, jnp.int32),
        job_free=jnp.where(fixed, constraints.fixed_start + instance.duration, 0).max(1),
        # The windows exclude fixed operations, so others can still be placed before them.
        machine_free=jnp.full(machines, constraints.now),
        work=jnp.where(visits & ~fixed[:, :, None], duration, 0).sum(1, jnp.int32),
    )


def get_next_operations(schedule: Schedule) -> Operations:
    """Return the machine, duration and earliest start time of each job's next operation."""
    _, machines = get_size(schedule.instance)
    index = jnp.arange(len(schedule.progress)), jnp.minimum(schedule.progress, machines - 1)
    machine, duration = schedule.instance.machine[index], schedule.instance.duration[index]
    machine_free = jnp.where(schedule.unfinished, schedule.machine_free[machine], 0)
    duration, start = duration * schedule.unfinished, jnp.maximum(schedule.job_free, machine_free)
    if (constraints := schedule.instance.constraints) is not None:
        release = get_release_times(constraints, schedule.progress) * schedule.unfinished
        start = find_earliest_start(constraints, machine, jnp.maximum(start, release), duration)
    return Operations(machine, duration, start)


def find_legal_jobs(schedule: Schedule) -> Array:
    """Return the Giffler-Thompson conflict set, bool [J].

    Take the next operation with the earliest end time. A job is legal if its next operation can
    start on the same machine before that time. These choices generate exactly the active schedules,
    which include an optimal one.
    """
    machine, duration, start = get_next_operations(schedule)
    end = jnp.where(schedule.unfinished, start + duration, NEVER)
    earliest = end.argmin()
    overlaps = (start < end[earliest]) | (jnp.arange(len(end)) == earliest)  # duration may be 0
    return schedule.unfinished & (machine == machine[earliest]) & overlaps


def dispatch_operation(schedule: Schedule, job: Array) -> Schedule:
    """Schedule the next operation of the unfinished `job` at its earliest start time."""
    machine, duration, start = (field[job] for field in get_next_operations(schedule))
    jobs, machines = schedule.start.shape
    is_job, columns = jnp.arange(jobs) == job, jnp.arange(machines)
    is_operation = is_job[:, None] & (columns == schedule.progress[job])
    return schedule._replace(
        start=jnp.where(is_operation, start, schedule.start),
        progress=schedule.progress + is_job,
        job_free=jnp.where(is_job, start + duration, schedule.job_free),
        machine_free=jnp.where(columns == machine, start + duration, schedule.machine_free),
        work=schedule.work - duration * (is_job[:, None] & (columns == machine)),
    )


def compute_lower_bounds(schedule: Schedule) -> Bounds:
    """Return per-job and per-machine makespan bounds, which are exact for a complete schedule."""
    start, remaining_work = get_next_operations(schedule).start, schedule.work.sum(1)
    needed, load = schedule.work > 0, schedule.work.sum(0)
    arrival = start[:, None] + jnp.maximum(remaining_work[:, None] - schedule.onward, 0)
    head = jnp.where(needed, jnp.maximum(arrival, schedule.machine_free), NEVER)
    resume = jnp.where(load > 0, head.min(0), schedule.machine_free)
    tail = jnp.where(load > 0, jnp.where(needed, schedule.tail, NEVER).min(0), 0)
    machine_end = compute_preemptive_end(schedule.instance.constraints, resume, load)
    return Bounds(head, resume, start + remaining_work, machine_end + tail)
