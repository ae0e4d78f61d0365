"""The mean of a quantity over recent episodes, which is the input of both controllers."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class RecentMean(NamedTuple):
    """An exponential moving average, in which each episode of an update has the same weight."""

    mean: Array
    weight: Array  # the sum of the weights of the episodes

    @classmethod
    def from_shape(cls, shape: tuple[int, ...] = ()) -> "RecentMean":
        """Return the estimate before the first episode."""
        return cls(jnp.zeros(shape, jnp.float32), jnp.zeros((), jnp.float32))

    def add_episodes(self, total: Array, count: Array, decay: Array | float) -> "RecentMean":
        """Multiply the weights by `decay`, and add `count` episodes with the sum `total`."""
        weight = self.weight * decay + count
        mean = self.mean + (total - count * self.mean) / jnp.maximum(weight, 1)
        return RecentMean(mean, weight)
