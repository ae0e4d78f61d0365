"""A job-shop network whose parameter shapes do not depend on the instance size."""

from collections.abc import Sequence

import flax.linen as nn
from jax import Array

import rlx
from rlx_envs.jobshop.features import Observation


class JobScorer(nn.Module):
    """An actor MLP that scores each job, and a critic MLP that reads the global features.

    Maps observations [B, jobs, 24] and [B, 14] to logits [B, jobs] and values [B].
    The critic also reads `critic_obs`, if the environment provides it.

    Attributes:
        hidden: The hidden layer widths of each MLP.
    """

    hidden: Sequence[int] = (32, 32)

    @nn.compact
    def __call__(
        self, obs: Observation, space: rlx.spaces.Space, critic_obs: object = None
    ) -> tuple[Array, Array]:
        actor = rlx.networks.Tower(self.hidden, "relu", 1, output_gain=0.01, name="actor")
        critic = rlx.networks.Tower(self.hidden, "relu", 1, output_gain=0.1, name="critic")
        rows = obs.jobs.reshape(-1, obs.jobs.shape[-1])
        logits = actor(rows).reshape(obs.jobs.shape[:-1])
        return logits, critic(rlx.networks.flatten([obs.shop, critic_obs]))[:, 0]
