"""Parsing of flexible job-shop instance files: format detection and the .fjs format."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np

from rlx_envs.flexible_jobshop.instance import AnyInstance, Instance, check_size
from rlx_envs.flexible_jobshop.table import parse_table
from rlx_envs.jobshop.instance import UNSUPPORTED_MESSAGE, check_total_duration
from rlx_envs.jobshop.parsing.columns import find_header
from rlx_envs.jobshop.parsing.constraints import check_notes
from rlx_envs.jobshop.parsing.rows import (
    NUMBER_PATTERN,
    SEPARATORS,
    Row,
    read_lines,
    split_lines,
    split_records,
)
from rlx_envs.jobshop.rules import NEVER

Operation = list[tuple[int, int]]
"""The `(machine, duration)` pair of each eligible machine."""


def read_instance(path: str | Path, strict: bool = True) -> AnyInstance:
    """Read a flexible job-shop instance from a .fjs file or a table.

    In a .fjs file, the first line is `jobs machines`. Each job has one line, which starts with its
    number of operations. Each operation is its number of eligible machines, followed by that many
    `machine duration` pairs. A table has a header, and a row per operation and eligible machine.

    Args:
        path: A UTF-8 text file.
        strict: Whether to apply a table's time constraints and reject unsupported ones, such as due
            dates. If False, both are logged and ignored.

    Returns:
        An `Instance` with `duration` [machines, jobs, operations] and `length` [jobs], or an
        `ExtendedInstance` that also has `constraints` if the file has time constraints.

    Raises:
        ValueError: The file is malformed. The message gives the line number.
    """
    lines = read_lines(path)
    try:
        return _parse_instance(lines, strict)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None


def _parse_instance(lines: list[str], strict: bool) -> AnyInstance:
    rows_by_separator = {separator: list(split_lines(lines, separator)) for separator in SEPARATORS}
    size_row, rows = _find_size_row(rows_by_separator)
    if found := find_header(rows_by_separator):
        header, separator = found
        records = list(split_records(lines, separator, header.line + 1))
        if size_row is None or not _is_fjs_size_row(size_row, records):
            return parse_table(header, records, strict)
    if size_row is None:
        raise Row(len(lines), []).make_error(
            "the file ends without a line `jobs machines` or a header "
            "`job,operation,machine,duration`"
        )
    return _parse_fjs(size_row, rows, strict)


def _find_size_row(rows_by_separator: dict[str | None, list[Row]]) -> tuple[Row | None, list[Row]]:
    """Return the first row with several numbers under any separator, and all rows split by it."""
    candidates = []
    for rows in reversed(rows_by_separator.values()):
        if size_row := next((row for row in rows if row.is_numeric and row.fields[1:]), None):
            candidates.append((size_row, rows))
    return min(candidates, key=lambda pair: pair[0].line) if candidates else (None, [])


def _is_fjs_size_row(row: Row, records: list[Row]) -> bool:
    """Return whether `row` starts a .fjs file, so that the line above `records` is only a title."""
    if len(row.fields) > 3:
        return False
    # A downtime row also has three numbers, but it has empty cells for the job and operation.
    return not any(record.line == row.line and len(record.cells) > 3 for record in records)


def _parse_fjs(size_row: Row, rows: list[Row], strict: bool) -> Instance:
    if len(size_row.fields) > 3:
        raise size_row.make_error(
            "expected `jobs machines` and an optional mean machine count, "
            f"got {len(size_row.fields)} numbers; {UNSUPPORTED_MESSAGE}"
        )
    # An optional third field, the mean number of machines per operation, is ignored.
    job_count, machines = map(size_row.parse_integer, size_row.fields[:2])
    body = [row for row in rows if row.line > size_row.line]
    check_notes(body, strict)
    job_rows = [row for row in body if any(map(NUMBER_PATTERN.fullmatch, row.fields[:1]))]
    if len(job_rows) < job_count:
        raise size_row.make_error(
            f"the file declares {job_count} jobs, but has {len(job_rows)} job lines"
        )
    if len(job_rows) > job_count:
        raise job_rows[job_count].make_error(
            f"unexpected data after the {job_count} jobs that line {size_row.line} declares: "
            f"correct that count, or delete the data; {UNSUPPORTED_MESSAGE}"
        )
    jobs = list(map(_parse_job, job_rows))
    with size_row.locate_errors():
        check_size(job_count, machines, max(map(len, jobs), default=0))

    base = int(all(machine for job in jobs for operation in job for machine, _ in operation))
    duration = np.full((machines, job_count, max(map(len, jobs))), NEVER, np.int32)
    total = 0
    for job_index, (row, job) in enumerate(zip(job_rows, jobs, strict=True)):
        for operation_index, operation in enumerate(job):
            total += max(time for _, time in operation)
            with row.locate_errors():
                check_total_duration(total)
            # In descending order, a machine that is listed twice keeps its shorter duration.
            for machine, time in sorted(operation, reverse=True):
                if machine - base >= machines:
                    last = base + machines - 1
                    raise row.make_error(f"machine must be from {base} to {last}, got {machine}")
                duration[machine - base, job_index, operation_index] = time
    return Instance(jnp.asarray(duration), jnp.array(list(map(len, jobs)), jnp.int32))


def _parse_job(row: Row) -> list[Operation]:
    operation_count, *numbers = row.parse_integers()
    job: list[Operation] = []
    offset = 0
    while len(job) < operation_count:
        if offset >= len(numbers) or (end := offset + 1 + 2 * numbers[offset]) > len(numbers):
            raise row.make_error(
                f"the line ends within operation {len(job) + 1} of {operation_count}"
            )
        if not numbers[offset]:
            raise row.make_error(f"operation {len(job) + 1} has no eligible machine")
        job.append(
            list(zip(numbers[offset + 1 : end : 2], numbers[offset + 2 : end : 2], strict=True))
        )
        offset = end
    if offset < len(numbers):
        raise row.make_error(
            f"{len(numbers) - offset} extra numbers after the job's {operation_count} operations; "
            f"{UNSUPPORTED_MESSAGE}"
        )
    return job
