"""Means, game scores and their confidence intervals.

This module avoids `scipy.stats`, whose import would add half a second or more to each command.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLE_COUNT = 2000


def interquartile_mean(values: ArrayLike) -> Any:
    """Return the mean of `values` over the last axis, without the lowest and highest quarters.

    Args:
        values: An array of shape [..., n].

    Returns:
        An array of shape [...].

    >>> float(interquartile_mean([-100, 1, 3, 100]))
    2.0
    """
    sorted_values = np.sort(np.asarray(values, float), axis=-1)
    count = sorted_values.shape[-1]
    return sorted_values[..., count // 4 : count - count // 4].mean(-1)


def interval(values: ArrayLike) -> tuple[float, float]:
    """Return a 95% percentile-bootstrap confidence interval for the interquartile mean.

    Args:
        values: An array of shape [n], such as the final return of each seed.

    Returns:
        The lower and the upper bound.
    """
    values = np.asarray(values, float)
    resamples = np.random.default_rng(0).choice(values, (_RESAMPLE_COUNT, len(values)))
    return tuple(np.percentile(interquartile_mean(resamples), [2.5, 97.5]).tolist())


def compute_mean_interval(values: np.ndarray) -> list[float] | None:
    """Return the 95% Student's t interval for the mean of `values`, or None for a single value."""
    if len(values) < 2:
        return None
    from scipy.special import stdtrit  # the t quantile; slow to import, and often not needed

    radius = float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values)))
    return [float(values.mean()) - radius, float(values.mean()) + radius]


def compute_score_interval(scores: np.ndarray) -> list[float] | None:
    """Return the t interval for `scores` in [0, 1], widened by the rule of three.

    An outcome that did not occur in n samples may still have a probability of up to 3 / n.
    """
    if (bounds := compute_mean_interval(scores)) is None:
        return None
    mean, probability = scores.mean(), 3 / len(scores)
    low = min(bounds[0], mean * (1 - probability))
    return np.clip([low, max(bounds[1], mean + probability * (1 - mean))], 0, 1).tolist()


def compute_round_scores(margins: np.ndarray, num_players: int) -> np.ndarray:
    """Convert the return differences `margins` [..., games] to scores [..., rounds] in [0, 1].

    A round is `num_players` games, one for each player index. The score is linear in the return
    difference: 1 for the largest one, and 0.5 for a draw.

    >>> compute_round_scores(np.array([2.0, -2, 2, 0, 2]), 2).tolist()
    [0.5, 0.75]
    """
    round_count = margins.shape[-1] // num_players
    complete = margins[..., : round_count * num_players].astype(float)
    round_means = complete.reshape(*margins.shape[:-1], round_count, num_players).mean(-1)
    return 0.5 + 0.5 * round_means / (np.abs(margins).max() or 1)
