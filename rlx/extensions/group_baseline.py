"""A baseline from other episodes on the same instance (POMO; Kwon et al., arXiv 2010.16011)."""

import jax.numpy as jnp
from jax import Array

from rlx.env import static
from rlx.errors import require_integer
from rlx.player_axis import expand_player_axis, select_player
from rlx.policy.policy import Policy
from rlx.ppo import Batch, Extension, Rollout
from rlx.types import Metrics, PyTree


class GroupBaseline(Extension):
    """Resets groups of environments to the same instance, and compares their returns.

    The advantage of each step becomes its episode's undiscounted task return within the rollout,
    minus the mean of the other episodes on that instance. A step keeps its GAE advantage if its
    episode, or every other one on the instance, does not end within the rollout. The metric
    "group_baseline_fraction" is the fraction of steps that use the group's baseline.

    Attributes:
        group_size: The number of environments in a group. It must divide `num_envs`.
    """

    group_size: int = static(8)

    @property
    def reset_group_size(self) -> int:
        return require_integer("group_size", self.group_size, 2)

    def process_batch(
        self, state: PyTree, policy: Policy, rollout: Rollout, batch: Batch
    ) -> tuple[PyTree, Batch, Metrics]:
        length, num_envs = batch.first.shape
        reward, player = rollout.reward / policy.reward_scale, rollout.turns.player
        reward = expand_player_axis(reward, player, 1 if batch.player is None else 2)

        # Row k of these tables describes the k-th episode of each environment in this rollout.
        slot, env = jnp.cumsum(rollout.done, 0) - rollout.done, jnp.arange(num_envs)
        returns = jnp.zeros_like(reward).at[slot, env].add(reward)
        has_ended = jnp.zeros((length, num_envs), bool).at[slot, env].max(rollout.done)
        ids = jnp.zeros((length, num_envs), jnp.uint32).at[slot, env].max(rollout.episode_id)

        def split_groups(x: Array) -> Array:
            return x.reshape(length, -1, self.group_size, *x.shape[2:])

        is_peer = split_groups(ids)[..., None] == split_groups(ids)[..., None, :]
        is_peer &= split_groups(has_ended)[..., None, :] & ~jnp.eye(self.group_size, dtype=bool)
        peer_count = is_peer.sum(-1).reshape(length, num_envs)
        peer_sum = jnp.where(is_peer[..., None], split_groups(returns)[:, :, None], 0).sum(3)
        baseline = peer_sum.reshape(returns.shape) / jnp.maximum(peer_count, 1)[..., None]

        is_used = (has_ended & (peer_count > 0))[slot, env]
        advantage = select_player((returns - baseline)[slot, env], player)
        batch = batch._replace(advantage=jnp.where(is_used, advantage, batch.advantage))
        return state, batch, {"group_baseline_fraction": is_used.mean()}
