"""The clipped PPO loss (Schulman et al., arXiv 1707.06347), under the masks of the rollout."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx.policy.policy import Outputs, Policy
from rlx.ppo.batch import Batch
from rlx.ppo.settings import Settings
from rlx.types import Metrics

_MAX_LOG_RATIO = 20.0  # above any clip range; it keeps the ratio and its gradient finite


def compute_ppo_loss(
    settings: Settings, policy: Policy, outputs: Outputs, batch: Batch
) -> tuple[Array, Metrics]:
    """Return the loss of each sample and its metrics, [T, B] each."""
    logits, old_log_prob = policy.get_head_logits(outputs), batch.log_prob
    score = policy.space.score_with_regime(
        settings.masking, logits, batch.decision, settings.condition_heads
    )
    if batch.unit_weight is None:  # the whole action is one unit
        score, old_log_prob = jax.tree.map(
            lambda x: x.sum(-1, keepdims=True), (score, old_log_prob)
        )

    advantage = jnp.broadcast_to(batch.advantage[..., None], old_log_prob.shape)
    epsilon = settings.clip_epsilon
    policy_loss = batch.sum_over_units(
        clipped_policy_loss(score.log_prob, old_log_prob, advantage, clip_epsilon=epsilon)
    )
    value_loss = compute_value_loss(outputs.value, batch.value, batch.target, settings.value_clip)
    entropy = batch.sum_over_units(score.entropy)
    loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
    metrics = {
        "policy_loss": policy_loss,
        "entropy": entropy,
        "approx_kl": batch.sum_over_units(_estimate_kl(score.log_prob, old_log_prob)),
        "clip_fraction": batch.sum_over_units(
            jnp.abs(_compute_ratio(score.log_prob, old_log_prob) - 1) > epsilon
        ),
        "value_loss": value_loss,
    }
    if settings.masking == "off-policy":
        legal_log_prob = batch.sum_over_units(score.log_prob - score.old_log_prob)
        loss -= settings.legality_weight * legal_log_prob
        if settings.kl_limit is not None:  # here approx_kl is positive for an unchanged policy
            divergence = _estimate_kl(score.old_log_prob, old_log_prob)
            metrics["masked_kl"] = batch.sum_over_units(divergence)
    return loss, metrics


def clipped_policy_loss(
    log_prob: Array, old_log_prob: Array, advantage: Array, *, clip_epsilon: ArrayLike
) -> Array:
    """Compute −min(ρ A, clip(ρ, 1 − ε, 1 + ε) A), where ρ is the probability ratio.

    Args:
        log_prob: The log-probabilities of the actions under the current policy, [...].
        old_log_prob: Their log-probabilities under the policy that sampled them, [...].
        advantage: The advantages A, [...].
        clip_epsilon: The clip range ε.

    Returns:
        The loss of each sample, [...].

    >>> float(clipped_policy_loss(jnp.log(0.9), jnp.log(0.3), jnp.ones(()), clip_epsilon=0.25))
    -1.25
    """
    chex.assert_equal_shape([log_prob, old_log_prob, advantage])
    ratio = _compute_ratio(log_prob, old_log_prob)
    clipped = jnp.clip(ratio, 1 - jnp.asarray(clip_epsilon), 1 + jnp.asarray(clip_epsilon))
    return -jnp.minimum(ratio * advantage, clipped * advantage)


def compute_value_loss(value: Array, old_value: Array, target: Array, clip: float | None) -> Array:
    """Return half the squared error, [...], or that of the clipped value if it is larger."""
    error = jnp.square(value - target)
    if clip is not None:
        clipped = old_value + jnp.clip(value - old_value, -clip, clip)
        error = jnp.maximum(error, jnp.square(clipped - target))
    return 0.5 * error


def _estimate_kl(log_prob: Array, old_log_prob: Array) -> Array:
    return _compute_ratio(log_prob, old_log_prob) - 1 - (log_prob - old_log_prob)


def _compute_ratio(log_prob: Array, old_log_prob: Array) -> Array:
    return jnp.exp(jnp.minimum(log_prob - old_log_prob, _MAX_LOG_RATIO))
