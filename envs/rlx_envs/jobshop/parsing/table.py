"""Grouping of a table's rows into jobs and operations, for both job shops."""

import re
from typing import NamedTuple
from unicodedata import normalize

from rlx_envs.jobshop.parsing.columns import (
    CONSTRAINT_PATTERNS,
    check_unused_columns,
    is_header,
    resolve_columns,
)
from rlx_envs.jobshop.parsing.rows import NUMBER_PATTERN, Row, quote_excerpt

_TOTAL_PATTERN = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)

# A natural sort key of alternating strings and integers, so that J2 sorts before J10.
Label = tuple[str | int, ...]


class Table(NamedTuple):
    """A table with a header."""

    header: Row
    columns: dict[str, int]  # the index of each column, by its canonical name
    rows: list[Row]  # every data row, including those with only downtime or `now`
    jobs: list[list[list[Row]]]  # by job and operation, a row for each eligible machine

    @property
    def is_zero_based(self) -> bool:
        """Whether a job is labeled 0, which suggests that machines are numbered from 0."""
        return any(self.parse_label(job[0][0], "job") == _parse_label("0") for job in self.jobs)

    def get_optional_cell(self, row: Row, column: str) -> str:
        """Return the cell, or an empty string if it is missing or a constraint's `-`."""
        index = self.columns.get(column, len(row.cells))
        cell = row.cells[index] if index < len(row.cells) else ""
        return "" if cell == "-" and column in CONSTRAINT_PATTERNS else cell

    def get_cell(self, row: Row, column: str) -> str:
        if not (cell := self.get_optional_cell(row, column)):
            raise row.make_error(f"the {column} cell is empty: enter a value, or delete the row")
        return cell

    def parse_label(self, row: Row, column: str) -> Label:
        return _parse_label(self.get_cell(row, column))

    def parse_duration(self, row: Row) -> int:
        return row.parse_integer(self.get_cell(row, "duration"))


def read_table(header: Row, rows: list[Row], strict: bool, allow_alternatives: bool) -> Table:
    """Return the table with its jobs and operations in label order.

    Unless `strict`, the constraint columns are ignored with a warning. With `allow_alternatives`,
    an operation may have a row for each of several machines.
    """
    table = Table(header, resolve_columns(header, with_constraints=strict), [], [])
    table = table._replace(rows=_select_data_rows(table, rows))
    check_unused_columns(header, table.rows, table.columns, strict)
    jobs: dict[Label, dict[Label, dict[Label, Row]]] = {}

    def quote_cell(row: Row, column: str) -> str:
        return quote_excerpt(table.get_cell(row, column))

    for row in table.rows:
        if not _is_operation_row(table, row):
            continue
        job = jobs.setdefault(table.parse_label(row, "job"), {})
        has_label = "operation" in table.columns
        operation = table.parse_label(row, "operation") if has_label else ("", row.line, "")
        machine = table.parse_label(row, "machine") if allow_alternatives else ()
        if duplicate := job.get(operation, {}).get(machine):
            raise row.make_error(
                f"operation {quote_cell(row, 'operation')} of job {quote_cell(row, 'job')} "
                f"duplicates line {duplicate.line}: keep one row per operation"
                f"{' and machine,' if allow_alternatives else ''} and one instance per file"
            )
        if job and operation[::2] != (first_label := next(iter(job)))[::2]:
            first_row = next(iter(job[first_label].values()))
            raise row.make_error(
                f"the order of operations {quote_cell(first_row, 'operation')} and "
                f"{quote_cell(row, 'operation')} is ambiguous: number the operations"
            )
        job.setdefault(operation, {})[machine] = row
    if not jobs:
        raise header.make_error("the table has no operations below its header")
    return table._replace(
        jobs=[
            [list(job[operation].values()) for operation in sorted(job)]
            for _, job in sorted(jobs.items())
        ]
    )


def _is_operation_row(table: Table, row: Row) -> bool:
    """Return False if `row` has only a machine's downtime or `now`."""
    filled = {column for column in table.columns if table.get_optional_cell(row, column)}
    constraints = {"down_from", "down_until", "now"}
    return not (filled & constraints and filled <= {"machine", *constraints})


def _select_data_rows(table: Table, rows: list[Row]) -> list[Row]:
    """Return `rows` without comments, rulers, notes and a final totals row."""
    header, selected = table.header, []
    for row in rows:
        words = [cell for cell in row.cells if re.search(r"\w", cell)]
        has_time = any(table.get_optional_cell(row, x)[:1].isdigit() for x in CONSTRAINT_PATTERNS)
        if (len(words) < 2 and not has_time) or re.match(r"#(\s|#|$)", row.cells[0]):
            continue
        if is_header(row):
            raise row.make_error(
                "a second table starts here: keep one instance and one header per file"
            )
        if len(row.cells) > len(header.cells):
            raise row.make_error(
                f"{quote_excerpt(row.cells[-1])} is outside the {len(header.cells)} columns of the "
                "header: name its column, or quote the cell that contains a separator"
            )
        selected.append(row)
    if selected and _TOTAL_PATTERN.fullmatch(next(filter(None, selected[-1].cells))):
        selected.pop()
    hash_rows = [row for row in selected if row.cells[0].startswith("#")]
    if 0 < len(hash_rows) < len(selected):
        raise hash_rows[0].make_error(
            f"{quote_excerpt(hash_rows[0].cells[0])} may be a name or a comment: "
            "delete the #, or put a space after it for a comment"
        )
    return selected


def _parse_label(text: str) -> Label:
    if NUMBER_PATTERN.fullmatch(text):
        text = re.sub(r"[.,]0*$", "", text)
    parts = re.split(r"([0-9]{1,18})", " ".join(normalize("NFKC", text).casefold().split()))
    return tuple(int(part) if index % 2 else part for index, part in enumerate(parts))


def index_machines(labels: set[Label], machines: int, default_base: int) -> dict[Label, int]:
    """Map `labels` to machine indices.

    Integer labels keep their offset from `default_base` or the other base (0 or 1), so an unused
    machine keeps its index. Other labels are indexed in sorted order.
    """
    for base in (default_base, 1 - default_base):
        indices = {_parse_label(str(base + machine)): machine for machine in range(machines)}
        if labels <= indices.keys():
            return indices
    return {label: machine for machine, label in enumerate(sorted(labels))}
