"""Consistency checks of time constraints, and their conversion to each machine's windows."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import jax
import numpy as np

from rlx_envs.jobshop.time_constraints import NEVER, TimeConstraints


class Interval(NamedTuple):
    """The time from `start` to `end`, exclusive, in which `machine` is down or occupied."""

    machine: int
    start: int
    end: int
    source: str  # the location for error messages, such as `line 7` or `downtime[2]`


def build_time_constraints(
    release: np.ndarray,
    fixed: dict[tuple[int, int], Interval],
    downtime: Sequence[Interval],
    now: int,
    machines: int,
    operation_count: int,
) -> TimeConstraints | None:
    """Return the constraints, or None if there are none. Raise ValueError if they conflict.

    Args:
        release: The release time of each operation, [jobs, operations].
        fixed: The interval of each fixed operation, by job and operation index.
        downtime: The downtime intervals, which may overlap each other.
        now: The earliest start time of every operation that is not fixed.
        machines: The number of machines.
        operation_count: The number of operations in the instance.
    """
    for _, start, end, source in downtime:
        if end < start:
            raise ValueError(f"{source}: the downtime ends at {end}, before its start at {start}")
    downtime = [interval for interval in downtime if interval.end > interval.start]
    if not (release.any() or fixed or downtime or now):
        return None
    _check_fixed_operations(fixed, release, operation_count)
    fixed_start, fixed_machine = np.full(release.shape, -1), np.zeros(release.shape, int)
    for index, interval in fixed.items():
        fixed_start[index], fixed_machine[index] = interval.start, interval.machine

    occupied = [interval for interval in fixed.values() if interval.end > interval.start]
    machine_windows = []
    for machine in range(machines):
        operations, outages = (
            [x for x in xs if x.machine == machine] for xs in (occupied, downtime)
        )
        _check_overlaps(operations, outages)
        machine_windows.append(_find_windows(sorted(operations + outages), now))
    windows = np.full((machines, max(map(len, machine_windows)), 2), NEVER)
    for machine, found in enumerate(machine_windows):
        windows[machine, : len(found)] = found
    downtime_rows = np.reshape(sorted({interval[:3] for interval in downtime}), (-1, 3))
    arrays = release, fixed_start, fixed_machine, downtime_rows, now, *np.moveaxis(windows, -1, 0)
    return TimeConstraints(*(jax.device_put(np.array(array, np.int32)) for array in arrays))


def _check_fixed_operations(
    fixed: dict[tuple[int, int], Interval], release: np.ndarray, operation_count: int
) -> None:
    for (job, operation), (_, start, _, source) in fixed.items():
        prefix = f"{source}: fixed_start={start}"
        if start < release[job, operation]:
            raise ValueError(f"{prefix} is before release={release[job, operation]}")
        if operation == 0:
            continue
        # A free predecessor would have a deadline, which dispatching cannot guarantee to meet.
        if (previous := fixed.get((job, operation - 1))) is None:
            raise ValueError(
                f"{prefix} requires a fixed_start for the job's previous operation: "
                "fix that operation too, or use release instead"
            )
        if start < previous.end:
            raise ValueError(
                f"{prefix} is before the job's previous operation ({previous.source}) "
                f"ends at {previous.end}"
            )
    if len(fixed) == operation_count:
        raise ValueError(
            f"{list(fixed.values())[-1].source}: every operation has a fixed_start, so there is "
            "nothing to schedule: clear it for the operations that may move"
        )


def _check_overlaps(operations: list[Interval], downtime: list[Interval]) -> None:
    """Raise ValueError if one of a machine's fixed `operations` overlaps another or `downtime`."""
    for kind, pairs in (
        ("fixed operation", pairwise(sorted(operations))),
        ("downtime", product(downtime, operations)),
    ):
        for other, (_, start, end, source) in pairs:
            if start < other.end and other.start < end:
                raise ValueError(
                    f"{source}: the fixed operation from {start} to {end} overlaps the {kind} from "
                    f"{other.start} to {other.end} ({other.source}): change or clear fixed_start"
                )


def _find_windows(blocked: list[Interval], now: int) -> list[tuple[int, int]]:
    """Return the gaps from `now` on between the sorted intervals `blocked`."""
    windows, start = [], now
    for interval in blocked:
        if interval.start > start:
            windows.append((start, interval.start))
        start = max(start, interval.end)
    return [*windows, (start, NEVER)]
