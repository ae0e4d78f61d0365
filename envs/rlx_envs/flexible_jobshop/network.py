"""A flexible job-shop network whose parameter shapes do not depend on the instance size."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

import rlx
from rlx_envs.flexible_jobshop.features import Observation

_NON_CANDIDATE_OFFSET = -10.0  # logit of other machines, relative to the job's last candidate


class PairScorer(nn.Module):
    """An actor MLP that scores candidate machines, and a critic MLP on the global features.

    Returns logits [B, jobs * machines] and values [B]. The critic also reads `critic_obs`, if the
    environment provides it.

    Attributes:
        hidden: The hidden layer widths of the actor.
    """

    hidden: Sequence[int] = (32, 32)

    scores_combinations = True

    @nn.compact
    def __call__(
        self, obs: Observation, space: rlx.spaces.Joint, critic_obs: object = None
    ) -> tuple[Array, Array]:
        actor = rlx.networks.Tower(self.hidden, "relu", 1, output_gain=0.01, name="actor")
        critic = rlx.networks.Tower((64, 64), "relu", 1, output_gain=0.1, name="critic")
        rows = obs.candidates.reshape(-1, obs.candidates.shape[-1])
        scores = actor(rows).reshape(obs.machines.shape)  # [B, candidates, jobs]
        logits = scores[:, -1, :, None] + _NON_CANDIDATE_OFFSET
        for score, machine in zip(
            *(jnp.unstack(x, axis=1) for x in (scores, obs.machines)), strict=True
        ):
            logits = jnp.where(
                machine[..., None] == jnp.arange(space.sizes[1]), score[..., None], logits
            )
        logits = logits.reshape(len(logits), -1)
        return logits, critic(rlx.networks.flatten([obs.shop, critic_obs]))[:, 0]
