"""The results table and the learning curves of the masking reproduction."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from papers import masking_published as published
from papers.masking_measures import COUNTERS

SeedMeasures = list[dict[str, Any]]
Results = dict[int, dict[str, SeedMeasures]]
"""The result of `compute_measures` for each seed, by map size and strategy."""

_FORMATS = {
    "return": "{:.2f}",
    **dict.fromkeys(COUNTERS, "{:.1f}"),
    "t_solve": "{:.1f}%",
    "t_first": "{:.2f}%",
    "KL": "{:.2g}",
}
_COLORS = {
    "masking": "#1f5fbf",
    "naive masking": "#2f9e5b",
    "off-policy": "#8fb8ee",
    "penalty 0": "#e8b923",
    "penalty -0.01": "#ec8324",
    "penalty -0.1": "#c8452f",
    "penalty -1": "#6e1f3a",
}


def format_cell(size: int, strategy: str, seeds: SeedMeasures, name: str) -> str:
    """Return the mean of the non-NaN values of the measure `name`, and its published value."""
    if name not in seeds[0]:
        return ""
    values = np.array([seed[name] for seed in seeds])
    valid_values = values[~np.isnan(values)]
    cell = _FORMATS[name].format(valid_values.mean()) if len(valid_values) else "never"
    if 0 < len(valid_values) < len(values):
        cell += f", {len(valid_values)} of {len(values)}"
    if published_values := published.RESULTS.get(name, {}).get(strategy):
        cell += f" ({published_values[published.MAPS.index(size)]:g}{'%' * (name == 't_solve')})"
    return cell


def format_table(results: Results) -> str:
    """Return `results` as a Markdown table with one row for each map and strategy."""
    rows = [["map", "strategy", *_FORMATS]]
    for size, strategies in results.items():
        rows += [
            [
                f"{size}x{size}",
                strategy,
                *(format_cell(size, strategy, seeds, name) for name in _FORMATS),
            ]
            for strategy, seeds in strategies.items()
        ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)


def draw_curves(results: Results, path: Path) -> None:
    """Plot the mean and range over seeds of each map's return and KL, and save it to `path`."""
    figure = Figure(figsize=(max(3 * len(results), 6), 5.4), dpi=90, layout="constrained")
    grid = figure.subplots(2, len(results), sharex=True, squeeze=False)
    for column, (size, strategies) in zip(grid.T, results.items(), strict=True):
        column[0].set_title(f"{size}x{size}")
        column[1].set(yscale="log", xlabel="steps")
        for axes, name in zip(column, ("return", "KL"), strict=True):
            for strategy in filter(strategies.__contains__, _COLORS):
                color, curves = _COLORS[strategy], [seed["curves"] for seed in strategies[strategy]]
                steps, values = curves[0]["steps"], np.array([curve[name] for curve in curves])
                z_order = 3 if strategy == "masking" else 2
                axes.plot(steps, values.mean(0), color=color, label=strategy, zorder=z_order)
                axes.fill_between(steps, values.min(0), values.max(0), fc=color, alpha=0.12)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
    grid[0, 0].set_ylabel("return, last 10 episodes")
    grid[1, 0].set_ylabel("approximate KL")
    lines = {line.get_label(): line for axes in grid[0] for line in axes.lines}
    column_count = 7 if len(results) > 3 else 3
    figure.legend(
        handles=list(lines.values()), loc="outside lower center", ncols=column_count, frameon=False
    )
    figure.savefig(path)
