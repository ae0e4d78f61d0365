"""Layout detection and parsing for job-shop instance files."""

import re
from itertools import chain
from pathlib import Path

import jax
import numpy as np

from rlx_envs.jobshop.instance import (
    UNSUPPORTED_MESSAGE,
    AnyInstance,
    ExtendedInstance,
    Instance,
    check_size,
    check_total_duration,
)
from rlx_envs.jobshop.parsing.columns import find_header
from rlx_envs.jobshop.parsing.constraint_columns import parse_time_constraints
from rlx_envs.jobshop.parsing.constraints import check_notes
from rlx_envs.jobshop.parsing.routes import Operation, parse_routes
from rlx_envs.jobshop.parsing.rows import (
    NUMBER_PATTERN,
    SEPARATORS,
    Row,
    quote_excerpt,
    read_lines,
    split_lines,
    split_records,
)
from rlx_envs.jobshop.parsing.table import Table, read_table

_TIMES_LABEL = re.compile(r"(processing )?times? ?:?|durations? ?:?", re.IGNORECASE)
_MACHINES_LABEL = re.compile(r"machines?( order| sequence)? ?:?", re.IGNORECASE)


def read_instance(path: str | Path, strict: bool = True) -> AnyInstance:
    """Read a job-shop instance from a file.

    The layout may be `machine duration` pairs, Taillard's two matrices, or a table of operations.
    Cells may be separated by whitespace, commas, semicolons or tabs. Blank lines, `#` comments and
    titles are skipped.

    Args:
        path: A UTF-8 text or CSV file.
        strict: Whether to apply a table's time constraints and reject unsupported ones, such as due
            dates. If False, both are logged and ignored.

    Returns:
        An `Instance` with int32 arrays of shape [jobs, machines], or an `ExtendedInstance` that
        also has `constraints` if the file has time constraints.

    Raises:
        ValueError: The file is malformed or ambiguous. The message gives the line number.
    """
    lines = read_lines(path)
    try:
        return _parse_instance(lines, strict)
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None


def _convert_table(table: Table) -> AnyInstance:
    jobs, machine_indices = parse_routes(table)
    instance = _convert_jobs(jobs)
    total_duration = sum(operation.duration for job in jobs for operation in job)
    constraints = parse_time_constraints(table, machine_indices, len(jobs[0]), total_duration)
    return instance if constraints is None else ExtendedInstance(*instance, constraints)


def _convert_jobs(jobs: list[list[Operation]]) -> Instance:
    _check_limits(jobs)
    pairs = np.array([[(op.machine, op.duration) for op in job] for job in jobs], np.int32)
    return Instance(jax.device_put(pairs[..., 0]), jax.device_put(pairs[..., 1]))


def _parse_instance(lines: list[str], strict: bool) -> AnyInstance:
    """Parse `lines` with the layout and separator implied by their size row or header row."""
    whitespace_rows = list(split_lines(lines, None))
    # Every line above a whitespace-separated size row is a title, even if it looks like CSV.
    numeric_rows = (
        row
        for row in whitespace_rows
        if row.is_numeric and not re.search("[,eE]", "".join(row.fields))
    )
    first_row = next(numeric_rows, None)
    if first_row and len(first_row.fields) == 2:
        return _convert_jobs(_parse_sized_layout(first_row, whitespace_rows, strict))

    rows_by_separator = {separator: list(split_lines(lines, separator)) for separator in SEPARATORS}
    if found := find_header(rows_by_separator):
        header, separator = found
        records = list(split_records(lines, separator, header.line + 1))
        return _convert_table(read_table(header, records, strict, allow_alternatives=False))

    size_candidates = [
        (row, rows)
        for rows in rows_by_separator.values()
        for row in rows
        if row.is_numeric and len(row.fields) > 1
    ]
    if not size_candidates:
        raise (whitespace_rows[-1] if whitespace_rows else Row(1, [])).make_error(
            "the file ends without a line `jobs machines` or a header "
            "`job,operation,machine,duration`: add one, and save the file as UTF-8 text or CSV"
        )
    size_row, rows = min(size_candidates, key=lambda found: (found[0].line, -len(found[0].fields)))
    return _convert_jobs(_parse_sized_layout(size_row, rows, strict))


def _parse_sized_layout(size_row: Row, rows: list[Row], strict: bool) -> list[list[Operation]]:
    """Parse the rows below `size_row` as `machine duration` pairs or as two matrices."""
    body = [row for row in rows if row.line > size_row.line]
    check_notes(body, strict)
    data_rows = [row for row in body if _is_data_row(row)]
    label_lines = [
        row.line
        for label in (_TIMES_LABEL, _MACHINES_LABEL)
        for row in [row for row in body if label.fullmatch(" ".join(row.fields))][:1]
    ]
    jobs, machines, *seeds_and_bounds = size_row.parse_integers()
    lengths = [len(row.fields) for row in data_rows[:jobs]]
    has_matrices = lengths.count(machines) > lengths.count(2 * machines)
    if seeds_and_bounds and not (
        len(label_lines) == 2 or (has_matrices and len(seeds_and_bounds) == 4)
    ):
        title_lines = [row.line for row in rows if row.line < size_row.line and row.fields]
        raise size_row.make_error(
            f"expected the 2 numbers `jobs machines`, got {len(size_row.fields)}"
            + (f" (line {title_lines[-1]} was parsed as a title)" if title_lines else "")
            + ": start with the size, or with a header `job,operation,machine,duration`"
        )
    with size_row.locate_errors():
        check_size(jobs, machines)
    if len(label_lines) == 2:
        upper_rows = [row for row in data_rows if row.line < max(label_lines)]
        lower_rows = data_rows[len(upper_rows) :]
        if label_lines[0] < label_lines[1]:
            return _parse_taillard_matrices(size_row, upper_rows, lower_rows)
        return _parse_taillard_matrices(size_row, lower_rows, upper_rows)

    if not has_matrices:
        expected = f"{machines} `machine duration` pairs ({2 * machines} numbers)"
        pairs = _parse_matrix(size_row, data_rows, 2 * machines, "jobs", expected)
        routes = _to_zero_based(data_rows, [job[::2] for job in pairs], machines, default_base=0)
        return _make_operations(routes, [job[1::2] for job in pairs], data_rows)

    time_rows, machine_rows = data_rows[:jobs], data_rows[jobs:]
    if machine_rows and _are_permutations(time_rows) and not _are_permutations(machine_rows[:jobs]):
        raise time_rows[0].make_error(
            f"{quote_excerpt(' '.join(time_rows[0].fields))} looks like machine numbers, "
            "expected durations: write `Times` and `Machines` above the two matrices"
        )
    return _parse_taillard_matrices(size_row, time_rows, machine_rows)


def _parse_taillard_matrices(
    size_row: Row, time_rows: list[Row], machine_rows: list[Row]
) -> list[list[Operation]]:
    machines = size_row.parse_integers()[1]
    durations = _parse_matrix(size_row, time_rows, machines, "rows of times", f"{machines} times")
    routes = _parse_matrix(
        size_row, machine_rows, machines, "rows of machines", f"{machines} machines"
    )
    return _make_operations(
        _to_zero_based(machine_rows, routes, machines, default_base=1), durations, time_rows
    )


def _is_data_row(row: Row) -> bool:
    """Return whether `row` holds data, not a ruler, a label or a note such as `Optimum: 55`."""
    number_count = sum(bool(NUMBER_PATTERN.fullmatch(field)) for field in row.fields)
    return number_count > 1 or bool(row.fields and re.match(r"[-+]?[0-9]", row.fields[0]))


def _parse_matrix(
    size_row: Row, rows: list[Row], width: int, row_description: str, expected: str
) -> list[list[int]]:
    """Return `rows` as a [jobs, `width`] matrix. Raise ValueError if they have another shape."""
    jobs, matrix = size_row.parse_integers()[0], []
    for row in rows[:jobs]:
        matrix.append(row.parse_integers())
        if len(row.fields) != width:
            raise row.make_error(f"expected {expected} per job, got {len(row.fields)}")
    remedy = f"correct the size on line {size_row.line}"
    if len(rows) < jobs:
        raise (rows[-1] if rows else size_row).make_error(
            f"the file ends after {len(rows)} of its {jobs} {row_description}: "
            f"add the missing rows, or {remedy}"
        )
    extra_rows = rows[jobs:]
    for row in extra_rows[:-1]:
        if row.is_numeric and len(row.fields) == len(size_row.fields):
            raise row.make_error(
                f"a second instance starts with {quote_excerpt(' '.join(row.fields))}: "
                f"save each instance in a separate file; {UNSUPPORTED_MESSAGE}"
            )
    if extra_rows:
        raise extra_rows[0].make_error(
            f"unexpected data {quote_excerpt(' '.join(extra_rows[0].fields))} after {jobs} "
            f"{row_description}: {remedy}, or comment it out with #; {UNSUPPORTED_MESSAGE}"
        )
    return matrix


def _are_permutations(rows: list[Row]) -> bool:
    return all(sorted(row.parse_integers()) == list(range(1, len(row.fields) + 1)) for row in rows)


def _to_zero_based(
    rows: list[Row], routes: list[list[int]], machines: int, default_base: int
) -> list[list[int]]:
    """Return `routes` with zero-based machine indices.

    The numbering starts at `default_base`, unless only the other base (0 or 1) fits every machine.
    """
    base = default_base
    low, high = min(map(min, routes)), max(map(max, routes))
    if (low == 0 and high < machines) or (low > 0 and high == machines):
        base = min(low, 1)
    for row, job in zip(rows, routes, strict=False):
        for machine in job:
            if not base <= machine < base + machines:
                raise row.make_error(
                    f"machine must be from {base} to {base + machines - 1}, got {machine}"
                )
    return [[machine - base for machine in job] for job in routes]


def _make_operations(
    routes: list[list[int]], times: list[list[int]], rows: list[Row]
) -> list[list[Operation]]:
    return [
        [Operation(*pair, row) for pair in zip(machines, durations, strict=True)]
        for machines, durations, row in zip(routes, times, rows, strict=False)
    ]


def _check_limits(jobs: list[list[Operation]]) -> None:
    """Raise ValueError, with a line number, if `jobs` exceed the size or duration limits."""
    with jobs[-1][-1].row.locate_errors():
        check_size(len(jobs), len(jobs[0]))
    total = 0
    for operation in chain.from_iterable(jobs):
        total += operation.duration
        with operation.row.locate_errors():
            check_total_duration(total)
