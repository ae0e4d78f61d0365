"""Flexible job-shop instances: validation, size limits and random generation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx_envs.jobshop.instance import (
    MAX_JOBS,
    check_positive_integers,
)
from rlx_envs.jobshop.padding import JOB_COUNTS, MACHINE_COUNTS, pad_array, round_up_count
from rlx_envs.jobshop.rules import NEVER
from rlx_envs.jobshop.time_constraints import TimeConstraints, pad_time_constraints

MAX_CELLS = 1_000_000  # limit on machines × jobs × operations


class Instance(NamedTuple):
    """J jobs of up to O operations on M machines. Both arrays are int32."""

    duration: Array  # [M, J, O]; NEVER where the machine is not eligible for the operation
    length: Array  # number of operations of each job, [J]

    @property
    def constraints(self) -> None:
        return None

    @property
    def size(self) -> None:
        return None


class ExtendedInstance(NamedTuple):
    """An `Instance` with optional data. It is a separate type so that `Instance` stays a pair."""

    duration: Array
    length: Array
    constraints: TimeConstraints | None = None
    size: Array | None = None  # the numbers of jobs and machines without padding, int32 [2]


AnyInstance = Instance | ExtendedInstance


def get_size(instance: AnyInstance) -> tuple[Array | int, Array | int]:
    """Return the numbers of jobs and machines of `instance`, without padding."""
    size = instance.duration.shape[1::-1] if instance.size is None else instance.size
    return size[0], size[1]


def pad_instance(instance: AnyInstance) -> ExtendedInstance:
    """Return `instance` with its numbers of machines, jobs and operations rounded up."""
    counts = MACHINE_COUNTS, JOB_COUNTS, MACHINE_COUNTS
    machines, jobs, operations = map(round_up_count, instance.duration.shape, counts)
    return ExtendedInstance(
        pad_array(instance.duration, (machines, jobs, operations), NEVER),
        pad_array(instance.length, (jobs,), 0),
        pad_time_constraints(instance.constraints, jobs, operations, machines),
        jax.device_put(np.array(get_size(instance), np.int32)),
    )


def check_size(jobs: int, machines: int, operations: int) -> None:
    """Raise ValueError unless `jobs`, `machines` and `operations` are within the size limits."""
    check_positive_integers(jobs=jobs, machines=machines, operations=operations)
    if jobs > MAX_JOBS or jobs * machines * operations > MAX_CELLS:
        raise ValueError(
            f"jobs={jobs}, machines={machines} and operations={operations} exceed the limit of "
            f"{MAX_JOBS} jobs and of {MAX_CELLS:,} for their product"
        )


def sample_instance(key: Array, jobs: int, machines: int, operations: int) -> Instance:
    """Sample an instance of up to the given size, with random distribution parameters.

    Instances vary in the number of eligible machines per operation, in the machines' relative speed
    and demand, and in the lengths of the jobs.

    Args:
        key: A PRNG key.
        jobs: The maximum number of jobs.
        machines: The maximum number of machines.
        operations: The maximum number of operations per job.

    Returns:
        An `Instance` with `duration` [machines, jobs, operations] and `length` [jobs].
    """
    split_indices = [machines * jobs * operations, (machines + 1) * jobs * operations]
    split_indices += [split_indices[1] + machines, split_indices[1] + machines + jobs]
    # Draw once and take two 16-bit numbers per word, because resets dominate the rollout time.
    words = jax.random.bits(key, (split_indices[-1] + 10,), jnp.uint32)
    uniform = (jnp.stack([words >> 16, words & 0xFFFF]).astype(jnp.float32) + 0.5) / 2**16
    per_cell, per_operation, (demand, _), (shortening, rotation), (per_instance, _) = jnp.split(
        uniform, split_indices, axis=1
    )
    eligibility, speed = per_cell.reshape(2, machines, jobs, operations)
    selector, base_duration = per_operation.reshape(2, jobs, operations)

    def scale_to_count(fraction: Array, min_fraction: float, maximum: int) -> Array:
        return (
            jnp.ceil(maximum * (min_fraction + (1 - min_fraction) * fraction))
            .astype(jnp.int32)
            .clip(1, maximum)
        )

    machine_count = scale_to_count(per_instance[0], 0.3, machines)
    machine = jnp.arange(machines)[:, None, None]
    max_length = scale_to_count(per_instance[1], 0.4, operations)
    shortfall = (per_instance[2] < 0.5) * 0.4 * shortening
    length = jnp.ceil(max_length * (1 - shortfall)).astype(jnp.int32)
    length = jnp.where(jnp.arange(jobs) < scale_to_count(per_instance[3], 0.5, jobs), length, 0)

    # The primary machine is sampled by demand, or follows a random permutation for each job.
    weight = jnp.where(machine[:, 0, 0] < machine_count, jnp.exp(3 * per_instance[4] * demand), 0)
    by_demand = (weight.cumsum()[:, None, None] < selector * weight.sum()).sum(0)
    rank = (
        selector[:, :, None] > jnp.where(jnp.arange(operations) < max_length, selector, 1)[:, None]
    ).sum(-1)
    in_order = (rank + (rotation[:, None] * machine_count).astype(jnp.int32)) % machine_count
    primary_machine = jnp.where(
        per_instance[5] < 0.5, jnp.minimum(by_demand, machine_count - 1), in_order
    )
    # The mean number of further eligible machines per operation.
    extra_machines = 0.1 + (0.5 * machine_count - 0.1) * per_instance[6] ** 1.5
    eligible = (machine == primary_machine) | (
        (eligibility < extra_machines / jnp.maximum(machine_count - 1, 1))
        & (machine < machine_count)
    )

    speed_weight = jnp.where(per_instance[7] < 0.4, 0.0, jnp.minimum(1.6 * per_instance[8], 1))
    min_duration = jnp.where(per_instance[9] < 0.6, 1, 25)
    duration = min_duration + (100 - min_duration) * (
        speed_weight * speed + (1 - speed_weight) * base_duration
    )
    eligible &= jnp.arange(operations) < length[:, None]
    return Instance(jnp.where(eligible, duration.astype(jnp.int32), NEVER), length)
