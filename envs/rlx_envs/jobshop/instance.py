"""Job-shop instances: validation, size limits and random generation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.jobshop.padding import JOB_COUNTS, MACHINE_COUNTS, pad_array, round_up_count
from rlx_envs.jobshop.time_constraints import TimeConstraints, pad_time_constraints

MAX_JOBS = 300
MAX_OPERATIONS = 10_000
MAX_TOTAL_DURATION = 2**24  # float32 represents every integer up to this, so returns are exact
UNSUPPORTED_MESSAGE = (
    "due dates, setup times and other constraints are not supported, except in the table columns "
    "release, fixed_start, down_from, down_until and now"
)


class Instance(NamedTuple):
    """The machine and duration of each job's operations, in order: int32 [jobs, machines] each."""

    machine: Array
    duration: Array

    @property
    def constraints(self) -> None:
        return None

    @property
    def size(self) -> None:
        return None


class ExtendedInstance(NamedTuple):
    """An `Instance` with optional data. It is a separate type so that `Instance` stays a pair."""

    machine: Array
    duration: Array
    constraints: TimeConstraints | None = None
    size: Array | None = None  # the numbers of jobs and machines without padding, int32 [2]


AnyInstance = Instance | ExtendedInstance


def get_size(instance: AnyInstance) -> tuple[Array | int, Array | int]:
    """Return the numbers of jobs and machines of `instance`, without padding."""
    size = instance.machine.shape if instance.size is None else instance.size
    return size[0], size[1]


def pad_instance(instance: AnyInstance) -> ExtendedInstance:
    """Return `instance` with its numbers of jobs and machines rounded up."""
    jobs, machines = instance.machine.shape
    shape = round_up_count(jobs, JOB_COUNTS), round_up_count(machines, MACHINE_COUNTS)
    return ExtendedInstance(
        # A real job's added operations use the added machines, so no real machine's bound changes.
        pad_array(instance.machine, shape, np.arange(shape[1])),
        pad_array(instance.duration, shape, 0),
        pad_time_constraints(instance.constraints, *shape, shape[1]),
        jax.device_put(np.array(get_size(instance), np.int32)),
    )


def check_positive_integers(**counts: int) -> None:
    """Raise ValueError unless each keyword argument is an integer of at least 1."""
    for name, count in counts.items():
        if not isinstance(count, int) or isinstance(count, bool) or count < 1:
            raise ValueError(f"{name} must be an integer of at least 1, got {count!r}")


def check_total_duration(total: int) -> None:
    """Raise ValueError if `total`, a sum of durations, exceeds `MAX_TOTAL_DURATION`."""
    if total > MAX_TOTAL_DURATION:
        raise ValueError(
            f"the sum of durations must be at most {MAX_TOTAL_DURATION:,}, got at least {total:,}: "
            "use a larger time unit"
        )


def check_size(jobs: int, machines: int) -> None:
    """Raise ValueError unless `jobs` and `machines` are within the size limits."""
    check_positive_integers(jobs=jobs, machines=machines)
    if jobs > MAX_JOBS or jobs * machines > MAX_OPERATIONS:
        raise ValueError(
            f"jobs={jobs} and machines={machines} exceed the limit of "
            f"{MAX_JOBS} jobs and {MAX_OPERATIONS:,} operations"
        )


def sample_instance(key: Array, jobs: int, machines: int) -> Instance:
    """Sample an instance from Taillard's distribution.

    Each job visits every machine once, in random order. Durations are uniform from 1 to 99.

    Args:
        key: A PRNG key.
        jobs: The number of jobs.
        machines: The number of machines.

    Returns:
        An `Instance` with int32 arrays of shape [jobs, machines].
    """
    sort_keys, fractions = jax.random.uniform(key, (2, jobs, machines), jnp.float32)
    return Instance(sort_keys.argsort(-1).astype(jnp.int32), (1 + 99 * fractions).astype(jnp.int32))
