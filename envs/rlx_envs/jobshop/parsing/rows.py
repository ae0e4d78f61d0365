"""Splitting of text files and spreadsheet exports into rows, and parsing of their integers."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

MAX_CHARACTERS = 1_000_000
MAX_LINES = 50_000
SEPARATORS = ("\t", ";", ",", "|", None)  # None means any run of whitespace

NUMBER_PATTERN = re.compile(r"[-+]?[0-9]+([.,][0-9]*)?([eE][-+]?[0-9]{1,2})?")
_CONTENT_PATTERN = re.compile(r"[^\s,;|]")
_THOUSANDS_PATTERN = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")


class Row(NamedTuple):
    """The cells of the record that starts on `line`, without trailing empty cells."""

    line: int
    cells: list[str]

    @property
    def fields(self) -> list[str]:
        """The whitespace-separated tokens of the cells, up to a `#` comment."""
        return " ".join(self.cells).partition("#")[0].split()

    @property
    def is_numeric(self) -> bool:
        """Whether the row has fields and all of them are numbers."""
        return bool(self.fields) and all(map(NUMBER_PATTERN.fullmatch, self.fields))

    def parse_integers(self) -> list[int]:
        return [self.parse_integer(field) for field in self.fields]

    def parse_integer(self, text: str) -> int:
        """Parse `text` as a non-negative integer, which may be written as 5, 5.0, 5,0 or 5e0."""
        if _THOUSANDS_PATTERN.fullmatch(text):
            raise self.make_error(
                f"{text!r} is ambiguous, because its separator may mark thousands or decimals: "
                "write an integer with digits only"
            )
        hint, text = "", re.sub(r"(?<=[0-9])\s(?=[0-9]{3}\b)", "", text)  # as in 1 300
        if (
            NUMBER_PATTERN.fullmatch(text)
            and 0 <= (value := Decimal(text.replace(",", "."))) < 10**18
        ):
            if value == int(value):
                return int(value)
            hint = ": round it, or use a smaller time unit"
        raise self.make_error(f"expected an integer of at least 0, got {quote_excerpt(text)}{hint}")

    def make_error(self, message: str) -> ValueError:
        return ValueError(f"line {self.line}: {message}")

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Prefix this row's line number to any ValueError raised in the `with` block."""
        try:
            yield
        except ValueError as error:
            raise self.make_error(str(error)) from None


def quote_excerpt(text: str) -> str:
    """Return `text` quoted and truncated for use in an error message."""
    return repr(text if len(text) <= 40 else text[:40] + "...")


def read_lines(path: str | Path) -> list[str]:
    """Return the lines of the UTF-8 file `path`. Raise ValueError if it is binary or too large."""
    # With surrogateescape, labels that differ only in non-UTF-8 bytes remain distinct.
    with Path(path).expanduser().open(encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(MAX_CHARACTERS + 1)
    if (index := text.find("\0")) >= 0:
        line = text.count("\n", 0, index) + 1
        raise ValueError(
            f"{path}, line {line}: found a NUL byte, so the file is UTF-16 or binary: "
            "save it as UTF-8 text or CSV"
        )
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{path} exceeds the limit of {MAX_CHARACTERS:,} characters")
    # Empty spreadsheet rows become blank lines, which are skipped without being split.
    lines = [line if _CONTENT_PATTERN.search(line) else "" for line in text.split("\n")]
    if sum(map(bool, lines)) > MAX_LINES:
        raise ValueError(f"{path} exceeds the limit of {MAX_LINES:,} nonempty lines")
    return lines


def split_lines(lines: list[str], separator: str | None, first_line: int = 1) -> Iterator[Row]:
    """Yield a row per nonempty line from `first_line` on. An open quote ends with its line."""
    for line_number, line in enumerate(lines[first_line - 1 :], first_line):
        if not line:
            continue
        if not separator:
            yield Row(line_number, line.split())
        elif '"' in line:
            yield from _parse_csv_rows([line], separator, line_number)
        elif cells := _strip_cells(line.split(separator)):  # much faster than a reader per line
            yield Row(line_number, cells)


def split_records(lines: list[str], separator: str | None, first_line: int) -> Iterator[Row]:
    """Return rows as `split_lines` does, but allow a quoted cell to span several lines."""
    if separator:
        return _parse_csv_rows(
            [line + "\n" for line in lines[first_line - 1 :]], separator, first_line
        )
    return split_lines(lines, separator, first_line)


def _strip_cells(record: list[str]) -> list[str]:
    """Return the cells without surrounding whitespace, up to the last nonempty one."""
    cells = [cell.strip() for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _parse_csv_rows(lines: list[str], separator: str, first_line: int) -> Iterator[Row]:
    reader, line_number = csv.reader(lines, delimiter=separator, skipinitialspace=True), first_line
    try:
        for record in reader:
            if cells := _strip_cells(record):
                yield Row(line_number, cells)
            line_number = first_line + reader.line_num
    except csv.Error as error:
        raise Row(line_number, []).make_error(
            f"{error}: close the quote, or shorten the cell"
        ) from None
