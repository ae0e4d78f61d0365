"""Plotting the ratings of a round robin."""

import os

import numpy as np
from matplotlib.figure import Figure

from rlx.runs.evaluation.rating import Ratings
from rlx.runs.storage.outputs import resolve_output_path, stage_outputs


def plot_ratings(ratings: Ratings, out: str | os.PathLike[str] | None = None) -> Figure:
    """Plot each rating with its confidence interval, and the matrix of pairwise scores.

    Args:
        ratings: The result of `rate`.
        out: An image file to write.

    Returns:
        The matplotlib figure.
    """
    order = np.argsort(-ratings.elo, kind="stable")
    ticks, scores = np.arange(len(order)), ratings.scores[order][:, order]
    size = 7 + 0.4 * len(order), 1.6 + 0.35 * len(order)
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    elo_axes, score_axes = figure.subplots(
        1, 2, sharey=True, width_ratios=[4, 1 + 0.4 * len(order)]
    )
    elo_axes.hlines(ticks, *ratings.elo_intervals[order].T)
    elo_axes.plot(ratings.elo[order], ticks, "o", markersize=4)
    names = [f"{rank}. {ratings.names[index]}" for rank, index in enumerate(order, 1)]
    elo_axes.set_yticks(ticks, names, parse_math=False)
    elo_axes.set_xlabel("Elo, with its 95% interval")
    elo_axes.spines[["top", "right"]].set_visible(False)
    elo_axes.grid(alpha=0.25)
    score_axes.imshow(scores, cmap="RdBu", vmin=-0.4, vmax=1.4, aspect="auto")
    for (row, column), score in np.ndenumerate(scores):
        if row != column:
            score_axes.text(
                column, row, f"{100 * score:.0f}", ha="center", va="center", size="small"
            )
    score_axes.set_xticks(ticks, ticks + 1)
    score_axes.set_xlabel("score against each, %")
    if out is not None:
        with stage_outputs(resolve_output_path(out), "rate") as staged_path:
            figure.savefig(staged_path)
    return figure
