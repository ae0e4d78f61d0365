"""Parsing of a table's release dates, fixed operations and downtime."""

from collections.abc import Mapping

import numpy as np

from rlx_envs.jobshop.constraint_validation import Interval, build_time_constraints
from rlx_envs.jobshop.instance import MAX_TOTAL_DURATION
from rlx_envs.jobshop.parsing.rows import Row, quote_excerpt
from rlx_envs.jobshop.parsing.table import Label, Table
from rlx_envs.jobshop.time_constraints import TimeConstraints


def parse_time_constraints(
    table: Table, machine_indices: Mapping[Label, int], machines: int, total_duration: int
) -> TimeConstraints | None:
    """Return the constraints in `table`, or None. Raise ValueError if they are contradictory."""
    max_time = MAX_TOTAL_DURATION - total_duration

    def parse_time(row: Row, column: str) -> int | None:
        if not (cell := table.get_optional_cell(row, column)):
            return None
        try:
            time = row.parse_integer(cell)
        except ValueError as error:
            heading = quote_excerpt(table.header.cells[table.columns[column]])
            raise ValueError(f"{error} (in the column {heading})") from None
        if time > max_time:
            raise row.make_error(
                f"{column} must be at most {max_time:,}, got {time:,}: "
                "use a larger time unit or a later origin"
            )
        return time

    def parse_common_time(rows: list[Row], column: str) -> int:
        """Return the value of the nonempty cells of `column`, which must agree, or 0."""
        times = [(row, time) for row in rows if (time := parse_time(row, column)) is not None]
        for row, time in times:
            if time != times[0][1]:
                raise row.make_error(
                    f"{column}={time} contradicts {column}={times[0][1]} on line {times[0][0].line}"
                )
        return times[0][1] if times else 0

    def make_interval(row: Row, start: int, end: int) -> Interval:
        if (label := table.parse_label(row, "machine")) not in machine_indices:
            name = quote_excerpt(table.get_cell(row, "machine"))
            raise row.make_error(f"no operation uses the machine {name}: correct its name")
        return Interval(machine_indices[label], start, end, f"line {row.line}")

    release = np.zeros((len(table.jobs), max(map(len, table.jobs))), int)
    fixed: dict[tuple[int, int], Interval] = {}
    for job, operations in enumerate(table.jobs):
        for operation, rows in enumerate(operations):
            release[job, operation] = parse_common_time(rows, "release")
            for row in rows:
                if (start := parse_time(row, "fixed_start")) is None:
                    continue
                if other := fixed.get((job, operation)):
                    raise row.make_error(
                        f"the operation also has a fixed_start on {other.source}: "
                        "keep it only in the row of the machine that runs the operation"
                    )
                fixed[job, operation] = make_interval(row, start, start + table.parse_duration(row))

    downtime = []
    for row in table.rows:
        start, end = parse_time(row, "down_from"), parse_time(row, "down_until")
        if start is not None and end is not None:
            downtime.append(make_interval(row, start, end))
        elif start or end:
            raise row.make_error("downtime needs both down_from and down_until")
        elif not table.get_optional_cell(row, "job") and table.get_optional_cell(row, "machine"):
            raise row.make_error("a machine without a job needs down_from and down_until")
    now = parse_common_time(table.rows, "now")
    return build_time_constraints(
        release, fixed, downtime, now, machines, sum(map(len, table.jobs))
    )
