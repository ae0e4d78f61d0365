"""Conversion of a dict of arrays to a flexible job-shop instance."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from rlx_envs.flexible_jobshop.instance import AnyInstance, ExtendedInstance, Instance, check_size
from rlx_envs.jobshop.arrays import (
    CONSTRAINT_KEYS,
    convert_optional_integers,
    convert_time_constraints,
    convert_to_integers,
    get_fields,
)
from rlx_envs.jobshop.instance import check_total_duration
from rlx_envs.jobshop.time_constraints import NEVER


def from_arrays(source: object) -> AnyInstance:
    """Return the instance with the arrays of `source`. Raise ValueError if they are invalid."""
    if isinstance(source, ExtendedInstance):
        return source
    fields = get_fields(source, Instance._fields, (*CONSTRAINT_KEYS, "fixed_machine"))
    duration, length = fields["duration"], fields["length"]
    if duration.ndim != 3 or length.shape != duration.shape[1:2]:
        raise ValueError(
            "duration must have the shape [machines, jobs, operations], and length [jobs], "
            f"got {duration.shape} and {length.shape}"
        )
    machines, jobs, operations = duration.shape
    check_size(jobs, machines, operations)
    if isinstance(source, Mapping):
        duration = np.where((duration == -1) | (duration == np.inf), NEVER, duration)
        if ((duration == 0).any(0) & ((duration > 0) & (duration < NEVER)).any(0)).any():
            raise ValueError(
                "duration has both 0 and a positive value for one operation, which is ambiguous: "
                "0 means zero processing time; use -1 for an ineligible machine"
            )
    duration = convert_to_integers("duration", duration, np.iinfo(np.int32).max)
    length = convert_to_integers("length", length, operations)
    if not length.any():
        raise ValueError("length is 0 for every job, expected at least one operation")
    exists = np.arange(operations) < length[:, None]
    eligible = (duration < NEVER) & exists
    if len(unassignable := np.argwhere(exists & ~eligible.any(0))):
        job, operation = unassignable[0]
        raise ValueError(
            f"duration[:, {job}, {operation}] allows no machine, but length[{job}] is {length[job]}"
        )
    check_total_duration(total := np.where(eligible, duration, 0).max(0).sum())
    machine = _get_fixed_machines(fields, eligible)
    fixed_duration = np.take_along_axis(duration, machine[None], 0)[0]
    constraints = convert_time_constraints(fields, machine, fixed_duration, exists, machines, total)
    instance = Instance(
        jnp.asarray(np.where(eligible, duration, NEVER), jnp.int32), jnp.asarray(length, jnp.int32)
    )
    return instance if constraints is None else ExtendedInstance(*instance, constraints)


def _get_fixed_machines(fields: Mapping[str, np.ndarray], eligible: np.ndarray) -> np.ndarray:
    """Return the machine of each fixed operation, and 0 for the others, [jobs, operations]."""
    shape = eligible.shape[1:]
    machine = convert_optional_integers(fields, "fixed_machine", shape, len(eligible) - 1)
    fixed = convert_optional_integers(fields, "fixed_start", shape, NEVER) >= 0
    for job, operation in np.argwhere((fixed | (machine >= 0)) & eligible.any(0)).tolist():
        index, source = (job, operation), f"operation [{job}, {operation}]"
        if not fixed[index] or machine[index] < 0:
            raise ValueError(f"{source} needs both fixed_start and fixed_machine, or -1 in both")
        if not eligible[machine[index], job, operation]:
            raise ValueError(f"{source} cannot run on fixed_machine={machine[index]}")
    return np.maximum(machine, 0)
