"""Parsing of flexible job shops stored as a table with one row per operation and machine."""

from itertools import chain

import jax
import numpy as np

from rlx_envs.flexible_jobshop.instance import AnyInstance, ExtendedInstance, Instance, check_size
from rlx_envs.jobshop.instance import check_total_duration
from rlx_envs.jobshop.parsing.constraint_columns import parse_time_constraints
from rlx_envs.jobshop.parsing.rows import Row
from rlx_envs.jobshop.parsing.table import Label, Table, index_machines, read_table
from rlx_envs.jobshop.time_constraints import NEVER

_MAX_MACHINE_INDEX = 99  # larger integer labels are names, such as cost center numbers


def parse_table(header: Row, rows: list[Row], strict: bool) -> AnyInstance:
    """Return the instance in the `rows` below `header`."""
    table = read_table(header, rows, strict, allow_alternatives=True)
    machine_indices = _index_machines(table)
    shape = len(machine_indices), len(table.jobs), max(map(len, table.jobs))
    with table.rows[-1].locate_errors():
        check_size(shape[1], shape[0], shape[2])
    duration, total = np.full(shape, NEVER, np.int32), 0
    for job, operations in enumerate(table.jobs):
        for operation, alternatives in enumerate(operations):
            times = list(map(table.parse_duration, alternatives))
            total += max(times)
            with alternatives[times.index(max(times))].locate_errors():
                check_total_duration(total)
            if min(times) == 0 < max(times):
                raise alternatives[times.index(0)].make_error(
                    "duration=0 is ambiguous, because the operation takes time on another machine: "
                    "delete the row if this machine is not eligible"
                )
            for row, time in zip(alternatives, times, strict=True):
                duration[machine_indices[table.parse_label(row, "machine")], job, operation] = time
    length = np.array(list(map(len, table.jobs)), np.int32)
    instance = Instance(jax.device_put(duration), jax.device_put(length))
    constraints = parse_time_constraints(table, machine_indices, shape[0], total)
    return instance if constraints is None else ExtendedInstance(*instance, constraints)


def _index_machines(table: Table) -> dict[Label, int]:
    rows = chain.from_iterable(chain.from_iterable(table.jobs))
    labels = {table.parse_label(row, "machine") for row in rows}
    numbers = [label[1] for label in labels if label[::2] == ("", "")]
    machines = len(labels)
    # A table that rlx wrote keeps its machine indices, even if a machine is unused.
    if table.is_zero_based and len(numbers) == machines:
        highest = max(map(int, numbers))
        machines = highest + 1 if highest <= _MAX_MACHINE_INDEX else machines
    return index_machines(labels, machines, default_base=int(not table.is_zero_based))
