"""Conversion of a table to job-shop routes, in which every operation has one machine."""

from collections import Counter
from typing import NamedTuple

from rlx_envs.jobshop.parsing.rows import Row, quote_excerpt
from rlx_envs.jobshop.parsing.table import Label, Table, index_machines


class Operation(NamedTuple):
    """A parsed operation and the row that contains its duration."""

    machine: int
    duration: int
    row: Row


def parse_routes(table: Table) -> tuple[list[list[Operation]], dict[Label, int]]:
    """Return the operations of each job, and the index of each machine label."""
    routes = [[row for (row,) in job] for job in table.jobs]
    machine_by_line = {
        row.line: table.parse_label(row, "machine") for route in routes for row in route
    }
    operation_count = max(len(set(machine_by_line.values())), *map(len, routes))
    if len(shortest := min(routes, key=len)) < operation_count:
        cause = f"another job has {operation_count}"
        if all(len(route) < operation_count for route in routes):  # often a misspelled machine name
            rarest = min(
                machine_by_line.values(), key=Counter(machine_by_line.values()).__getitem__
            )
            shortest = next(
                route for route in routes if rarest in (machine_by_line[r.line] for r in route)
            )
            row = next(row for row in shortest if machine_by_line[row.line] == rarest)
            name = quote_excerpt(table.get_cell(row, "machine"))
            cause = f"{name} on line {row.line} brings the machine count to {operation_count}"
        job_name = quote_excerpt(table.get_cell(shortest[-1], "job"))
        raise shortest[-1].make_error(
            f"job {job_name} has {len(shortest)} operations, "
            f"but {cause}: give each job {operation_count} operations, "
            "with a duration of 0 where it skips a machine"
        )
    machine_indices = index_machines(
        set(machine_by_line.values()),
        operation_count,
        default_base=int(not table.is_zero_based),
    )
    jobs = [
        [
            Operation(machine_indices[machine_by_line[row.line]], table.parse_duration(row), row)
            for row in route
        ]
        for route in routes
    ]
    return jobs, machine_indices
