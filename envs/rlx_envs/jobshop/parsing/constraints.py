"""Detection of constraints that the job shops do not model, such as due dates."""

import logging
import re
from collections.abc import Iterable

from rlx_envs.jobshop.instance import UNSUPPORTED_MESSAGE
from rlx_envs.jobshop.parsing.rows import NUMBER_PATTERN, Row, quote_excerpt

_CONSTRAINT_PATTERN = re.compile(
    r"releas|arriv|deadline|earliest|latest|change.?over|\bset.?up|predecessor|preceden|successor"
    r"|\b(due|ready|avail|depend|alternat|priorit|transport|downtime|maintenance)"
    r"|\b(fixed|frozen|locked|pinned)\b"
)


def is_constraint_name(text: str) -> bool:
    """Return whether `text` names a constraint, as `ReleaseDate` or `time (set-up)` do."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", text).lower()
    return bool(_CONSTRAINT_PATTERN.search(words))


def report_unsupported_data(row: Row, description: str, remedy: str, strict: bool) -> None:
    """Raise ValueError for unsupported data in `row` if `strict`; otherwise log a warning."""
    if strict:
        raise row.make_error(
            f"{description} would have no effect, because {UNSUPPORTED_MESSAGE}: {remedy}, or set "
            "strict_instance=False to ignore all constraints in the file"
        )
    logging.getLogger("rlx").warning(
        "ignoring %s on line %d, because strict_instance=False", description, row.line
    )


def check_notes(rows: Iterable[Row], strict: bool) -> None:
    """Report each note in `rows` that states a constraint, such as `Release of job 2: 100`."""
    for row in rows:
        text = " ".join(row.fields)
        if any(map(NUMBER_PATTERN.fullmatch, row.fields)) and is_constraint_name(text):
            report_unsupported_data(row, quote_excerpt(text), "comment it out with #", strict)
