"""Hard constraints: the penalty for an infeasible episode, and the weight of the task's reward.

The learner's reward is `(weight × reward + shaping) / return_scale − penalty`. The penalty is fixed
in these units, so the result does not depend on the scale of the reward. The weight starts near 0,
grows with the feasible rate, and shrinks again if that rate falls.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx.discounting import accumulate_discounted
from rlx.episodes import MAX_PENALTY, MIN_PENALTY
from rlx.ppo.constraints.estimates import RecentMean
from rlx.ppo.rewards import ReturnRMS, Rewards
from rlx.ppo.rollout import Rollout
from rlx.types import MeshAxes

_MIN_WEIGHT = 0.01
_RATE_EXPONENT = 4
_RATE_WINDOW = 512  # episodes
_RATE_TOLERANCE = 0.005
_SCALE_DECAY = 0.99


class Feasibility(NamedTuple):
    """The state of the controller. Each array is a scalar."""

    rate: RecentMean  # the fraction of episodes that are feasible
    best_rate: Array  # the highest lower confidence bound on `rate` so far
    backoff: Array  # the factor by which drops of `rate` have reduced the weight
    return_scale: Array  # the magnitude of the task's return, or 0 before the first reward
    max_length: Array  # of any episode so far

    @classmethod
    def create_initial(cls) -> "Feasibility":
        """Return the state before the first update."""
        zero = jnp.zeros((), jnp.float32)
        return cls(RecentMean.from_shape(), zero, zero + 1, zero, zero + 1)

    def penalize_infeasible_steps(
        self,
        rollout: Rollout,
        rewards: Rewards,
        rms: ReturnRMS,
        previous_lengths: Array,
        progress: Array,
        axis: MeshAxes,
    ) -> tuple["Feasibility", Rewards, ReturnRMS]:
        """Return the next state, `rewards` less the penalties, and `rms` with the reward's divisor.

        `previous_lengths` [N] are the lengths of the episodes before `rollout`.
        """
        returns, ones = (
            rms.accumulate_returns(rewards, rollout),
            jnp.ones(rollout.first.shape, jnp.float32),
        )
        lengths = accumulate_discounted(ones, ones * ~rollout.first, previous_lengths)
        unshaped, shaped = jnp.unstack(jnp.abs(returns), axis=-1)
        magnitudes = jnp.maximum(unshaped, rewards.shaping_weight * shaped)
        state = self._add_rollout(rollout, magnitudes, lengths, axis)
        weight = state.get_reward_weight(progress)
        scale = jnp.where(state.return_scale > 0, state.return_scale, 1) / weight
        # An earlier failure costs more. That outweighs the costs that it avoids, and gives a
        # gradient while no episode is feasible.
        penalty = MAX_PENALTY - (MAX_PENALTY - MIN_PENALTY) * lengths / state.max_length
        rewards = rewards._replace(
            task=rewards.task - (scale * penalty * jnp.asarray(rollout.infeasible))[..., None],
            # A potential cannot change the optimum, and may guide the policy to feasible episodes.
            shaping_weight=rewards.shaping_weight / weight,
        )
        return state, rewards, ReturnRMS(jnp.full(2, jnp.square(scale)), returns[-1])

    def _add_rollout(
        self, rollout: Rollout, returns: Array, lengths: Array, axis: MeshAxes
    ) -> "Feasibility":
        """Return the state after `rollout`, from the running |return| and length, [T, N]."""
        assert rollout.infeasible is not None
        is_feasible, squares = rollout.done & ~rollout.infeasible, jnp.square(returns)
        sums = rollout.done.sum(), is_feasible.sum(), jnp.where(is_feasible, squares, 0).sum()
        episode_count, feasible_count, final_square_sum = jax.lax.psum(sums, axis)
        decay = jnp.exp(-episode_count / _RATE_WINDOW)
        rate = self.rate.add_episodes(feasible_count, episode_count, decay)
        # The pseudo-counts keep a few lucky episodes from setting the best rate.
        smoothed = (rate.mean * rate.weight + 2) / (rate.weight + 4)
        margin = 2 * jnp.sqrt(smoothed * (1 - smoothed) / (rate.weight + 4))
        best_rate = jnp.maximum(self.best_rate, smoothed - margin)
        has_dropped = smoothed + margin < best_rate - _RATE_TOLERANCE
        step = jnp.where(has_dropped, 0.8, 1.05) ** jnp.minimum(episode_count / 32, 1)
        # The steps of all episodes underestimate a reward that comes only at a feasible end.
        final_square = final_square_sum / jnp.maximum(feasible_count, 1)
        scale = jnp.sqrt(jnp.maximum(jax.lax.pmean(squares.mean(), axis), final_square))
        # Even on a rare, expensive instance, the penalty must be twice the return.
        scale = jnp.maximum(scale, jax.lax.pmax(returns.max(), axis) * 2 / MIN_PENALTY)
        return Feasibility(
            rate=rate,
            best_rate=best_rate,
            backoff=jnp.clip(self.backoff * step, _MIN_WEIGHT, 1),
            return_scale=jnp.maximum(scale, _SCALE_DECAY * self.return_scale),
            max_length=jnp.maximum(self.max_length, jax.lax.pmax(lengths.max(), axis)),
        )

    def get_reward_weight(self, progress: Array) -> Array:
        """Return the weight of the task's reward, at the fraction `progress` of training."""
        # Some instances may have no feasible solution, so a low rate must not block learning.
        ramp = jnp.clip(2 * progress - 1, 0, 1) * self.rate.mean
        weight = self.backoff * jnp.maximum(self.rate.mean**_RATE_EXPONENT, ramp)
        return jnp.maximum(weight, _MIN_WEIGHT)
