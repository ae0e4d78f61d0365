"""Detection of a table's header, and of the meaning of its columns."""

import re
from collections import defaultdict

from rlx_envs.jobshop.parsing.constraints import is_constraint_name, report_unsupported_data
from rlx_envs.jobshop.parsing.rows import NUMBER_PATTERN, Row, quote_excerpt

_HEADING_PATTERNS = {
    "job": r"jobs?|j|(work|production)?order|part|product|lot",
    "operation": r"operations?|op|oper|o|step|task|stage|position|pos"
    r"|(op|operation)?(seq|sequence)|(op|operation|step)order",
    "machine": r"machines?|m|mach|mc|resource|(work)?station|workcent(er|re)",
    "duration": r"durations?|dur|d|p|pt|length|minutes|hours|processing"
    r"|(processing|process|proc|run|op|operation)?times?",
}
CONSTRAINT_PATTERNS = {
    "release": r"(release|arrival|ready|earlieststart)(date|time|at)?",
    "fixed_start": r"fixedstart(time)?",
    "down_from": r"down(time)?(from|start)",
    "down_until": r"down(time)?(until|to|end)",
    "now": r"now",
}
_UNIT_PATTERN = r"(in)?(s|secs?|seconds|mins?|minutes|h|hrs?|hours)"
_SUFFIX_PATTERN = rf"id|no|nr|num|number|index|idx|name|{_UNIT_PATTERN}"
# Columns that may contain digits but do not constrain the schedule.
_INFORMATIONAL_PATTERN = (
    r"|row|line|unnamed[0-9]*|(end|finish|completion)(time)?|notes?|comments?|remarks?|label"
    r"|(job|part|product|operation|op|machine)?(description|desc)|customer|client|cost|price"
)
_ZERO_PATTERN = re.compile(r"0*([.,]0*)?|-")
_NUMBER_OR_DATE_PATTERN = re.compile(r"[-+.]?[0-9]")


def find_header(rows_by_separator: dict[str | None, list[Row]]) -> tuple[Row, str | None] | None:
    """Return the header row and the separator of the table, or None if there is no header."""
    candidates = []
    for separator, rows in rows_by_separator.items():
        body: list[Row] = []  # candidate operation rows below `row`, in reverse order
        for row in reversed(rows):
            if is_header(row):
                # numpy.savetxt writes the header as a comment. An uncommented header has priority.
                first_cell = row.cells[0]
                is_comment = first_cell.startswith("# ") or (first_cell == "#" and not separator)
                header = Row(row.line, row.cells[is_comment and separator is None :])
                # Prose also splits on whitespace, so the first data row must match in length.
                if separator or (body and len(body[-1].cells) == len(header.cells)):
                    candidates.append(((not is_comment, len(body), row.line), (header, separator)))
            elif len(row.cells) > 2 and any(map(NUMBER_PATTERN.fullmatch, row.cells)):
                body.append(row)
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def is_header(row: Row) -> bool:
    if len(row.cells) < 3 or any(map(NUMBER_PATTERN.fullmatch, row.cells)):
        return False
    return sum(bool(_find_matching_columns(row, column)) for column in _HEADING_PATTERNS) >= 3


def _find_matching_columns(
    header: Row, column: str, headings: str | None = None, suffixes: str = _SUFFIX_PATTERN
) -> list[int]:
    """Return the indices of `header` cells that name `column`, ignoring case and units."""
    pattern = re.compile(f"({headings or _HEADING_PATTERNS[column]})({suffixes})?")
    names = (re.sub(r"[(\[].*|[\W_]", "", cell.lower()) for cell in header.cells)
    return [index for index, name in enumerate(names) if pattern.fullmatch(name)]


def resolve_columns(header: Row, with_constraints: bool) -> dict[str, int]:
    """Return the index of each column. Raise ValueError if one is missing or ambiguous."""
    columns: dict[str, int] = {}
    for column in _HEADING_PATTERNS:
        # The canonical name has priority over synonyms, and `job id` over `job name`.
        matches = _find_matching_columns(header, column, headings=column)
        matches = matches or _find_matching_columns(header, column)
        # If another column identifies the job, `order` is the operation's index in the job.
        if column == "operation" and not matches:
            matches = _find_matching_columns(header, column, "order")
            matches = [index for index in matches if index != columns["job"]]
        matches = [i for i in matches if "name" not in header.cells[i].lower()] or matches
        if len(matches) > 1:
            first, second = (quote_excerpt(header.cells[index]) for index in matches[:2])
            raise header.make_error(
                f"both {first} and {second} match the {column} column: rename or delete one"
            )
        if matches:
            columns[column] = matches[0]
        elif column != "operation":
            names = quote_excerpt(", ".join(header.cells))
            raise header.make_error(
                f"the header {names} has no {column} column: name one `{column}`"
            )
    for column, headings in CONSTRAINT_PATTERNS.items() if with_constraints else ():
        # Only a unit may follow: `release number` is not a time. A second match remains unused,
        # so `check_unused_columns` reports it.
        matches = _find_matching_columns(header, column, column.replace("_", ""), _UNIT_PATTERN)
        if matches := matches or _find_matching_columns(header, column, headings, _UNIT_PATTERN):
            columns[column] = matches[0]
    unused = [
        cell for index, cell in enumerate(header.cells) if cell and index not in columns.values()
    ]
    if "operation" not in columns and unused:
        raise header.make_error(
            f"no column is named `operation`, and {quote_excerpt(unused[0])} may define the "
            "operation order: rename that column, or keep only job, machine and duration to use "
            "the row order"
        )
    return columns


def check_unused_columns(
    header: Row, rows: list[Row], columns: dict[str, int], strict: bool
) -> None:
    """Report each column outside `columns` that may constrain the schedule.

    A column is reported if its heading names a constraint, or if its heading is unknown and its
    cells contain numbers or dates.
    """
    known = {
        index for column in _HEADING_PATTERNS for index in _find_matching_columns(header, column)
    }
    known.update(_find_matching_columns(header, "", _INFORMATIONAL_PATTERN))
    # A blank heading is accepted only for the first column, where pandas writes its index.
    known -= {index for index, cell in enumerate(header.cells) if index and not cell.strip()}
    # If another column is the duration, `d` is a due date.
    known.difference_update(_find_matching_columns(header, "", "d"))
    # Without an end column, a start column may contain release dates.
    if _find_matching_columns(header, "", "(end|finish)(time)?"):
        known.update(_find_matching_columns(header, "", "start(time)?"))
    values: dict[int, list[str]] = defaultdict(list)
    for row in rows:
        for index, cell in enumerate(row.cells):
            if not _ZERO_PATTERN.fullmatch(cell):
                values[index].append(cell)
    for index in sorted(values.keys() - columns.values()):
        heading = header.cells[index]
        numeric = any(map(_NUMBER_OR_DATE_PATTERN.match, values[index]))
        if is_constraint_name(heading) or (numeric and index not in known):
            report_unsupported_data(
                header, f"the column {quote_excerpt(heading)}", "delete it", strict
            )
