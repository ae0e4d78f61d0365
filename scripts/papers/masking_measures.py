"""The masking paper's measures of one training run, computed from its metric rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from papers.masking_published import STEPS

Row = dict[str, Any]

COUNTERS = {
    "empty cell": "num_invalid_action_null",
    "not owned": "num_invalid_action_ownership",
    "busy": "num_invalid_action_busy_unit",
}
SOLVED_RETURN = 40
WINDOW_EPISODES = 10
CURVE_POINTS = 100


def compute_recent_mean(rows: Sequence[Row], name: str) -> np.ndarray:
    """Return the moving mean of `episode_<name>` at each of `rows`.

    The window is the shortest with `WINDOW_EPISODES` episodes. Until there is one, the mean is NaN.
    """
    episodes = np.array([row["episodes"] for row in rows])
    sums = episodes * np.array([row[f"episode_{name}"] or 0.0 for row in rows])
    counts, totals = (np.concatenate([[0], column.cumsum()]) for column in (episodes, sums))
    start = np.searchsorted(counts, counts[1:] - WINDOW_EPISODES, side="right") - 1
    window_counts = np.where(start >= 0, counts[1:] - counts[start], np.nan)
    return (totals[1:] - totals[start]) / window_counts


def compute_measures(rows: Sequence[Row]) -> dict[str, Any]:
    """Return the scalar measures and the curves of one seed's `rows`.

    `t_solve` and `t_first` are percentages of the paper's 500,000 steps, also for a shorter run.
    They are NaN if their threshold is never reached.
    """
    steps, returns = np.array([row["steps"] for row in rows]), compute_recent_mean(rows, "return")
    kl = np.array([row["approx_kl"] for row in rows], float)

    def find_first_percentage(is_reached: np.ndarray) -> float:
        return float(100 * steps[is_reached.argmax()] / STEPS) if is_reached.any() else math.nan

    bins = np.array_split(np.arange(len(rows)), min(CURVE_POINTS, len(rows)))
    return {
        "return": returns[-1],
        **{label: compute_recent_mean(rows, name)[-1] for label, name in COUNTERS.items()},
        "t_solve": find_first_percentage(
            returns.round(3) >= SOLVED_RETURN
        ),  # rows have seven significant digits
        "t_first": find_first_percentage(np.array([bool(row["episode_return"]) for row in rows])),
        "KL": kl.mean(),
        "curves": {
            "steps": [int(steps[indices[-1]]) for indices in bins],
            "return": [returns[indices[-1]] for indices in bins],
            "KL": [kl[indices].mean() for indices in bins],
        },
    }
