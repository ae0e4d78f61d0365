"""Terminal output: tables and the progress bar."""

import datetime
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from rlx.errors import format_number
from rlx.ppo.constraints.violation import is_limit_met

_MAX_PRINT_INTERVAL_SECONDS = 60.0


def make_console(quiet: bool = False) -> Console:
    """Return a console that prints strings literally, without markup or highlighting."""
    return Console(quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)


def make_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as a plain-text table with rounded floats, ignoring the terminal width."""
    columns = [Column(title.replace(" ", "\n"), justify="right") for title in header]
    table = Table(
        *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1)
    )
    for row in rows:
        table.add_row(*(format_number(x) if isinstance(x, float) else str(x) for x in row))
    console = make_console()
    console.width = 10_000
    with console.capture() as capture:
        console.print(table)
    return Text.from_ansi(capture.get()).plain.rstrip()


def make_keyed_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Return `make_table` with a column for each key of `rows`, and "-" for a missing value."""
    header = list({key: None for row in sorted(rows, key=len, reverse=True) for key in row})
    cells = (["-" if (x := row.get(key)) is None else x for key in header] for row in rows)
    return make_table(header, cells)


def format_rate(rate: float) -> str:
    """Return `rate` as a percentage that is rounded down, so that only 1 gives 100%."""
    return f"{math.floor(round(1000 * rate, 3)) / 10:g}%"


def format_cost(cost: float, limit: float) -> str:
    """Return the mean `cost` with its `limit`, and say whether the limit is not met."""
    suffix = "" if is_limit_met(cost, limit) else ", not met"
    return f"{format_number(cost)} (limit {format_number(limit)}{suffix})"


class ProgressBar(ExitStack):
    """Shows the progress of `trial_count` trials, each from `start_steps` to `total_steps`.

    If the console is not interactive, it prints a line for each 10% instead.
    """

    def __init__(
        self, console: Console, trial_count: int, start_steps: int, total_steps: int
    ) -> None:
        super().__init__()
        self._console, self._trial_count = console, trial_count
        self._start_steps, self._total_steps = start_steps, total_steps
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}"),
            console=console,
            expand=True,
            auto_refresh=False,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("", total=total_steps, completed=start_steps)
        self._formatted_return = "-"
        self._start_time = self._print_time = time.monotonic()
        self._printed_decile = 10 * start_steps // total_steps
        if console.is_interactive:
            self.enter_context(self._bar)

    def show_progress(
        self, steps: int, episode_return: float | None, feasible_rate: float | None = None
    ) -> None:
        """Advance to `steps`. If `episode_return` is None, keep showing the previous return."""
        now = time.monotonic()
        if episode_return is not None:
            self._formatted_return = format_number(episode_return)
        if feasible_rate is not None:
            self._formatted_return += f"  {format_rate(feasible_rate)} feasible"
        rate = (steps - self._start_steps) / max(now - self._start_time, 1e-9)
        remaining_time = datetime.timedelta(seconds=round((self._total_steps - steps) / rate))
        line = (
            f"{steps / self._total_steps:4.0%}  {steps:,} steps  return {self._formatted_return}  "
            f"{rate * self._trial_count:,.0f} steps/s  {remaining_time} left"
        )
        decile = 10 * steps // self._total_steps
        if self._console.is_interactive:
            self._bar.update(self._task, completed=steps, description=line, refresh=True)
        elif decile > self._printed_decile or now - self._print_time > _MAX_PRINT_INTERVAL_SECONDS:
            self._console.print(line)
            self._printed_decile, self._print_time = decile, now
