"""metrics.jsonl and TensorBoard: aggregates per-update metrics into rows, and reads them back."""

import json
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rlx.ppo.constraints.cost_limits import LIMIT_PREFIX
from rlx.ppo.constraints.violation import compute_violation
from rlx.ppo.metrics import FEASIBLE_RATE, WIN_RATE_PREFIX
from rlx.runs.storage.files import open_atomic

METRICS_FILE = "metrics.jsonl"
TENSORBOARD_DIRECTORY = "tensorboard"

VALIDATION_RETURN = "validation_return"
VALIDATION_FEASIBLE_RATE = "validation_feasible_rate"
VALIDATION_VIOLATION = "validation_violation"
OUTDATED_VALIDATION_RETURN = "outdated_validation_return"

_COUNT_KEYS = ("episodes", "illegal_actions")
_LABEL_KEYS = ("lane", "seed", "update", "steps")

MetricRow = dict[str, Any]
RowCallback = Callable[[MetricRow], None]


def get_next_boundary(update: int, num_updates: int, interval_count: int) -> int:
    """Return the first update after `update` that ends one of `interval_count` equal intervals.

    >>> [get_next_boundary(update, 10, 4) for update in (0, 2, 3, 5, 8)]
    [3, 3, 5, 8, 10]
    """
    return -(-(update * interval_count // num_updates + 1) * num_updates // interval_count)


def _get_denominator_key(name: str) -> str:
    """Return the key of the count over which the metric `name` is averaged."""
    if name.startswith(WIN_RATE_PREFIX):
        return f"episodes/{name.removeprefix(WIN_RATE_PREFIX)}"
    return "episodes" if name.startswith("episode_") or name == FEASIBLE_RATE else "updates"


class MetricAccumulator:
    """The sums [trials] of the metrics since the last row. Checkpoints store them."""

    def __init__(self, sums: Mapping[str, np.ndarray]) -> None:
        self.sums = dict(sums)

    def add_metrics(self, metrics: Mapping[str, np.ndarray]) -> None:
        """Add `metrics`, each of shape [trials, updates]."""
        for name, value in {**metrics, "updates": np.ones(metrics["episodes"].shape)}.items():
            if (key := _get_denominator_key(name)) != "updates":  # NaN if no episode ended
                value = np.where(metrics[key] > 0, value, 0.0) * metrics[key].astype(np.float64)
            # Sum sequentially, so that rounding does not depend on the chunk sizes.
            terms = np.column_stack([self.sums.get(name, np.zeros(len(value))), value])
            self.sums[name] = terms.cumsum(axis=1)[:, -1]

    def flush_rows(self) -> list[MetricRow]:
        """Return each trial's counts and means, and reset the sums. An undefined mean is None."""
        sums, self.sums = self.sums, {}
        columns = {}
        for name in sorted(sums.keys() - {"updates"}, key=lambda x: (x[:7] != "episode", x)):
            if name.partition("/")[0] in _COUNT_KEYS:
                columns[name] = sums[name].astype(np.int64).tolist()
            else:
                count = sums[_get_denominator_key(name)]
                means = sums[name] / np.where(count > 0, count, np.nan)
                columns[name] = [float(f"{x:.7g}") if math.isfinite(x) else None for x in means]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_valid_row(row: object) -> bool:
    """Return whether `row` has the keys and the value types that its readers rely on."""
    return (
        isinstance(row, dict)
        and all(type(row.get(k)) is int and 0 <= row[k] < 2**63 for k in _LABEL_KEYS + _COUNT_KEYS)
        and {"episode_return", "episode_length"} <= row.keys()
        and (row["episodes"] > 0 or row["episode_return"] is row["episode_length"] is None)
        and isinstance(row.get("sweep", {}), dict)
        and all(
            value is None or (isinstance(value, int | float) and abs(value) < 1e300)
            for key, value in row.items()
            if key != "sweep"
        )
    )


def _iterate_valid_lines(path: Path) -> Iterator[tuple[bytes, MetricRow]]:
    """Yield each valid line of `path` and its row. A crash may have truncated the last line."""
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):
                if line.endswith(b"\n") and _is_valid_row(row := json.loads(line)):
                    yield line, row


def read_metrics(run: str | os.PathLike[str]) -> list[MetricRow]:
    """Read the metrics.jsonl of a run, which may still be training.

    Args:
        run: A run directory or a `Run`.

    Returns:
        One dict for each trial and log point, in the order of the file. Invalid lines are skipped.
    """
    if not Path(run, METRICS_FILE).is_file():
        raise FileNotFoundError(f"{Path(run)} is not a run directory: it has no {METRICS_FILE}")
    return [row for _, row in _iterate_valid_lines(Path(run, METRICS_FILE))]


def replace_validation_results(
    run_directory: Path, results: Mapping[tuple[int, int], MetricRow]
) -> None:
    """Mark every validation return as outdated, then log `results`, keyed by (trial, steps)."""
    with open_atomic(run_directory / METRICS_FILE) as file:
        for row in read_metrics(run_directory):
            if VALIDATION_RETURN in row:
                row[OUTDATED_VALIDATION_RETURN] = row[VALIDATION_RETURN]
                row = {k: x for k, x in row.items() if not k.startswith("validation_")}
                result = results.get((row["lane"], row["steps"]), {})
                row |= {k: x for k, x in result.items() if k.startswith("validation_")}
            file.write(f"{json.dumps(row)}\n".encode())


class MetricsWriter:
    """Appends to metrics.jsonl, after deleting the rows of `trial_numbers` beyond `steps`."""

    def __init__(self, run_directory: Path, trial_numbers: Collection[int], steps: int) -> None:
        self.path = run_directory / METRICS_FILE
        self.path.touch()
        with self._explain_errors(), open_atomic(self.path) as file:
            file.writelines(
                line
                for line, row in _iterate_valid_lines(self.path)
                if row["lane"] not in trial_numbers or row["steps"] <= steps
            )

    def append_rows(self, rows: Sequence[MetricRow]) -> None:
        """Append `rows`, which readers see immediately."""
        with self._explain_errors(), self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    def sync_file(self) -> None:
        """Flush the rows to disk. This must precede the checkpoint that includes their updates."""
        with self._explain_errors(), self.path.open("ab") as file:
            os.fsync(file.fileno())

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"cannot write {self.path}; the checkpoints are intact, so free some disk space "
                f"and use `rlx resume` ({error.strerror})"
            ) from error


def make_tensorboard_callback(run_directory: Path, steps: int, stack: ExitStack) -> RowCallback:
    """Return a callback that writes one TensorBoard run per trial. `stack` closes the writers.

    Existing events beyond `steps` are replaced.
    """
    from tensorboardX import SummaryWriter

    @cache
    def open_writer(trial_number: int, seed: int) -> Any:
        path = run_directory / TENSORBOARD_DIRECTORY / f"lane-{trial_number}-seed-{seed}"
        options = {"purge_step": steps + 1, "flush_secs": 10, "filename_suffix": f".{steps}"}
        return stack.enter_context(SummaryWriter(str(path), **options))

    def write_row(row: MetricRow) -> None:
        for name, value in row.items():
            if name not in (*_LABEL_KEYS, "sweep") and value is not None:
                open_writer(row["lane"], row["seed"]).add_scalar(name, value, row["steps"])

    return write_row


def group_by_trial(rows: Sequence[MetricRow]) -> dict[int, list[MetricRow]]:
    """Return the `rows` of each trial, in the order of the trial numbers."""
    groups = groupby(sorted(rows, key=lambda row: row["lane"]), lambda row: row["lane"])
    return {number: list(trial_rows) for number, trial_rows in groups}


def group_by_point(rows: Sequence[MetricRow]) -> list[tuple[dict[str, Any], list[list[MetricRow]]]]:
    """Return each point of the sweep with the `rows` of each of its seeds."""
    points: dict[str, list[list[MetricRow]]] = {}
    for trial_rows in group_by_trial(rows).values():
        # Use the last row, because a swept file may have moved.
        points.setdefault(json.dumps(trial_rows[-1].get("sweep", {})), []).append(trial_rows)
    return [(json.loads(point), trials) for point, trials in points.items()]


def compute_final_mean(
    rows: Sequence[MetricRow], metric: str = "episode_return", start: float = 0.9
) -> float:
    """Return the mean of `metric` over one trial's episodes after the fraction `start` of `rows`.

    Trailing rows without episodes are ignored. The result is NaN if no episode has ended.
    """
    rows = [row for row in rows if row.get(metric) is not None]
    final_rows = [row for row in rows if row["steps"] > start * rows[-1]["steps"]]
    values, weights = ([row[key] for row in final_rows] for key in (metric, "episodes"))
    return float(np.average(values, weights=weights)) if rows else math.nan


def get_cost_limits(rows: Sequence[MetricRow]) -> dict[str, float]:
    """Return the limit of each cost in the last of one trial's `rows`."""
    items = rows[-1].items() if rows else ()
    return {
        k.removeprefix(LIMIT_PREFIX): x
        for k, x in items
        if k.startswith(LIMIT_PREFIX) and x is not None
    }


def compute_final_costs(rows: Sequence[MetricRow]) -> dict[str, float]:
    """Return `compute_final_mean` of each cost that has a limit in one trial's `rows`."""
    return {name: compute_final_mean(rows, f"episode_{name}") for name in get_cost_limits(rows)}


def get_sort_key(rows: Sequence[MetricRow]) -> tuple[int, float, float]:
    """Return one trial's steps, its negated constraint violation, and its return.

    The last two are from its best validation, or else from the end of training.
    """
    if best := find_best_validation(rows):
        return rows[-1]["steps"], *get_validation_key(best)[:2]
    if math.isnan(final_return := compute_final_mean(rows)):
        return rows[-1]["steps"] if rows else 0, -math.inf, -math.inf
    rate = np.nan_to_num(compute_final_mean(rows, FEASIBLE_RATE), nan=1)
    violation = compute_violation(rate, compute_final_costs(rows), get_cost_limits(rows))
    return rows[-1]["steps"], -violation, final_return


def get_validation_key(row: MetricRow) -> tuple[float, float, int]:
    """Return the sort key of a validated `row`: by constraint violation, return, and recency."""
    return -(row.get(VALIDATION_VIOLATION) or 0), row[VALIDATION_RETURN], row["steps"]


def find_best_validation(
    rows: Sequence[MetricRow], among: Collection[int] | None = None
) -> MetricRow | None:
    """Return the best validated row. If `among` is given, its steps must be one of those."""
    validated = (x for x in rows if x.get(VALIDATION_RETURN) is not None)
    candidates = (x for x in validated if among is None or x["steps"] in among)
    return max(candidates, key=get_validation_key, default=None)
