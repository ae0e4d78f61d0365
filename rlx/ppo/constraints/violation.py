"""How far a result is from satisfying its constraints. Results are ranked by this before return."""

import math
from collections.abc import Mapping

LIMIT_TOLERANCE = 0.05
"""The fraction by which a mean cost may exceed its limit. An optimal policy's mean is at the limit,
so without a tolerance half of its estimates would count as violations."""


def is_limit_met(cost: float, limit: float) -> bool:
    """Return whether the mean `cost` is at most `limit`, within `LIMIT_TOLERANCE`."""
    return bool(cost <= limit + LIMIT_TOLERANCE * abs(limit))


def compute_violation(
    feasible_rate: float, costs: Mapping[str, float], limits: Mapping[str, float]
) -> float:
    """Return the infeasible fraction plus x / (1 + x), for the relative excess x over `limits`.

    It is rounded up to a multiple of 0.01, so that the return decides between similar results.

    >>> compute_violation(0.999, {"fuel": 5.0, "labor": 2.01}, {"fuel": 4.0, "labor": 2.0})
    0.21
    """
    unmet = [name for name, limit in limits.items() if not is_limit_met(costs[name], limit)]
    excess = sum((costs[name] - limits[name]) / (abs(limits[name]) or 1) for name in unmet)
    # The second term is bounded, so that no excess is worse than failing every episode.
    total = 1 - feasible_rate + (excess / (1 + excess) if math.isfinite(excess) else 1)
    return math.ceil(round(100 * total, 4)) / 100
