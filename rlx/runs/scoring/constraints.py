"""The constraint statistics of an evaluation."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rlx.policy.evaluation import Evaluation
from rlx.ppo.constraints.violation import compute_violation, is_limit_met


def measure_violation(evaluation: Evaluation, limits: Mapping[str, float]) -> float:
    """Return `compute_violation` for the episodes of `evaluation`."""
    feasible = np.asarray(evaluation.feasible)
    costs = _average_costs(feasible, evaluation.counters, limits)
    return compute_violation(float(feasible.mean()), costs, limits)


def _average_costs(
    feasible: np.ndarray, counters: Mapping[str, Any], names: Iterable[str]
) -> dict[str, float]:
    """Return the mean of each cost over the feasible episodes, if any, because others end early."""
    is_counted = feasible == feasible.any()
    return {name: float(np.asarray(counters[name], float)[is_counted].mean()) for name in names}


def summarize_constraints(
    returns: np.ndarray,
    feasible: np.ndarray,
    counters: Mapping[str, np.ndarray],
    limits: Mapping[str, float],
) -> dict[str, Any]:
    """Return the entries of `rlx eval --json` for feasibility, `counters` and `limits`."""
    means = {name: float(np.mean(totals, dtype=float)) for name, totals in counters.items()}
    summary: dict[str, Any] = {f"mean_{name}": mean for name, mean in means.items()}
    summary["feasible_rate"] = float(feasible.mean())
    summary["mean_feasible_return"] = float(returns[feasible].mean()) if feasible.any() else None
    summary["counters"] = means
    if limits:
        summary["cost_limits"] = {
            name: {"limit": limits[name], "mean": cost, "met": is_limit_met(cost, limits[name])}
            for name, cost in _average_costs(feasible, counters, limits).items()
        }
    return summary
