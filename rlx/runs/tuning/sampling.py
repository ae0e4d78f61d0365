"""Proposes numeric settings with Optuna's tree-structured Parzen estimator (TPE)."""

from collections.abc import Mapping, Sequence

import numpy as np
import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState

from rlx.runs.tuning.ranges import Interval, NumericRange
from rlx.runs.tuning.space import Point

_MAX_OBSERVATIONS = 300  # the time of a proposal grows with their number
_CENTER_COUNT = 3
_RADIUS = 0.35
_RANDOM_FRACTION = 0.2


def propose_numbers(
    ranges: Mapping[str, NumericRange],
    observations: Sequence[tuple[Point, float | None]],
    count: int,
    seed: int,
) -> list[Point]:
    """Return `count` points within `ranges`, of which most lie near the best observations.

    With few trials and good starting settings, a global search wastes most of them. So TPE samples
    in a trust region, which follows the mean of the best points. Some points are uniformly random,
    and all are while the best score is no better than the median, as before any reward is found.

    Args:
        ranges: The range of each key.
        observations: At least one point with its score, or with None if it was pruned or failed.
        count: The number of points, which the sampler keeps apart from each other.
        seed: The seed of the sampler.
    """
    units = np.array([[x.to_unit(row[k]) for k, x in ranges.items()] for row, _ in observations])
    scores = np.array([score for _, score in observations], float)  # None becomes NaN, sorted last
    best_count = min(1 + np.isfinite(scores).sum() // 4, _CENTER_COUNT)
    center = units[np.argsort(-scores, kind="stable")[:best_count]].mean(0)
    radius = np.array([_RADIUS if isinstance(x, Interval) else 1 for x in ranges.values()])
    rng = np.random.default_rng(seed)
    finite = scores[np.isfinite(scores)]
    is_plateau = len(finite) != 1 and not (len(finite) and finite.max() > np.median(finite))
    random_count = count if is_plateau else rng.binomial(count, _RANDOM_FRACTION)
    proposals = _ask_optuna(units, scores, center, radius, count - random_count, rng)
    proposals += rng.random((random_count, len(ranges))).tolist()
    return [
        {key: x.from_unit(unit) for (key, x), unit in zip(ranges.items(), row, strict=True)}
        for row in proposals
    ]


def _ask_optuna(
    units: np.ndarray,
    scores: np.ndarray,
    center: np.ndarray,
    radius: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> list[list[float]]:
    """Return `count` points of the unit cube near `center`, given `units` [N, D] and `scores`."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(
        n_startup_trials=0, multivariate=True, constant_liar=True, seed=int(rng.integers(2**32))
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    low, high = np.clip([center - radius, center + radius], 0, 1)
    names = list(map(str, range(len(center))))
    distributions = dict(zip(names, map(FloatDistribution, low, high), strict=True))
    is_inside = ((low <= units) & (units <= high)).all(1)
    for index in np.flatnonzero(is_inside)[-_MAX_OBSERVATIONS:]:
        is_complete = np.isfinite(scores[index])
        trial = optuna.trial.create_trial(
            state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,  # TPE ignores FAIL
            value=float(scores[index]) if is_complete else None,
            params=dict(zip(names, units[index].tolist(), strict=True)),
            distributions=distributions,
        )
        study.add_trial(trial)
    trials = [study.ask(distributions) for _ in range(count)]
    return [[trial.params[name] for name in names] for trial in trials]
