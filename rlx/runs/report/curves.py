"""Plotting learning curves."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from rlx.errors import make_name_error
from rlx.ppo.metrics import FEASIBLE_RATE
from rlx.runs.config.trials import format_point
from rlx.runs.scoring.statistics import interquartile_mean, interval
from rlx.runs.storage.metrics import (
    VALIDATION_FEASIBLE_RATE,
    VALIDATION_RETURN,
    MetricRow,
    get_cost_limits,
    group_by_point,
    read_metrics,
)
from rlx.runs.storage.outputs import resolve_output_path, stage_outputs

_MAX_CURVES = 10
_VALIDATION_METRICS = {"episode_return": VALIDATION_RETURN, FEASIBLE_RATE: VALIDATION_FEASIBLE_RATE}


def plot(
    *runs: str | os.PathLike[str],
    metric: str = "episode_return",
    out: str | os.PathLike[str] | None = None,
    title: str = "",
) -> Figure:
    """Plot a learning curve for each run, or for each hyperparameter configuration of its sweep.

    A curve is the interquartile mean over seeds, with its 95% confidence interval. If there are
    more than 10 curves, the 10 with the highest final values are plotted. Below the return are the
    feasible rate and each limited cost, if the runs have such constraints.

    Args:
        *runs: `Run` objects, or their directories.
        metric: A key of metrics.jsonl.
        out: An image file to write.
        title: The title of the plot.

    Returns:
        The matplotlib figure.
    """
    series, metric_names = [], set()
    for run in runs:
        rows = read_metrics(run)
        metric_names |= {name for row in rows for name in row} - {"sweep"}
        for point, trials in group_by_point(rows):
            parts = [str(Path(run))] * (len(runs) > 1) + [format_point(point)] * bool(point)
            series.append((": ".join(parts), trials))
    if not series:
        raise ValueError("there is nothing to plot: no metrics have been logged yet")
    if metric not in metric_names:
        raise make_name_error("metric", metric, metric_names)
    legend_title = None
    if len(series) > _MAX_CURVES:
        legend_title = f"the highest {_MAX_CURVES} of {len(series)}"
        series = sorted(series, key=lambda x: -_compute_final_value(x[1], metric))[:_MAX_CURVES]

    panels = [metric]
    if metric == "episode_return":  # a return means little without its constraints
        limited = {name for _, trials in series for name in get_cost_limits(trials[0])}
        panels += [*metric_names & {FEASIBLE_RATE}, *(f"episode_{x}" for x in sorted(limited))]
    height = 2 + 2 * len(panels) + 0.1 * len(series)
    figure = Figure(figsize=(7, height), dpi=110, layout="constrained")
    ratios = [2] + [1] * len(panels[1:])
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=ratios)[:, 0]
    all_trials = [trials for _, trials in series]
    lines, *_ = [_draw_panel(*pair, all_trials) for pair in zip(column, panels, strict=True)]
    seed_count = max(map(len, all_trials))
    notes = [f"interquartile mean of {seed_count} seeds, 95% interval"] * (seed_count > 1)
    notes += ["diamonds: validation"] * (_VALIDATION_METRICS.get(metric) in metric_names)
    column[0].set_title(title, loc="left", parse_math=False)
    column[0].set_title("; ".join(notes), loc="right", fontsize="small", color="0.4")
    column[-1].set(xlabel="environment steps", xlim=(0, None))
    if any(labels := [label for label, _ in series]):
        legend = figure.legend(
            lines,
            labels,
            loc="outside lower center",
            ncols=2 if max(map(len, labels)) < 45 else 1,
            title=legend_title,
            frameon=False,
            fontsize="small",
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    if out is not None:
        with stage_outputs(resolve_output_path(out), "plot") as staged_path:
            figure.savefig(staged_path)
    return figure


def _draw_panel(
    axes: Axes, metric: str, series: Sequence[Sequence[Sequence[MetricRow]]]
) -> list[Line2D]:
    """Draw the curve of `metric` for the trials of each of `series`, with any cost limit dashed."""
    lines: list[Line2D] = []
    for trials in series:
        steps, mean, low, high = _compute_curve(trials, metric)
        lines += axes.plot(steps, mean, marker="o" if len(steps) < 10 else None)
        color = lines[-1].get_color()
        axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)
        if (points := _compute_curve(trials, _VALIDATION_METRICS.get(metric, ""))).size:
            axes.plot(*points[:2], "D", color=color, ms=4)
        if (limit := get_cost_limits(trials[0]).get(metric.removeprefix("episode_"))) is not None:
            axes.axhline(limit, color=color, linestyle="--", linewidth=1)
    axes.set_ylabel(metric.replace("_", " "), parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return lines


def _compute_curve(trials: Sequence[Sequence[MetricRow]], metric: str) -> np.ndarray:
    """Return the step counts, and the interquartile mean of `metric` with its bounds: [4, n]."""
    logged_steps = {row["steps"] for rows in trials for row in rows if row.get(metric) is not None}
    values_by_steps: dict[int, list[float]] = {}
    for rows in trials:
        value = None
        for row in rows:  # a trial keeps its previous value if none of its episodes ended
            value = value if row.get(metric) is None else row[metric]
            if value is not None and row["steps"] in logged_steps:
                values_by_steps.setdefault(row["steps"], []).append(value)
    points = [
        (steps, interquartile_mean(values), *(interval(values) if values[1:] else values * 2))
        for steps, values in sorted(values_by_steps.items())
    ]
    return np.array(points, float).reshape(-1, 4).T


def _compute_final_value(trials: Sequence[Sequence[MetricRow]], metric: str) -> float:
    columns = [[row[metric] for row in rows if row.get(metric) is not None] for rows in trials]
    return interquartile_mean([values[-1] if values else -np.inf for values in columns])
