"""Generalized advantage estimation (Schulman et al., arXiv 1506.02438)."""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx.discounting import accumulate_discounted


def gae(
    reward: ArrayLike,
    value: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> Array:
    """Compute A[t] = δ[t] + γ λ A[t + 1] within each episode, where δ = r + γ V(s') − V(s).

    Args:
        reward: The reward of each step, [T, ...].
        value: V(s) of the state before each step, [T, ...].
        next_value: V(s') of the state after each step and before any reset, [T, ...].
        terminated: Whether the step terminated its episode, so that V(s') counts as 0, [T, ...].
        truncated: Whether the step truncated its episode, so that V(s') is used, [T, ...].
        gamma: A scalar, or one discount per step. It is negative where a zero-sum turn passes.
        gae_lambda: A scalar, or one value per step.

    Returns:
        The advantages, [T, ...]. The critic's target is their sum with `value`.

    >>> one = jnp.ones(1)
    >>> gae(one, 0 * one, 10 * one, one < 0, one > 0, gamma=0.5, gae_lambda=1.0).tolist()
    [6.0]
    """
    reward, value, next_value = (jnp.asarray(x, jnp.float32) for x in (reward, value, next_value))
    terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    chex.assert_equal_shape([reward, value, next_value, terminated, truncated])
    gamma = jnp.asarray(gamma, jnp.float32)
    td_error = reward + gamma * jnp.where(terminated, 0.0, next_value) - value
    decay = jnp.where(terminated | truncated, 0.0, gamma * jnp.asarray(gae_lambda, jnp.float32))
    initial = jnp.zeros(td_error.shape[1:], jnp.float32)
    return accumulate_discounted(td_error, decay, initial, reverse=True)
