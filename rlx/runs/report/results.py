"""Training results over seeds: interquartile means with bootstrap intervals (arXiv 2108.13264)."""

import os
from collections.abc import Mapping, Sequence
from math import nan
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from rlx.ppo.metrics import FEASIBLE_RATE
from rlx.runs.run import load
from rlx.runs.scoring.statistics import interquartile_mean, interval
from rlx.runs.storage.manifest import Manifest, read_manifest
from rlx.runs.storage.metrics import (
    MetricRow,
    compute_final_mean,
    get_cost_limits,
    get_sort_key,
    group_by_point,
    read_metrics,
)


class Result(NamedTuple):
    """The training result of one hyperparameter configuration, as interquartile means over seeds.

    Attributes:
        point: The swept values.
        seeds: The number of seeds included: those that reached `steps` and ended an episode.
        steps: The highest step count of any seed.
        final_return: The return over the last tenth of training.
        low: The lower bound of its 95% confidence interval, or NaN for one seed.
        high: The upper bound.
        mean_return: The return over all training episodes, which favors early learning.
        final_length: The episode length over the last tenth of training.
        illegal_actions: The total over all seeds, or None without a mask.
        best_lane: The result of `Run.best` for these trials, or None if a game cannot be loaded.
        feasible_rate: The feasible rate over the last tenth of training, or None without hard
            constraints.
        costs: For each cost limit, the mean cost over the last tenth of training, and the limit.
    """

    point: dict[str, Any]
    seeds: int
    steps: int
    final_return: float
    low: float
    high: float
    mean_return: float
    final_length: float
    illegal_actions: int | None
    best_lane: int | None
    feasible_rate: float | None = None
    costs: Mapping[str, tuple[float, float]] = MappingProxyType({})


def summarize(run: str | os.PathLike[str]) -> list[Result]:
    """Compute the training results of a run from its metrics.

    Args:
        run: A `Run`, or its directory.

    Returns:
        One result for each hyperparameter configuration of the sweep, in grid order.
    """
    manifest, points = read_manifest(Path(run)), group_by_point(read_metrics(run))
    best_indices = _find_best_trials(run, manifest, [trials for _, trials in points])
    return [
        _summarize_point(point, trials, manifest, best_index)
        for (point, trials), best_index in zip(points, best_indices, strict=True)
    ]


def _summarize_point(
    point: dict[str, Any],
    trials: list[list[MetricRow]],
    manifest: Manifest | None,
    best_index: int | None,
) -> Result:
    all_rows = [row for rows in trials for row in rows]
    has_mask = (
        all_rows[0]["lane"] not in manifest.maskless
        if manifest
        else any(row.get("legal_share") != 1 for row in all_rows)
    )
    illegal_count = sum(row["illegal_actions"] for row in all_rows) or (0 if has_mask else None)
    trials = [x for x in trials if not (manifest and x[0]["lane"] in manifest.failed)] or trials
    steps = max(rows[-1]["steps"] for rows in trials)
    trials = [x for x in trials if x[-1]["steps"] == steps and not np.isnan(compute_final_mean(x))]
    if not trials:
        return Result(point, 0, steps, nan, nan, nan, nan, nan, illegal_count, best_index)

    def average_over_seeds(metric: str) -> float:
        return float(interquartile_mean([compute_final_mean(rows, metric) for rows in trials]))

    final_returns = [compute_final_mean(rows) for rows in trials]
    low, high = interval(final_returns) if len(trials) > 1 else (nan, nan)
    return Result(
        point=point,
        seeds=len(trials),
        steps=steps,
        final_return=float(interquartile_mean(final_returns)),
        low=low,
        high=high,
        mean_return=float(interquartile_mean([_compute_mean_return(rows) for rows in trials])),
        final_length=average_over_seeds("episode_length"),
        illegal_actions=illegal_count,
        best_lane=best_index,
        feasible_rate=average_over_seeds(FEASIBLE_RATE) if FEASIBLE_RATE in trials[0][-1] else None,
        costs={
            name: (average_over_seeds(f"episode_{name}"), limit)
            for name, limit in get_cost_limits(trials[0]).items()
        },
    )


def _compute_mean_return(rows: Sequence[MetricRow]) -> float:
    """Return the mean return over all episodes of `rows`, weighting each row by its count."""
    rows = [row for row in rows if row["episode_return"] is not None]
    returns = [row["episode_return"] for row in rows]
    return float(np.average(returns, weights=[row["episodes"] for row in rows]))


def _find_best_trials(
    run: str | os.PathLike[str], manifest: Manifest | None, points: list[list[list[MetricRow]]]
) -> Sequence[int | None]:
    """Return the best trial of each of `points`. Load `run` only if matches may be needed."""
    sort_keys = [{rows[0]["lane"]: get_sort_key(rows) for rows in trials} for trials in points]
    if any(len(keys) > 1 for keys in sort_keys) and not (manifest and manifest.num_players == 1):
        try:
            return load(run).find_best_trials(sort_keys)
        except (ValueError, OSError, ImportError):  # the other columns do not need the run's code
            if manifest:
                return [None] * len(points)
    failed = set(manifest.failed if manifest else ())
    return [max(keys, key=lambda index: (index not in failed, keys[index])) for keys in sort_keys]
