"""Feedback controllers that scale the learning rate and the entropy weight between updates."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from rlx.ppo.settings import Settings
from rlx.spaces import Space
from rlx.spaces.heads import Categorical
from rlx.types import Metrics

SettingsType = TypeVar("SettingsType", bound=Settings)

_MIN_RATE_FACTOR = 0.01
_WARM_START_RATE_FACTOR = 0.05
_MAX_ENTROPY_FACTOR = 30.0  # the masks of a good policy's states may make the floor unreachable


class Controllers(NamedTuple):
    """The state of the controllers for `kl_limit` and `entropy_floor`. Each field is a scalar."""

    rate_factor: Array  # at most 1
    entropy_factor: Array  # at least 1
    initial_entropy: Array  # of the first update

    @classmethod
    def from_settings(cls, settings: Settings, is_warm_start: bool = False) -> "Controllers | None":
        """Return the initial state, or None if `settings` enable no controller."""
        if settings.kl_limit is None and settings.entropy_floor is None:
            return None
        # A trained policy is sharp, so its first update could exceed the limit many times.
        is_reduced = is_warm_start and settings.kl_limit is not None
        return cls(
            jnp.float32(_WARM_START_RATE_FACTOR if is_reduced else 1),
            jnp.float32(1),
            jnp.float32(0),
        )

    def scale_settings(self, settings: SettingsType) -> SettingsType:
        """Return `settings` with the current factors applied."""
        rate = settings.learning_rate
        return settings.replace(
            learning_rate=Partial(_scale_schedule, rate, self.rate_factor)
            if callable(rate)
            else rate * self.rate_factor,
            entropy_weight=settings.entropy_weight * self.entropy_factor,
        )

    def adjust_factors(
        self, settings: Settings, space: Space, metrics: Metrics, update: Array
    ) -> "Controllers":
        """Return the state after `update`, which had the annealed `settings` and `metrics`."""
        rate_factor, entropy_factor = self.rate_factor, self.entropy_factor
        initial_entropy = jnp.where(update == 0, metrics["entropy"], self.initial_entropy)
        if settings.kl_limit is not None:
            # The divergence is quadratic in the rate, so this corrects half of the error.
            divergence = metrics.get("masked_kl", metrics["approx_kl"])
            step = (settings.kl_limit / jnp.maximum(divergence, 1e-9)) ** 0.25
            rate_factor = jnp.clip(rate_factor * jnp.clip(step, 0.5, 1.25), _MIN_RATE_FACTOR, 1)
        if settings.entropy_floor is not None and is_discrete(space):
            progress = jnp.minimum(
                jnp.float32(update) / settings.entropy_span / settings.num_updates, 1
            )
            floor = settings.entropy_floor * (1 - progress)
            deficit = floor - metrics["entropy"] / (initial_entropy + 1e-9)
            step = jnp.exp(jnp.clip(3 * deficit, -0.3, 0.7))
            entropy_factor = jnp.clip(entropy_factor * step, 1, _MAX_ENTROPY_FACTOR)
        return Controllers(rate_factor, entropy_factor, initial_entropy)


def is_discrete(space: Space) -> bool:
    """Return whether `entropy_floor` applies. A continuous entropy depends on the action's unit."""
    return all(isinstance(head, Categorical) for head in space.heads)


def _scale_schedule(schedule: Callable[[Array], Array], factor: Array, step: Array) -> Array:
    return factor * schedule(step)
