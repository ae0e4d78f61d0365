"""Conversion of a dict of arrays to a job-shop instance, and its time constraints."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from rlx_envs.jobshop.constraint_validation import Interval, build_time_constraints
from rlx_envs.jobshop.instance import (
    MAX_TOTAL_DURATION,
    AnyInstance,
    ExtendedInstance,
    Instance,
    check_size,
    check_total_duration,
)
from rlx_envs.jobshop.time_constraints import TimeConstraints

CONSTRAINT_KEYS = ("release", "fixed_start", "downtime", "now")


def from_arrays(source: object) -> AnyInstance:
    """Return the instance with the arrays of `source`. Raise ValueError if they are invalid."""
    if isinstance(source, ExtendedInstance):
        return source
    fields = get_fields(source, Instance._fields, CONSTRAINT_KEYS)
    machine, duration = fields["machine"], fields["duration"]
    if machine.ndim != 2 or machine.shape != duration.shape:
        raise ValueError(
            "machine and duration must both have the shape [jobs, machines], "
            f"got {machine.shape} and {duration.shape}"
        )
    check_size(*machine.shape)
    machine = convert_to_integers("machine", machine, machine.shape[1] - 1)
    duration = convert_to_integers("duration", duration, MAX_TOTAL_DURATION)
    check_total_duration(duration.sum())
    constraints = convert_time_constraints(
        fields, machine, duration, np.ones(machine.shape, bool), machine.shape[1], duration.sum()
    )
    instance = Instance(jnp.asarray(machine, jnp.int32), jnp.asarray(duration, jnp.int32))
    return instance if constraints is None else ExtendedInstance(*instance, constraints)


def convert_time_constraints(
    fields: Mapping[str, np.ndarray],
    machine: np.ndarray,
    duration: np.ndarray,
    exists: np.ndarray,
    machines: int,
    total_duration: int,
) -> TimeConstraints | None:
    """Return the constraints in `fields`, or None. Raise ValueError if they are invalid.

    `machine` and `duration` apply to each operation if it is fixed, and `exists` is False beyond
    the end of a job. All three are [jobs, operations].
    """
    max_time = MAX_TOTAL_DURATION - int(total_duration)
    release = fields.get("release", np.zeros(exists.shape))
    check_shape("release", release, exists.shape[:1], exists.shape)
    release = convert_to_integers("release", release, max_time).reshape(len(exists), -1)

    start = convert_optional_integers(fields, "fixed_start", exists.shape, max_time)
    fixed = {}
    for job, operation in np.argwhere(start >= 0).tolist():
        index, source = (job, operation), f"operation [{job}, {operation}]"
        if not exists[index]:
            raise ValueError(f"{source} has a fixed_start, but is beyond length[{job}]")
        fixed[index] = Interval(
            machine[index], start[index], start[index] + duration[index], source
        )

    rows = fields.get("downtime", np.zeros(0))
    if rows.size and rows.shape[1:] != (3,):
        raise ValueError(f"downtime must have rows (machine, from, until), got shape {rows.shape}")
    rows = rows.reshape(-1, 3)
    convert_to_integers("downtime", rows[:, :1], machines - 1)
    times = convert_to_integers("downtime", rows * [0, 1, 1], max_time)
    downtime = [
        Interval(int(rows[index, 0]), down_from, down_until, f"downtime[{index}]")
        for index, (_, down_from, down_until) in enumerate(times.tolist())
    ]

    check_shape("now", now := fields.get("now", np.zeros(())), ())
    return build_time_constraints(
        release * exists,
        fixed,
        downtime,
        int(convert_to_integers("now", now, max_time)),
        machines,
        int(exists.sum()),
    )


def get_fields(
    source: object, names: Sequence[str], optional_names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return the arrays of `source`, a dict or named tuple with the fields `names`."""
    fields = source._asdict() if hasattr(source, "_asdict") else source
    expected = f"instance must be a file path or have the arrays {' and '.join(names)}"
    if not isinstance(fields, Mapping):
        raise ValueError(f"{expected}, but got a {type(source).__name__}")
    if missing := [name for name in names if name not in fields]:
        raise ValueError(f"{expected}, but {missing[0]!r} is missing from {list(fields)}")
    if extra := [name for name in fields if name not in (*names, *optional_names)]:
        raise ValueError(
            f"{expected}, but also has {extra[0]!r}: the optional keys are "
            f"{', '.join(optional_names)}; due dates and setup times are not supported"
        )
    return {name: _convert_to_floats(name, value) for name, value in fields.items()}


def _convert_to_floats(name: str, value: ArrayLike) -> np.ndarray:
    try:
        if not np.iscomplexobj(value):
            return np.asarray(value, float)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"{name} must be a rectangular array of real numbers, got {value!r:.60}")


def check_shape(name: str, array: np.ndarray, *shapes: tuple[int, ...]) -> None:
    """Raise ValueError unless `array` has one of `shapes`."""
    if array.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have the shape {expected}, got {array.shape}")


def convert_to_integers(name: str, array: np.ndarray, maximum: int) -> np.ndarray:
    """Return `array` as int64. Raise ValueError unless it holds integers from 0 to `maximum`."""
    valid = (array >= 0) & (array <= maximum) & (array == np.floor(array))
    if not valid.all():
        index = np.unravel_index(valid.argmin(), array.shape)
        raise ValueError(
            f"{name}{list(map(int, index)) or ''} is {array[index]:.12g}, "
            f"but must be an integer from 0 to {maximum:,}"
        )
    return array.astype(np.int64)


def convert_optional_integers(
    fields: Mapping[str, np.ndarray], name: str, shape: tuple[int, ...], maximum: int
) -> np.ndarray:
    """Return `fields[name]` as integers up to `maximum`, with -1 for a missing value or NaN."""
    array = fields.get(name, np.full(shape, -1))
    check_shape(name, array, shape)
    missing = (array == -1) | np.isnan(array)
    return np.where(missing, -1, convert_to_integers(name, np.where(missing, 0, array), maximum))
