"""A KL penalty that keeps the policy close to a reference policy."""

import jax.numpy as jnp
from jax import Array

from rlx.env import Env
from rlx.policy.policy import Outputs, Policy
from rlx.ppo import Batch, Extension, Rollout
from rlx.spaces.heads import Categorical, Head
from rlx.types import Metrics, PyTree

_MIN_PROBABILITY = 1e-30  # illegal actions have probability 0 under both policies


class ReferenceKL(Extension):
    """Adds `weight` × KL(policy ‖ reference) to the loss, and logs it as "reference_kl".

    The divergence is exact for each head, over its legal choices, given the earlier choices. For a
    continuous head with `Bounds`, it is that of the Gaussians before their truncation.

    Attributes:
        weight: The coefficient of the penalty.
        reference: A policy with the same action space. The default is the initial policy, which
            comes from a warm start or from imitation if the run has one.
    """

    weight: float = 0.1
    reference: Policy | None = None

    def init_sized_state(self, policy: Policy, env: Env, num_envs: int) -> PyTree:
        if (reference := self.reference or policy).space != policy.space:
            raise ValueError(f"reference has the space {reference.space}, not {policy.space}")
        player_axis = (env.num_players,) if env.num_players > 1 else ()
        frozen = {"params": policy.params, "obs_moments": policy.obs_moments}
        return {
            "frozen": None if self.reference else frozen,
            "memory": reference.initial_memory((num_envs, *player_axis)),
        }

    def process_batch(
        self, state: PyTree, policy: Policy, rollout: Rollout, batch: Batch
    ) -> tuple[PyTree, Batch, Metrics]:
        reference = self.reference or policy.replace(**state["frozen"])
        outputs, memory = batch._replace(critic_obs=None).unroll_policy(reference, state["memory"])
        distributions = _compute_distributions(reference, outputs, batch)
        return state | {"memory": memory}, batch.add_extras(reference=distributions), {}

    def compute_loss(self, policy: Policy, outputs: Outputs, batch: Batch) -> Metrics:
        distributions = _compute_distributions(policy, outputs, batch)
        per_head = map(_compute_kl, policy.space.heads, distributions, batch.extras["reference"])
        divergence = sum(x.reshape(*batch.first.shape, -1).sum(-1) for x in per_head)
        return {"reference_kl": self.weight * jnp.asarray(divergence)}


def _compute_distributions(policy: Policy, outputs: Outputs, batch: Batch) -> list[Array]:
    return policy.space.compute_probabilities(policy.get_head_logits(outputs), batch.decision)


def _compute_kl(head: Head, p: Array, q: Array) -> Array:
    """Return the summands of KL(p ‖ q), from probabilities or from means and deviations."""
    if isinstance(head, Categorical):
        return p * (jnp.log(p + _MIN_PROBABILITY) - jnp.log(q + _MIN_PROBABILITY))
    (p_mean, p_std), (q_mean, q_std) = jnp.split(p, 2, axis=-1), jnp.split(q, 2, axis=-1)
    return jnp.log(q_std / p_std) + (p_std**2 + (p_mean - q_mean) ** 2) / (2 * q_std**2) - 0.5
