"""Invalid action masking (Huang and Ontañón, arXiv 2006.14171): the masked softmax, and regimes.

Each `masked_` function takes logits [..., A] and a mask [..., A], and reduces the last axis in
float32. A row with no legal action is inactive: its action and its entropy are 0. Leading axes
broadcast, but the last axis does not.
"""

from typing import Literal, NamedTuple, Protocol, TypeVar

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx.types import Action, Mask

_MIN_LOGIT = -1e30
_DecisionT = TypeVar("_DecisionT", covariant=True)

Regime = Literal["masked", "naive", "none", "off-policy"]
"""Where the mask applies: in sampling, and in the two probabilities of PPO's ratio.

| regime     | sampling | old probability | new probability |
|------------|----------|-----------------|-----------------|
| masked     | masked   | masked          | masked          |
| naive      | masked   | unmasked        | unmasked        |
| none       | unmasked | unmasked        | unmasked        |
| off-policy | masked   | masked          | unmasked        |
"""


def convert_mask(mask: Mask, shape: tuple[int, ...]) -> Array:
    """Return `mask` as a boolean array.

    Raise ValueError unless it has `shape` and only the values 0 and 1. A traced mask with other
    values cannot raise, so it becomes all False.
    """
    with jax.ensure_compile_time_eval():
        mask = jnp.asarray(mask)
    if mask.shape != shape:
        raise ValueError(f"the mask has shape {mask.shape}, but the actions need shape {shape}")
    return mask if mask.dtype == bool else (mask == 1) & check_binary(mask)


def check_binary(mask: ArrayLike) -> Array:
    """Return whether `mask` has only 0 and 1. Raise ValueError if a concrete `mask` does not."""
    with jax.ensure_compile_time_eval():
        is_binary = jnp.logical_or(jnp.equal(mask, 0), jnp.equal(mask, 1)).all()
    if not isinstance(is_binary, jax.core.Tracer) and not is_binary:
        raise ValueError(
            "the mask contains values other than 0 and 1, like an additive mask or a list of "
            "indices: use True for each legal action and False for each illegal action"
        )
    return is_binary


def _convert_inputs(logits: ArrayLike, mask: ArrayLike) -> tuple[Array, Array]:
    logits, mask = jnp.asarray(logits, jnp.float32), jnp.asarray(mask)
    if mask.shape[-1:] != logits.shape[-1:]:
        raise ValueError(
            f"the mask has shape {mask.shape}, but the logits have shape {logits.shape}"
        )
    chex.assert_axis_dimension_gt(logits, -1, 0)
    return logits, convert_mask(mask, mask.shape)


class Softmax(NamedTuple):
    """The distribution p = weights / total. Its gradient needs no further sum over the actions."""

    legal: Array
    shifted: Array  # the logits minus the largest legal logit, and _MIN_LOGIT where illegal
    weights: Array  # exp(shifted), and 0 where illegal
    total: Array  # [...], and 1 in an inactive row

    @classmethod
    def from_logits(cls, logits: ArrayLike, mask: ArrayLike) -> "Softmax":
        """Return the distribution over the actions that `mask` allows."""
        logits, legal = _convert_inputs(logits, mask)
        largest = jax.lax.stop_gradient(jnp.where(legal, logits, -jnp.inf)).max(-1, keepdims=True)
        # A finite lower bound keeps 0 * shifted at 0, also if a legal logit is -inf.
        shifted = logits - largest
        shifted = jnp.where(~legal | (shifted < _MIN_LOGIT), _MIN_LOGIT, shifted)
        weights = jnp.exp(shifted)
        total = weights.sum(-1)
        return cls(legal, shifted, weights, jnp.where(total == 0, 1.0, total))

    @property
    def entropy(self) -> Array:
        """The entropy −Σ p log p, [...]."""
        return jnp.log(self.total) - (self.weights * self.shifted).sum(-1) / self.total

    def compute_log_prob(self, one_hot: Array) -> Array:
        """Return log p of the choices `one_hot` [..., A], and 0 in an inactive row."""
        return jnp.where(one_hot & self.legal, self.shifted, 0.0).sum(-1) - jnp.log(self.total)


def masked_log_softmax(logits: ArrayLike, mask: ArrayLike) -> Array:
    """Return the log-probabilities of the softmax over the legal actions.

    >>> jnp.exp(masked_log_softmax(jnp.zeros(3), jnp.array([True, False, True]))).tolist()
    [0.5, 0.0, 0.5]

    Args:
        logits: Unnormalized log-probabilities, [..., A].
        mask: True for each legal action, [..., A].

    Returns:
        logit(a) − log Σ_legal exp(logit), and -inf where illegal, float32 [..., A].
    """
    p = Softmax.from_logits(logits, mask)
    return jnp.where(p.legal, p.shifted - jnp.log(p.total)[..., None], -jnp.inf)


def masked_entropy(logits: ArrayLike, mask: ArrayLike) -> Array:
    """Return the entropy of the softmax over the legal actions.

    Args:
        logits: Unnormalized log-probabilities, [..., A].
        mask: True for each legal action, [..., A].

    Returns:
        −Σ_legal p log p, float32 [...].
    """
    return Softmax.from_logits(logits, mask).entropy


def masked_kl(logits: ArrayLike, other_logits: ArrayLike, mask: ArrayLike) -> Array:
    """Return the divergence KL(p ‖ q) over the legal actions.

    Args:
        logits: The logits of p, [..., A].
        other_logits: The logits of q, [..., A].
        mask: True for each legal action, [..., A].

    Returns:
        Σ_legal p (log p − log q), float32 [...].
    """
    p, q = Softmax.from_logits(logits, mask), Softmax.from_logits(other_logits, mask)
    mean_difference = (p.weights * (p.shifted - q.shifted)).sum(-1) / p.total
    return mean_difference + jnp.log(q.total / p.total)


def masked_greedy(logits: ArrayLike, mask: ArrayLike) -> Array:
    """Return the legal action with the largest logit.

    Args:
        logits: Unnormalized log-probabilities, [..., A].
        mask: True for each legal action, [..., A].

    Returns:
        The index of the action, int32 [...].
    """
    logits, legal = _convert_inputs(logits, mask)
    # A legal action must rank above every illegal one, even if its logit is -inf or NaN.
    return jnp.where(legal, jnp.nan_to_num(logits), -jnp.inf).argmax(-1).astype(jnp.int32)


def masked_quantile(uniform: Array, logits: ArrayLike, mask: ArrayLike) -> Array:
    """Return the first legal action whose cumulative probability exceeds `uniform` [...].

    This is inverse transform sampling: it needs one random number for any number of actions.
    """
    legal, _, weights, _ = Softmax.from_logits(logits, mask)
    cumulative = jnp.cumsum(weights, -1)
    exceeds = (cumulative > uniform[..., None] * cumulative[..., -1:]) & (weights > 0)
    # If rounding or a NaN leaves no such action, fall back to a mode, then to any legal action.
    rank = jnp.where(exceeds, 0, jnp.where(weights == 1, 1, jnp.where(legal, 2, 3)))
    size = weights.shape[-1]
    return ((rank * size + jnp.arange(size)).min(-1) % size).astype(jnp.int32)


def masked_sample(key: Array, logits: ArrayLike, mask: ArrayLike) -> Array:
    """Sample a legal action.

    Args:
        key: A PRNG key.
        logits: Unnormalized log-probabilities, [..., A].
        mask: True for each legal action, [..., A].

    Returns:
        The index of the action, int32 [...].
    """
    logits, legal = _convert_inputs(logits, mask)
    batch_shape = jnp.broadcast_shapes(logits.shape, legal.shape)[:-1]
    return masked_quantile(jax.random.uniform(key, batch_shape), logits, legal)


class ActionValidator(Protocol[_DecisionT]):
    """The method of `rlx.spaces.Space` that `judge` calls. That package imports this module."""

    def judge(self, mask: Mask, action: Action) -> _DecisionT:
        """Validate `action` against `mask`."""


def judge(space: ActionValidator[_DecisionT], mask: Mask, action: Action) -> _DecisionT:
    """Validate one action against its mask.

    Args:
        space: The action space, from `rlx.spaces`.
        mask: The legal actions, in the format of `space`.
        action: One action, without batch axes.

    Returns:
        An `rlx.spaces.Decision`. Its `illegal` is True if `mask` forbids `action`.
    """
    return space.judge(mask, action)
