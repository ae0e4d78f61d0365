"""Convolutional networks."""

from collections.abc import Sequence
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rlx.backend import get_layer_backend
from rlx.networks.layers import HIDDEN_GAIN, Activation, flatten, get_activation
from rlx.networks.mlp import apply_actor_critic
from rlx.spaces import Space
from rlx.types import Observation


def _apply_max_pool(image: Array, size: int) -> Array:
    batch, height, width, channels = image.shape
    rows, columns = height // size, width // size
    if not rows * columns:
        raise ValueError(f"pool={size} exceeds the size of a feature map, {(height, width)}")
    cropped = image[:, : rows * size, : columns * size]
    return cropped.reshape(batch, rows, size, columns, size, channels).max((2, 4))


class _Filters(nn.Module):
    """The kernel and the bias of one convolution."""

    channels: int
    size: int

    @nn.compact
    def __call__(self, input_channels: int) -> tuple[Array, Array]:
        shape = (self.size, self.size, input_channels, self.channels)
        kernel = self.param("kernel", nn.initializers.orthogonal(HIDDEN_GAIN), shape, jnp.float32)
        return kernel, self.param("bias", nn.initializers.zeros, (self.channels,), jnp.float32)


class CNN(nn.Module):
    """A separate actor and critic, each with convolutions followed by hidden layers.

    Leaves of `obs` with shape [H, W, C] or [H, W] are convolved. The other leaves, and
    `critic_obs`, are flattened and enter at the first hidden layer.

    Attributes:
        channels: The number of output channels of each convolution.
        kernels: The kernel size of each convolution.
        pool: The size of the max pooling after each convolution, or 1 for no pooling.
        padding: "valid" shrinks the image, and "same" keeps its size.
        hidden: The width of each hidden layer.
        activation: The activation function after each convolution and hidden layer.
    """

    channels: Sequence[int] = (16, 32)
    kernels: Sequence[int] = (3, 3)
    pool: int = 1
    padding: Literal["valid", "same"] = "valid"
    hidden: Sequence[int] = (128,)
    activation: Activation = "relu"

    takes_indices = False

    @nn.compact
    def __call__(
        self, obs: Observation, space: Space, critic_obs: Observation = None
    ) -> tuple[Array, Array]:
        leaves = jax.tree.leaves(obs)
        if len(self.channels) != len(self.kernels):
            raise ValueError(
                f"channels {self.channels} and kernels {self.kernels} differ in length"
            )
        if self.padding not in ("valid", "same"):
            raise ValueError(f"padding must be valid or same, not {self.padding!r}")
        if all(leaf.ndim < 3 for leaf in leaves):
            raise ValueError(
                "CNN needs an observation of shape [H, W, C] or [H, W], "
                f"but the shapes are {[leaf.shape[1:] for leaf in leaves]}"
            )
        actor, critic = zip(*map(self._encode_leaf, leaves, range(len(leaves))), strict=True)
        return apply_actor_critic(self, space, flatten(actor), flatten(critic), critic_obs)

    def _encode_leaf(self, leaf: Array, index: int) -> list[Array]:
        """Return the actor's and the critic's features of `leaf`, number `index` in `obs`."""
        if leaf.ndim < 3 or not self.channels:
            return [leaf, leaf]
        prefixes = f"actor{index}", f"critic{index}"
        images = self._apply_layer(leaf.reshape(*leaf.shape[:3], -1), 0, prefixes)
        for layer in range(1, len(self.channels)):
            pairs = zip(images, prefixes, strict=True)
            images = [self._apply_layer(image, layer, [prefix])[0] for image, prefix in pairs]
        return images

    def _apply_layer(self, image: Array, layer: int, prefixes: Sequence[str]) -> list[Array]:
        """Convolve `image` with the filters of each of `prefixes`, in one fused convolution."""
        channels, size = self.channels[layer], self.kernels[layer]
        if self.padding == "same":
            border = ((size - 1) // 2, size // 2)
            image = jnp.pad(image, ((0, 0), border, border, (0, 0)))
        if min(image.shape[1:3]) < size:
            raise ValueError(
                f"kernels[{layer}]={size} exceeds the size of its input, {image.shape[1:3]}"
            )
        filters = [
            _Filters(channels, size, name=f"{prefix}_conv{layer}")(image.shape[-1])
            for prefix in prefixes
        ]
        kernel, bias = (jnp.concatenate(parts, -1) for parts in zip(*filters, strict=True))
        image = get_layer_backend().convolve(image.astype(kernel.dtype), kernel) + bias
        if self.pool > 1:
            image = _apply_max_pool(image, self.pool)
        return jnp.split(get_activation(self.activation)(image), len(prefixes), -1)
