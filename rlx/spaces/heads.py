"""The probability distribution of one head of an action."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx.masking import Softmax, masked_greedy, masked_quantile
from rlx.spaces.truncated_normal import TruncatedNormal

_MAX_SMALL_SIZE = 16  # up to this size, kernel launches cost more than a head's arithmetic


@dataclass(frozen=True)
class Head(ABC):
    """One component of an action, sampled from logits [*units, size].

    Attributes:
        size: The number of logits per unit.
        units: The sizes of the axes over which the head is repeated, once per unit.
        parents: The indices of the earlier heads on whose choices this head depends.
        optional: Whether all its units may be inactive without an empty-mask error.
        axes: If it chooses among combinations, the number of choices of each component.
    """

    size: int
    units: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    optional: bool = False
    axes: tuple[int, ...] = ()

    choice_ndim = 0

    @property
    @abstractmethod
    def noise_size(self) -> int:
        """The number of uniform random numbers that one unit's choice needs."""

    @property
    @abstractmethod
    def stack_key(self) -> Hashable:
        """The key by which heads are stacked, so that one set of kernels serves them all."""

    @abstractmethod
    def sample_choice(self, logits: Array, legal: Array, uniform: Array | None) -> Array:
        """Sample a choice for each unit, or return the mode if `uniform` is None."""

    @abstractmethod
    def score_choice(self, logits: Array, legal: Array, choice: Array) -> tuple[Array, Array]:
        """Return the log-probability of `choice` [...] and the entropy."""

    @abstractmethod
    def compute_distribution(self, logits: Array, legal: Array) -> Array:
        """Return the probability of each choice, or the means and then the standard deviations."""

    def specialize_for_mask(self, legal: Array) -> "Head":
        """Return the head that handles masks with the shape of `legal`."""
        return self

    def remove_mask(self, legal: Array) -> Array:
        """Return a mask with the shape of `legal` that allows every choice."""
        return jnp.ones_like(legal)

    def is_active(self, legal: Array) -> Array:
        """Return whether the mask `legal` [..., size] leaves a choice."""
        return jnp.ones(legal.shape[:-1], bool)

    def is_illegal(self, legal: Array, choice: Array) -> Array:
        """Return whether the head is active and the mask `legal` forbids `choice`."""
        return jnp.zeros(legal.shape[:-1], bool)


class Categorical(Head):
    """A categorical distribution over `size` choices, with a mask [*units, size]."""

    @property
    def noise_size(self) -> int:
        return self.size if self.size <= _MAX_SMALL_SIZE else 1

    @property
    def stack_key(self) -> Hashable:
        return self.units, max(self.size, _MAX_SMALL_SIZE)

    def sample_choice(self, logits: Array, legal: Array, uniform: Array | None) -> Array:
        if uniform is None:
            return masked_greedy(logits, legal)
        if self.size > _MAX_SMALL_SIZE:
            return masked_quantile(uniform[..., 0], logits, legal)
        return masked_greedy(logits - jnp.log(-jnp.log(uniform)), legal)  # Gumbel-max

    def score_choice(self, logits: Array, legal: Array, choice: Array) -> tuple[Array, Array]:
        softmax = Softmax.from_logits(logits, legal)
        one_hot = choice[..., None] == jnp.arange(legal.shape[-1])
        return softmax.compute_log_prob(one_hot), softmax.entropy

    def compute_distribution(self, logits: Array, legal: Array) -> Array:
        softmax, is_inactive = Softmax.from_logits(logits, legal), ~self.is_active(legal)[..., None]
        return jnp.where(
            is_inactive, np.arange(self.size) == 0, softmax.weights / softmax.total[..., None]
        )

    def is_active(self, legal: Array) -> Array:
        return legal.sum(-1, dtype=jnp.float32) > 0  # on a CPU, `sum` is faster than `any`

    def is_illegal(self, legal: Array, choice: Array) -> Array:
        allowed = jnp.take_along_axis(legal, choice[..., None], -1, mode="fill", fill_value=False)
        return self.is_active(legal) & ~(allowed[..., 0] & (choice >= 0))


@dataclass(frozen=True)
class Gaussian(Head):
    """A diagonal Gaussian. Its logits are the means and then the log standard deviations.

    Logits of 0 give the mean `center` and the standard deviation `scale`. Its mask is empty.
    `limits` has the lower and then the upper bounds of the action space.
    """

    center: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    limits: tuple[float, ...] = ()

    choice_ndim = 1

    @property
    def noise_size(self) -> int:
        return self.size // 2

    @property
    def stack_key(self) -> Hashable:
        return replace(self, limits=())

    def specialize_for_mask(self, legal: Array) -> Head:
        return TruncatedGaussian(**vars(self)) if legal.shape[-1] else self

    def sample_choice(self, logits: Array, legal: Array, uniform: Array | None) -> Array:
        mean, log_std = self._compute_parameters(logits)
        if uniform is None:
            return mean
        return mean + jnp.exp(log_std) * (math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1))

    def score_choice(self, logits: Array, legal: Array, choice: Array) -> tuple[Array, Array]:
        mean, log_std = self._compute_parameters(logits)
        z, log_scale = (choice - mean) * jnp.exp(-log_std), log_std + math.log(2 * math.pi) / 2
        return -(0.5 * z**2 + log_scale).sum(-1), (0.5 + log_scale).sum(-1)

    def compute_distribution(self, logits: Array, legal: Array) -> Array:
        mean, log_std = self._compute_parameters(logits)
        return jnp.concatenate([mean, jnp.exp(log_std)], -1)

    def _compute_parameters(self, logits: Array) -> tuple[Array, Array]:
        mean, log_std = jnp.split(logits, 2, axis=-1)
        center, scale = (np.array(x, np.float32) for x in (self.center, self.scale))
        # Actions are clipped, so the entropy bonus would increase an unclipped log_std forever.
        return mean * scale + center, jnp.log(scale) + jnp.clip(log_std, -10.0, 5.0)


class TruncatedGaussian(Gaussian):
    """A Gaussian whose mask, float32 [*units, size], has the lower and then the upper bounds.

    Like a masked softmax, it is renormalized over the legal actions. It is inactive if any lower
    bound exceeds its upper bound.
    """

    @property
    def stack_key(self) -> Hashable:
        return self

    def sample_choice(self, logits: Array, legal: Array, uniform: Array | None) -> Array:
        distribution = self._make_distribution(logits, legal)
        return distribution.mode if uniform is None else distribution.compute_quantile(uniform)

    def score_choice(self, logits: Array, legal: Array, choice: Array) -> tuple[Array, Array]:
        log_density, entropy = self._make_distribution(logits, legal).score_value(choice)
        return log_density.sum(-1), entropy.sum(-1)

    def remove_mask(self, legal: Array) -> Array:
        return jnp.broadcast_to(np.array(self.limits, np.float32), legal.shape)

    def is_active(self, legal: Array) -> Array:
        return jnp.less_equal(*jnp.split(legal, 2, axis=-1)).all(-1)

    def is_illegal(self, legal: Array, choice: Array) -> Array:
        low, high = jnp.split(legal, 2, axis=-1)
        return self.is_active(legal) & ~((low <= choice) & (choice <= high)).all(-1)

    def _make_distribution(self, logits: Array, legal: Array) -> TruncatedNormal:
        mean, log_std = self._compute_parameters(logits)
        bounds = jnp.split(jnp.where(self.is_active(legal)[..., None], legal, 0), 2, axis=-1)
        return TruncatedNormal(mean, jnp.exp(log_std), *bounds)
