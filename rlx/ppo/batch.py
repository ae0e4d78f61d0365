"""The samples that the loss reads, and their construction from a rollout."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx.env import Env
from rlx.multiplayer.turns import skip_unknown_values, unroll_by_player
from rlx.player_axis import PlayerMemories, expand_player_axis, select_player
from rlx.policy.normalization import Moments
from rlx.policy.policy import Outputs, Policy
from rlx.ppo.advantages import gae
from rlx.ppo.rewards import Rewards
from rlx.ppo.rollout import Rollout
from rlx.ppo.settings import Settings
from rlx.ppo.values import compute_next_values, compute_values
from rlx.spaces import Decision
from rlx.types import Memory, MeshAxes, Observation, PyTree


class Batch(NamedTuple):
    """B sequences of T steps. Every array is [T, B, ...].

    A rollout gives B = `num_envs` and T = `rollout_length`. A minibatch has T = 1, unless the
    network is recurrent.

    Attributes:
        obs: The observations, before normalization.
        critic_obs: `TimeStep.critic_obs`, or None.
        memory: The recurrent state before each step, or None.
        first: Whether the step is the first of its episode.
        player: The index of the acting player, or None in a single-player environment.
        decision: The actions, with their masks.
        log_prob: Their log-probabilities during the rollout, for each unit: [T, B, U].
        value: The critic's values during the rollout, in units of `policy.reward_scale`.
        advantage: The advantages, in the same units until they are normalized.
        target: The critic's targets.
        sample_weight: Each step's weight in the loss: 0 if an opponent acted. None means 1.
        unit_weight: Each unit's weight in the loss, [T, B, U]. None means one ratio per action.
        extras: The arrays that extensions have added, by name.
    """

    obs: Observation
    critic_obs: Observation
    memory: Memory
    first: Array
    player: Array | None
    decision: Decision
    log_prob: Array
    value: Array
    advantage: Array
    target: Array
    sample_weight: Array | None
    unit_weight: Array | None
    extras: dict[str, PyTree]

    def add_extras(self, **extras: PyTree) -> "Batch":
        """Return this batch with further `extras`, each a pytree of arrays [T, B, ...]."""
        for name, extra in extras.items():
            shapes = [jnp.shape(x) for x in jax.tree.leaves(extra)]
            if any(shape[:2] != self.first.shape for shape in shapes):
                raise ValueError(
                    f"the extra {name} must have the leading axes {self.first.shape}, "
                    f"but has the shapes {shapes}"
                )
        return self._replace(extras=self.extras | extras)

    def unroll_policy(self, policy: Policy, memory: Memory = None) -> tuple[Outputs, Memory]:
        """Apply `policy` to the sequences.

        Args:
            policy: The learner, or another policy for the same environment.
            memory: The recurrent state of `policy` before the first step, [B, ...], or
                [B, num_players, ...] in a game. The default is that of the learner.

        Returns:
            The outputs [T, B, ...], and the recurrent state after the last step.
        """
        if memory is None and policy.initial_memory() is not None:
            memory = jax.tree.map(lambda x: x[0], self.memory)
        inputs = self.obs, memory, self.first, self.critic_obs
        if self.player is None or memory is None:
            return policy.unroll(*inputs)
        return unroll_by_player(policy, *inputs, self.player)

    def sum_over_units(self, x: Array) -> Array:
        """Reduce `x` [T, B, U] to [T, B], weighted by `unit_weight`."""
        return (x if self.unit_weight is None else x * self.unit_weight).sum(-1, dtype=jnp.float32)


def build_batch(
    settings: Settings, env: Env, policy: Policy, rollout: Rollout, rewards: Rewards, axis: MeshAxes
) -> Batch:
    """Run the critic and GAE over `rollout`. The advantages are not yet normalized."""
    turns, sample_weight, unit_weight = rollout.turns, None, None
    memory = PlayerMemories(env.num_players).get_memory(rollout.memory, turns.player)
    values = compute_values(policy, rollout, memory, settings.num_minibatches)
    next_values = compute_next_values(policy, rollout, values)
    if env.num_players == 1:
        reward, gamma = rewards.total[..., 0] / policy.reward_scale, rewards.discount[..., 0]
        steps = reward, values, next_values, rollout.terminated, rollout.truncated
        advantages = gae(*steps, gamma=gamma, gae_lambda=settings.gae_lambda)
    else:
        advantages = _estimate_game_advantages(
            settings, env, rollout, rewards, policy.reward_scale, values, next_values
        )
    if turns.is_learner is not None:
        advantages = jnp.where(turns.is_learner, advantages, 0.0)
        learner_fraction = jax.lax.pmean(turns.is_learner.mean(), axis)
        sample_weight = turns.is_learner / jnp.maximum(learner_fraction, 1e-9)
    if settings.per_unit_ratio and any(head.units for head in policy.space.heads):
        # Dividing by each step's own count would bias the gradient towards steps with few units.
        is_active = rollout.decision.active_units.astype(jnp.float32)
        unit_weight = is_active / jnp.maximum(jax.lax.pmean(is_active.sum(-1).mean(), axis), 1)
    return Batch(
        obs=rollout.obs,
        critic_obs=rollout.critic_obs,
        memory=rollout.memory,
        first=rollout.first,
        player=turns.player if env.num_players > 1 else None,
        decision=rollout.decision,
        log_prob=rollout.log_prob,
        value=values,
        advantage=advantages,
        target=advantages + values,
        sample_weight=sample_weight,
        unit_weight=unit_weight,
        extras={},
    )


def center_targets(batch: Batch, axis: MeshAxes) -> tuple[Batch, Array]:
    """Subtract the critic's mean error from the targets of `batch`, and return that error too.

    A network would fit this constant with its hidden features, so that it ranks states by the
    magnitude of their observations. Before the first reward, the policy would follow that ranking.
    """
    error = Moments.from_batch(batch.target - batch.value, axis, batch.sample_weight).mean
    return batch._replace(target=batch.target - error), error


def normalize_advantages(batch: Batch, axis: MeshAxes) -> Batch:
    """Return `batch` with advantages of mean 0 and variance 1 over the learner's steps."""
    mean, variance = Moments.from_batch(batch.advantage, axis, batch.sample_weight)
    return batch._replace(advantage=Moments(mean, variance + 1e-8).to_z_score(batch.advantage))


def _estimate_game_advantages(
    settings: Settings,
    env: Env,
    rollout: Rollout,
    rewards: Rewards,
    reward_scale: Array,
    values: Array,
    next_values: Array,
) -> Array:
    """Run GAE for every player, and return the advantage of the acting player at each step."""
    turns = rollout.turns
    values = expand_player_axis(values, turns.player, env.num_players)
    next_values = expand_player_axis(next_values, turns.next_player, env.num_players)
    terminated, truncated = (
        jnp.broadcast_to(x[..., None], values.shape)
        for x in (rollout.terminated, rollout.truncated)
    )
    is_zero_sum = all(x.ndim == 2 for x in (rollout.reward, *rollout.potential.values()))
    before, after = (rewards.shaping_weight * x / reward_scale for x in rewards.potentials)
    values, next_values, gae_lambda = skip_unknown_values(
        turns,
        (values, next_values),
        (before, after),
        truncated,
        settings.gae_lambda,
        is_symmetric=is_zero_sum and not env.hidden_information,
    )
    steps = rewards.total / reward_scale, values, next_values, terminated, truncated
    return select_player(gae(*steps, gamma=rewards.discount, gae_lambda=gae_lambda), turns.player)
