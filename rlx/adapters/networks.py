"""Two networks that only stored runs use. `Entities` and `Board` generalize them."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rlx.networks import MLP, Tower
from rlx.networks.layers import ACTOR_GAIN
from rlx.spaces import Space
from rlx.types import Observation


class PerItem(nn.Module):
    """A network that scores each item from its features and the mean over all items.

    Each leaf of the observation has one entry per action, [B, num_actions, ...].
    """

    width: int = 32

    @nn.compact
    def __call__(self, obs: Observation, space: Space) -> tuple[Array, Array]:
        leaves = [x.reshape(len(x), space.num_logits, -1) for x in jax.tree.leaves(obs)]
        items = Tower((self.width,), "relu", self.width)(jnp.concatenate(leaves, axis=-1))
        summary = nn.relu(items).mean(1)
        scored = nn.relu(items + nn.Dense(self.width)(summary)[:, None])
        logits = Tower((), "relu", 1, ACTOR_GAIN)(scored)
        return logits[..., 0], Tower((self.width,), "relu", 1)(summary)[..., 0]


class AroundHead(nn.Module):
    """An MLP for jumanji's Snake, on a window around the head and the offset of the fruit.

    It reads the raw channels of the grid, so observations must not be normalized.
    """

    radius: int = 3
    hidden: Sequence[int] = (64, 64)

    @nn.compact
    def __call__(self, obs: Observation, space: Space) -> tuple[Array, Array]:
        body, head, _, fruit, age = jnp.unstack(obs["grid"], axis=-1)
        offsets = jnp.arange(-self.radius, self.radius + 1)[:, None]
        selectors, fruit_features = [], []
        for other_axis in (2, 1):
            projection = head.sum(other_axis)
            head_index = projection.argmax(-1)
            selectors.append(
                head_index[:, None, None] + offsets == jnp.arange(projection.shape[-1])
            )
            fruit_offset = fruit.sum(other_axis).argmax(-1) - head_index
            fruit_features += [jnp.sign(fruit_offset), fruit_offset / projection.shape[-1]]
        # Cells of the window outside the grid are 0, which means occupied.
        windows = [
            jnp.einsum("byr,brc,bxc->byx", selectors[0], x, selectors[1]) for x in (1 - body, age)
        ]
        return MLP(self.hidden, "relu")([*windows, *fruit_features, body.mean((1, 2))], space)
