"""Release dates, fixed operations and machine downtime, as both job shops apply them.

In shapes, J is the number of jobs, O the number of operations per job, and M the number of
machines. A window is an interval in which a machine has neither downtime nor a fixed operation.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rlx_envs.jobshop.padding import INTERVAL_COUNTS, pad_array, round_up_count

NEVER = 2**29  # larger than any valid time; 3 * NEVER still fits in an int32


class TimeConstraints(NamedTuple):
    """Restrictions on start times. Every field is int32, and intervals exclude their end."""

    release: Array  # earliest start time of each operation, [J, O]
    fixed_start: Array  # -1 if not fixed; the fixed operations are a prefix of each job, [J, O]
    fixed_machine: Array  # 0 if not fixed, [J, O]
    downtime: Array  # rows (machine, start, end), padded with zeros, [intervals, 3]
    now: Array  # earliest start time of every operation that is not fixed, []
    window_start: Array  # in ascending order, padded with NEVER, [M, windows]
    window_end: Array  # NEVER for the last window and for padding, [M, windows]


def get_release_times(constraints: TimeConstraints, progress: Array) -> Array:
    """Return the release time of each job's operation `progress`, [J]."""
    return constraints.release.at[jnp.arange(len(progress)), progress].get(mode="clip")


def find_earliest_start(
    constraints: TimeConstraints, machine: Array, ready: Array, duration: Array | int
) -> Array:
    """Return the first time from `ready` at which `duration` fits in a window of `machine`.

    The arguments are broadcast. A duration of 0, or of NEVER for an ineligible machine, occupies no
    window and gives `ready`.
    """
    start = jnp.maximum(ready[..., None], constraints.window_start[machine])
    fits = start + jnp.expand_dims(duration, -1) <= constraints.window_end[machine]
    needs_window = (duration > 0) & (duration < NEVER)
    return jnp.where(needs_window, jnp.where(fits, start, NEVER).min(-1), ready)


def find_machine_ready_times(constraints: TimeConstraints | None, machine_free: Array) -> Array:
    """Return the first time from `machine_free` at which each machine is available, [M]."""
    if constraints is None:
        return machine_free
    return find_earliest_start(constraints, jnp.arange(len(machine_free)), machine_free, 1)


def compute_preemptive_end(constraints: TimeConstraints | None, start: Array, load: Array) -> Array:
    """Return when each machine would finish `load` from `start` if preemption were allowed, [M]."""
    if constraints is None:
        return start + load
    window_start = jnp.maximum(constraints.window_start, start[:, None])
    capacity = jnp.maximum(constraints.window_end - window_start, 0).cumsum(1, jnp.int32)
    surplus = capacity - load[:, None]
    end = jnp.where(surplus >= 0, constraints.window_end - surplus, NEVER).min(1)
    return jnp.where(load > 0, end, start)


def pad_time_constraints(
    constraints: TimeConstraints | None, jobs: int, operations: int, machines: int
) -> TimeConstraints | None:
    """Return `constraints` padded to the given sizes, with the interval counts rounded up."""
    if constraints is None:
        return None
    # One count for both arrays gives fewer combinations of shapes, and so fewer programs.
    intervals = max(constraints.window_start.shape[1], -(-len(constraints.downtime) // machines))
    intervals = round_up_count(intervals, INTERVAL_COUNTS)
    always_available = [0] + [NEVER] * (intervals - 1)
    return TimeConstraints(
        release=pad_array(constraints.release, (jobs, operations), 0),
        fixed_start=pad_array(constraints.fixed_start, (jobs, operations), -1),
        fixed_machine=pad_array(constraints.fixed_machine, (jobs, operations), 0),
        downtime=pad_array(constraints.downtime, (machines * intervals, 3), 0),
        now=constraints.now,
        window_start=pad_array(constraints.window_start, (machines, intervals), always_available),
        window_end=pad_array(constraints.window_end, (machines, intervals), NEVER),
    )
