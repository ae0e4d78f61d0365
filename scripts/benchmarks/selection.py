"""Selection of benchmark cases by the names on the command line."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

Case = TypeVar("Case")


def select_by_name(cases: Mapping[str, Case], names: Sequence[str]) -> dict[str, Case]:
    """Return the entries of `cases` that `names` lists, or all entries if `names` is empty."""
    if unknown_names := [name for name in names if name not in cases]:
        raise SystemExit(f"unknown name {unknown_names[0]!r}: expected one of {', '.join(cases)}")
    return {name: cases[name] for name in names or cases}
