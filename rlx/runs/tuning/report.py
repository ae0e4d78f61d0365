"""The output of a search: progress lines, a table of the trials, a plot and a summary."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from rich.console import Console

from rlx.errors import format_number
from rlx.runs.config.schema import Config
from rlx.runs.config.trials import format_point
from rlx.runs.storage.files import write_csv
from rlx.runs.tuning.budget import Budget
from rlx.runs.tuning.history import START, Candidate, History, Score, TrialRecord
from rlx.runs.tuning.space import get_value

TABLE_FILE = "trials.csv"
PLOT_FILE = "trials.png"

_MAX_SILENT_SECONDS = 15.0
_PLOT_COLUMNS = 3


class ProgressPrinter:
    """Prints the progress of `history`: on each improvement, and otherwise periodically."""

    def __init__(self, console: Console, history: History, budget: Budget) -> None:
        self._console, self._history, self._budget = console, history, budget
        self._last_line, self._last_seconds = "", -math.inf

    def print_status(self, message: str) -> None:
        """Print `message` after the elapsed time."""
        self._console.print(f"{self._budget.elapsed:5.0f} s of {self._budget.seconds:g}  {message}")

    def print_progress(self) -> None:
        """Print the best score after a round."""
        records, newest = self._history.select_comparable(), self._history.records[-1]
        best = max(records, key=lambda x: x.sort_key)
        line = f"best score {_format_score(best.result)} at {best.steps:,} steps"
        if newest.stage == "confirmation":
            line = f"confirming finalists on new seeds at {newest.steps:,} steps"
        is_due = self._budget.elapsed - self._last_seconds > _MAX_SILENT_SECONDS
        if line != self._last_line or is_due:
            self.print_status(f"{len(self._history.records)} trials, {line}")
            self._last_line, self._last_seconds = line, self._budget.elapsed

    def print_result(self, winner: Candidate) -> None:
        """Print the settings of `winner`, and the mean scores of it and `START` on new seeds."""
        self.print_status(f"chose {format_point(winner.point) or 'the starting settings'}")
        labels = [("tuned settings", winner)] * (winner != START) + [("starting settings", START)]
        for label, candidate in labels:
            if scores := self._history.list_confirmation_scores(candidate):
                mean = _format_score(self._history.average_confirmation_scores(candidate))
                self.print_status(f"the {label} score {mean} on {len(scores)} new seeds")


def write_report(directory: Path, history: History, start: Config) -> None:
    """Write the table and the plot of the trials in `history`, which started from `start`."""
    keys = list({key: None for x in history.records for key in x.candidate.point})
    columns: tuple[str, ...] = "stage", "round", "seed", "steps", "seconds", "status", "score"
    columns += ("violation",) * any(x.violation for x in history.records)
    rows = [
        [index, *(getattr(x, name) for name in columns), *(_get_setting(x, k, start) for k in keys)]
        for index, x in enumerate(history.records)
    ]
    write_csv(directory / TABLE_FILE, [["trial", *columns, *keys], *rows])
    _plot_trials(history, start).savefig(directory / PLOT_FILE)


def _get_setting(record: TrialRecord, key: str, start: Config) -> object:
    point = record.candidate.point
    if key.startswith("network.") and "network" in point:  # the starting arguments do not apply
        return point.get(key)
    return point.get(key, get_value(start, key))


def _plot_trials(history: History, start: Config) -> Figure:
    """Plot the scores against time, and those of the search against each numeric setting."""
    searched = [x for x in history.select_comparable() if x.score is not None]
    keys = list({key: None for x in searched for key in x.candidate.numbers})
    row_count = math.ceil(len(keys) / _PLOT_COLUMNS)
    figure = Figure(figsize=(9, 3.2 + 2.2 * row_count), dpi=100)
    grid = figure.add_gridspec(1 + row_count, _PLOT_COLUMNS, hspace=0.45, wspace=0.35, top=0.92)
    timeline = figure.add_subplot(grid[0, :], xlabel="seconds", ylabel="score")
    series: dict[str, list[tuple[float, float]]] = {}
    for record in history.records:
        if record.score is not None:
            label: str = "starting settings" if record.candidate == START else record.stage
            label = "violates constraints" if record.violation else label
            series.setdefault(label, []).append((record.seconds, record.score))
    for name, points in series.items():
        timeline.plot(*np.transpose(points), "o", markersize=4, label=name)
    if series:
        timeline.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, frameon=False)
    for index, key in enumerate(keys):
        values = np.array([_get_setting(x, key, start) for x in searched], float)
        axes = figure.add_subplot(grid[1 + index // _PLOT_COLUMNS, index % _PLOT_COLUMNS])
        axes.plot(values, [x.result.value for x in searched], "o", markersize=3)
        axes.set_xlabel(key)
        if 0 < 10 * np.nanmin(values) < np.nanmax(values):
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
    return figure


def _format_score(score: Score) -> str:
    suffix = f" with constraint violation {score.violation:.0%}" if score.violation else ""
    return format_number(score.value) + suffix if math.isfinite(score.value) else "none"
