"""The values that a numeric setting may take, as a function of a number in [0, 1]."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

Scale = Literal["linear", "log", "horizon"]

_DIGITS = 3  # so that the tuned config is readable


@dataclass(frozen=True)
class Interval:
    """The numbers from `low` to `high`. The scale "horizon" is logarithmic in 1 / (1 − x).

    >>> Interval(1e-4, 1e-2, "log").from_unit(0.5), Interval(0.9, 0.999, "horizon").from_unit(0.5)
    (0.001, 0.99)
    """

    low: float
    high: float
    scale: Scale = "linear"

    def from_unit(self, unit: float) -> float:
        """Return the rounded value at the fraction `unit` of this interval."""
        low, high = self._transform_value(self.low), self._transform_value(self.high)
        x = low + unit * (high - low)
        if self.scale == "horizon":
            value = round(1 - _round_value(math.exp(-x)), 12)
        else:
            value = _round_value(math.exp(x) if self.scale == "log" else x)
        return float(np.clip(value, self.low, self.high))

    def to_unit(self, value: float) -> float:
        """Return the inverse of `from_unit`, for `value` clipped to this interval."""
        clipped = min(max(value, self.low), self.high)
        low, x, high = map(self._transform_value, (self.low, clipped, self.high))
        return (x - low) / (high - low)

    def _transform_value(self, value: float) -> float:
        if self.scale == "horizon":
            return -math.log1p(-value)
        return math.log(value) if self.scale == "log" else value


@dataclass(frozen=True)
class NumberList:
    """Ascending `values`, each of which has an equal part of [0, 1]."""

    values: tuple[float, ...]

    def from_unit(self, unit: float) -> float:
        """Return the value whose part contains `unit`."""
        return self.values[min(int(unit * len(self.values)), len(self.values) - 1)]

    def to_unit(self, value: float) -> float:
        """Return the center of the part of the nearest value."""
        return float(np.abs(np.subtract(self.values, value)).argmin() + 0.5) / len(self.values)


NumericRange = Interval | NumberList


def _round_value(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
