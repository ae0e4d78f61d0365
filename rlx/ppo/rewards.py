"""The rewards that the learner optimizes: the task's reward, shaping, and their scale."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx.discounting import accumulate_discounted
from rlx.env import Env
from rlx.player_axis import expand_player_axis, select_player
from rlx.ppo.rollout import Rollout
from rlx.ppo.settings import Settings
from rlx.shaping import shaping_reward
from rlx.types import MeshAxes


class Rewards(NamedTuple):
    """The rewards of a rollout, [T, N, num_players]."""

    task: Array  # less any penalties for illegal actions and infeasible steps
    shaping: dict[str, Array]  # by the name of the potential's term
    discount: Array  # [T, N, 1]
    shaping_weight: Array  # a scalar
    potentials: tuple[Array | int, Array | int]  # before and after each step, summed over terms

    @property
    def total(self) -> Array:
        """The task's reward plus the weighted shaping."""
        return self.task + self.shaping_weight * sum(self.shaping.values())


def compute_shaping_weight(settings: Settings, update: Array) -> Array:
    """Return 1 in the first half of `shaping_span`, and a linear decay to 0 in the second.

    Shaping preserves the optimal policy, but GAE finds that policy only if the critic can learn
    V − Φ. That is impossible if Φ depends on state that the critic does not observe.
    """
    if settings.shaping_span is None:
        return jnp.float32(1)
    progress = jnp.asarray(update, jnp.float32) / settings.num_updates
    return jnp.clip(2 - 2 * progress / settings.shaping_span, 0, 1).astype(jnp.float32)


def compute_rewards(settings: Settings, env: Env, rollout: Rollout, update: Array) -> Rewards:
    """Return the task's reward and the shaping, with the discount that GAE also uses."""
    discount = jnp.asarray(settings.gamma, jnp.float32) ** rollout.duration[..., None]
    player, next_player = rollout.turns.player, rollout.turns.next_player
    potential, next_potential = (
        {name: expand_player_axis(x, index, env.num_players) for name, x in terms.items()}
        for terms, index in ((rollout.potential, player), (rollout.next_potential, next_player))
    )
    terminated = rollout.terminated[..., None]
    shaping = {
        name: shaping_reward(term, next_potential[name], gamma=discount, terminated=terminated)
        for name, term in potential.items()
    }
    task = rollout.reward
    if rollout.violations is not None:
        penalty = settings.penalty * rollout.violations
        if task.ndim > penalty.ndim:
            penalty = penalty[..., None] * jax.nn.one_hot(player, env.num_players)
        task -= penalty
    return Rewards(
        task=expand_player_axis(task, player, env.num_players),
        shaping=shaping,
        discount=discount,
        shaping_weight=compute_shaping_weight(settings, update),
        potentials=(sum(potential.values()), sum(next_potential.values())),
    )


class ReturnRMS(NamedTuple):
    """The running root mean square of the discounted return, by which rewards are divided.

    A standard deviation would be 0 when all returns are equal. The last axis holds the return
    without shaping, then with it.
    """

    mean_square: Array  # [2]
    returns: Array  # of the current episodes, [N, 2]

    def accumulate_returns(self, rewards: Rewards, rollout: Rollout) -> Array:
        """Return the discounted sum of the episode's rewards up to each step, [T, N, 2]."""
        decay = jnp.where(rollout.first[..., None], 0.0, rewards.discount)
        stacked = jnp.stack([rewards.task, sum(rewards.shaping.values(), rewards.task)], axis=-1)
        player = rollout.turns.player
        if rollout.reward.ndim > player.ndim:  # each environment tracks one of the players
            player = jnp.broadcast_to(jnp.arange(player.shape[1]) % stacked.shape[2], player.shape)
        return accumulate_discounted(select_player(stacked, player), decay, self.returns)

    def add_returns(self, returns: Array, weight: Array, axis: MeshAxes) -> "ReturnRMS":
        """Return the statistics with `returns` [T, N, 2] averaged in at the fraction `weight`."""
        mean_square = jax.lax.pmean(jnp.square(returns).mean((0, 1)), axis)
        return ReturnRMS(self.mean_square + weight * (mean_square - self.mean_square), returns[-1])

    def get_scale(self, shaping_weight: Array) -> Array:
        """Return the divisor of rewards, which is 1 until a reward is nonzero."""
        unshaped, shaped = jnp.sqrt(self.mean_square)
        scale = shaping_weight * shaped + (1 - shaping_weight) * unshaped
        return jnp.where(scale > 0, scale, 1.0)
