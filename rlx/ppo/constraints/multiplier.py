"""The Lagrange multiplier of one cost limit, under proportional-integral control.

The proportional term damps the oscillation of a plain multiplier (Stooke et al., arXiv 2007.03964).
It does so only if the estimate of the cost has little delay.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rlx.discounting import accumulate_discounted
from rlx.ppo.constraints.estimates import RecentMean
from rlx.ppo.rollout import Rollout

_PROPORTIONAL_GAIN, _INTEGRAL_GAIN = 1.0, 0.06
_MAX_LOG_MULTIPLIER = 5.0
_LATEST_DECAY, _MOMENT_DECAY, _MAGNITUDE_DECAY = 0.25, 0.8, 0.95  # in each update


class MultiplierController(NamedTuple):
    """The state of the controller. Its output is log(1 + λ), so one gain suits any size of λ."""

    totals: Array  # the cost and the length of the current episodes, [N, 2]
    latest: RecentMean  # the cost C and the length L of the episodes that have ended, [2]
    moments: RecentMean  # C, L, C L and L² over more updates, [4]
    magnitude: RecentMean  # the estimate of the cost over many updates, for the unit of the error
    integral: Array

    @classmethod
    def create_initial(cls, num_envs: int) -> "MultiplierController":
        """Return the state before the first update."""
        latest, moments, magnitude = map(RecentMean.from_shape, ((2,), (4,), ()))
        totals = jnp.zeros((num_envs, 2), jnp.float32)
        return cls(totals, latest, moments, magnitude, jnp.float32(0))

    def adjust_multiplier(
        self, rollout: Rollout, cost: Array, limit: Array, progress: Array, rate_decay: float
    ) -> tuple["MultiplierController", Array]:
        """Return the state after the steps with `cost` [T, N], and the multiplier λ.

        `progress` is the fraction of training, and `rate_decay` is `learning_rate_decay`.
        """
        state, estimate, freshness = self._estimate_cost(rollout, cost)
        magnitude = self.magnitude.add_episodes(estimate, jnp.float32(1), _MAGNITUDE_DECAY)
        unit = jnp.maximum(jnp.abs(limit), jnp.abs(magnitude.mean))
        error = jnp.where(unit > 0, (estimate - limit) / unit, 0)
        # This gain falls, so that the noise of the estimate does not move the final policy.
        step = _INTEGRAL_GAIN * (1 - 0.9 * progress) * freshness
        step *= jnp.maximum(2 * self.integral, 1)  # a large multiplier would take too long to reach
        integral = jnp.clip(self.integral + step * error, 0, _MAX_LOG_MULTIPLIER)
        # This one rises as the policy slows down, which keeps the loop damped.
        gain = _PROPORTIONAL_GAIN / jnp.sqrt(jnp.maximum(1 - rate_decay * progress, 0.03))
        output = jnp.clip(integral + gain * jnp.clip(error, -1, 1), 0, _MAX_LOG_MULTIPLIER)
        return state._replace(magnitude=magnitude, integral=integral), jnp.expm1(output)

    def _estimate_cost(
        self, rollout: Rollout, cost: Array
    ) -> tuple["MultiplierController", Array, Array]:
        """Return the next state, the mean episode cost, and the fraction of it that is new."""
        rollout_length, num_envs = cost.shape
        increments = jnp.stack([cost, jnp.ones_like(cost)], -1)
        decay = jnp.where(rollout.first[..., None], 0.0, 1.0)
        totals = accumulate_discounted(increments, decay, self.totals)
        is_counted = rollout.done
        if rollout.infeasible is not None:  # an episode that ends early understates the cost
            is_counted &= ~rollout.infeasible
        products = jnp.concatenate([totals, totals * totals[..., 1:]], -1)
        count, sums = is_counted.sum(), jnp.where(is_counted[..., None], products, 0).sum((0, 1))
        latest = self.latest.add_episodes(sums[:2], count, _LATEST_DECAY)
        moments = self.moments.add_episodes(sums, count, _MOMENT_DECAY)
        # Random lengths cause most of the noise in the mean cost, so regress them out.
        mean_cost, length, product, square = moments.mean
        variance = jnp.maximum(square - length**2, 1e-2 * square + 1e-9)
        slope = (product - mean_cost * length) / variance
        measured = latest.mean[0] - slope * (latest.mean[1] - length)
        # Episodes that span several rollouts end too late, so extrapolate from the cost per step.
        blend = jnp.where(length > 0, jnp.clip(length / rollout_length / 1.5 - 1, 0, 1), 1)
        extrapolated = cost.mean() * jnp.where(length > 0, length, totals[..., 1].max())
        return (
            self._replace(totals=totals[-1], latest=latest, moments=moments),
            (1 - blend) * measured + blend * extrapolated,
            (1 - blend) * jnp.minimum(count / num_envs, 1) + blend,
        )
