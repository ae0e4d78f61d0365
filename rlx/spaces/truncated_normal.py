"""A normal distribution that is restricted to an interval and renormalized.

The closed forms subtract two values of the normal CDF, which cancel in float32 if the interval is
narrow or far from the mean. Gauss-Legendre quadrature around the mode is accurate in every case.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri

_NODES, _WEIGHTS = (x.astype(np.float32) for x in np.polynomial.legendre.leggauss(24))
_MAX_LOG_RATIO = 17.0  # the mass where the density is this far below its maximum is negligible
_NEWTON_STEPS = 2


class TruncatedNormal(NamedTuple):
    """Independent distributions [...]. Where `low == high`, the log-density and entropy are 0."""

    mean: Array  # of the normal distribution before truncation
    std: Array
    low: Array
    high: Array

    @property
    def mode(self) -> Array:
        """The most probable value. Offsets are relative to it, so it needs no gradient."""
        return jax.lax.stop_gradient(jnp.clip(self.mean, self.low, self.high))

    def score_value(self, value: Array) -> tuple[Array, Array]:
        """Return the log-density of `value`, and the entropy."""
        start, end = self._find_support()
        weights, log_ratios = self._evaluate_nodes(start, end)
        total, is_free = weights.sum(-1), end > start
        log_normalizer = jnp.log(total) + jnp.log(jnp.where(is_free, end - start, 1) / 2)
        log_density = self._compute_log_ratio(value - self.mode) - log_normalizer
        entropy = log_normalizer - (weights * log_ratios).sum(-1) / total
        return jnp.where(is_free, log_density, 0), jnp.where(is_free, entropy, 0)

    def compute_quantile(self, fraction: Array) -> Array:
        """Return the inverse of the CDF at `fraction`, which is in the open interval (0, 1)."""
        start, end = self._find_support()

        def integrate_between(a: Array, b: Array) -> Array:
            return self._evaluate_nodes(a, b)[0].sum(-1) * (b - a) / 2

        # Mass is measured from the nearer end: near 1, rounding would make Newton's method diverge.
        origin = jnp.where(fraction < 0.5, start, end)
        target = jnp.where(fraction < 0.5, fraction, fraction - 1) * integrate_between(start, end)
        offset = jnp.clip(self._estimate_offset(start, end, fraction), start, end)
        for _ in range(_NEWTON_STEPS):
            residual = target - integrate_between(origin, offset)
            step = residual * jnp.exp(-self._compute_log_ratio(offset))
            offset = jnp.clip(offset + step, start, end)
        return jnp.clip(self.mode + offset, self.low, self.high)

    def _compute_log_ratio(self, offset: Array) -> Array:
        """Return log(density(mode + offset) / density(mode))."""
        z = offset / self.std
        return -z * (z / 2 + (self.mode - self.mean) / self.std)

    def _find_support(self) -> tuple[Array, Array]:
        """Return the offsets from the mode between which the density is not negligible."""
        distance = jnp.abs(self.mode - self.mean) / self.std
        root = jnp.hypot(distance, math.sqrt(2 * _MAX_LOG_RATIO))
        radius = self.std * 2 * _MAX_LOG_RATIO / (distance + root)
        start, end = (jnp.clip(x - self.mode, -radius, radius) for x in (self.low, self.high))
        return jax.lax.stop_gradient((start, end))

    def _evaluate_nodes(self, start: Array, end: Array) -> tuple[Array, Array]:
        """Return the weighted density ratios at the nodes of an interval, and the log-ratios."""
        offsets = start[..., None] + (end - start)[..., None] * (_NODES + 1) / 2
        log_ratios = TruncatedNormal(*(x[..., None] for x in self))._compute_log_ratio(offsets)
        return jnp.exp(log_ratios) * _WEIGHTS, log_ratios

    def _estimate_offset(self, start: Array, end: Array, fraction: Array) -> Array:
        """Return the starting point of Newton's method for `compute_quantile`."""
        distance, width = (self.mode - self.mean) / self.std, (end - start) / self.std
        sign = jnp.where(fraction < 0.5, 1, -1)  # mirrored, because the CDF is only precise near 0
        low, high = (ndtr(sign * (distance + x / self.std)) for x in (start, end))
        central = sign * ndtri((1 - fraction) * low + fraction * high) - distance
        # In a tail, the mass beyond x falls about as exp(−rate x − x² / 2).
        rate, is_above = (jnp.abs(distance) + jnp.hypot(distance, 2)) / 2, distance >= 0
        mass = -jnp.expm1(-width * (rate + width / 2))
        exponent = -jnp.log1p(-mass * jnp.where(is_above, fraction, 1 - fraction))
        length = self.std * 2 * exponent / (rate + jnp.sqrt(rate**2 + 2 * exponent))
        tail = jnp.where(is_above, start + length, end - length)
        return jnp.where((jnp.abs(distance) < 2) & (width > 0.1), self.std * central, tail)
