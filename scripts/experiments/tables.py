"""Printing of Markdown tables. Each row is flushed, so partial results are visible."""

from collections.abc import Iterable, Sequence
from statistics import median


def print_row(*cells: object) -> None:
    """Print `cells` as one table row."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str) -> None:
    """Print the column `names` and the separator row."""
    print_row(*names)
    print_row(*["---"] * len(names))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `header` and `rows`, followed by a blank line."""
    print_header(*header)
    for row in rows:
        print_row(*row)
    print()


def format_range(values: Sequence[float], digits: int = 1) -> str:
    """Return the median of `values`, with their range if there are several."""
    if not values:
        return ""
    low, middle, high = (
        f"{value:,.{digits}f}".replace("inf", "never")
        for value in (min(values), median(values), max(values))
    )
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle
