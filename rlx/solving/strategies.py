"""Search strategies. Each chooses which part of the best plan the next batch samples again."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from rlx.solving.plans import Plan

Method = Literal["auto", "sampling", "prefixes", "windows"]

_PREFIX_FRACTION = 0.6  # of the time, before "auto" switches to windows
_MAX_WINDOW = 64
_TEMPERATURES = 0.7, 3.0
_EXPLORING_TEMPERATURES = 1.0, 4.0


class Neighborhood(NamedTuple):
    """The arguments of `PlanSampler.sample_best_plan`, with a range for the temperatures."""

    prefix_length: int
    window: float = math.inf
    temperatures: tuple[float, float] = _TEMPERATURES


Strategy = Callable[[Plan, float], Neighborhood]
"""Called with the best plan, and the fraction of the search time that has passed."""


def make_strategy(method: Method, is_ordered: bool, rng: np.random.Generator) -> Strategy:
    """Return the strategy for `method`. `is_ordered` says whether a plan is an order of choices."""
    position = 0

    def sample_from_start(plan: Plan, progress: float) -> Neighborhood:
        return Neighborhood(0)

    def extend_prefix(plan: Plan, progress: float) -> Neighborhood:
        """Commit to more of the plan as time passes. Backtrack from an infeasible one."""
        if not plan.feasible:
            length = max(int(rng.integers(-plan.length, plan.length)), 0)
            return Neighborhood(length, math.inf, _EXPLORING_TEMPERATURES)
        return Neighborhood(min(int(progress * plan.length), plan.length - 1))

    def slide_window(plan: Plan, progress: float) -> Neighborhood:
        """Change a few steps, and keep the order of the others, which needs no network."""
        nonlocal position
        if not (plan.feasible and is_ordered):
            return extend_prefix(plan, progress)
        window = round(min(_MAX_WINDOW, plan.length) ** rng.uniform(0.2, 1))
        start = position if position < plan.length else 0
        position = start + int(rng.integers(1, window + 1))
        return Neighborhood(start, window, _EXPLORING_TEMPERATURES)

    def combine_methods(plan: Plan, progress: float) -> Neighborhood:
        if is_ordered and progress < _PREFIX_FRACTION:
            return extend_prefix(plan, progress / _PREFIX_FRACTION)
        return slide_window(plan, progress)

    return {
        "auto": combine_methods,
        "sampling": sample_from_start,
        "prefixes": extend_prefix,
        "windows": slide_window,
    }[method]
