"""All random numbers of one update.

They come from one PRNG call. A call per step would be much slower, and each further call in a
program adds about ten kernels to compile.
"""

import math
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx.ppo.settings import Settings
from rlx.spaces import Space
from rlx.spaces.base import convert_bits_to_uniform
from rlx.types import MeshAxes


class RandomInputs(NamedTuple):
    """The random inputs of T steps in N environments, and of the gradient steps."""

    step_keys: Array  # [T, N]
    reset_keys: Array  # [T, N]
    action_noise: Array  # [T, N, space.noise_size]
    minibatches: Array  # indices of sequences, [gradient steps, minibatch size]


def get_next_key(key_data: Array) -> Array:
    """Return the key data of the next update. Consecutive keys give independent streams."""
    return key_data.at[1::2].add(1)  # an rbg key is two pairs of words, and both must change


def sample_random_inputs(
    settings: Settings, space: Space, key_data: Array, is_recurrent: bool, axis: MeshAxes
) -> RandomInputs:
    """Sample the inputs for this device's shard of the environments along `axis`."""
    length, num_envs, count = settings.rollout_length, settings.num_envs, settings.num_minibatches
    if axis:
        key_data = key_data.at[::2].add(jax.lax.axis_index(axis).astype(key_data.dtype))
        num_envs //= jax.lax.axis_size(axis)
    minibatch_size = (num_envs if is_recurrent else length * num_envs) // count
    key_bits, noise_bits, shuffle_bits = _sample_bits(
        key_data,
        (2, length, num_envs, len(key_data)),
        (length, num_envs, space.noise_size),
        (settings.num_epochs, 2 * minibatch_size + count),
    )
    step_keys, reset_keys = jax.random.wrap_key_data(key_bits)
    minibatches = shuffle_minibatches(shuffle_bits, count)
    return RandomInputs(step_keys, reset_keys, convert_bits_to_uniform(noise_bits), minibatches)


def _sample_bits(key_data: Array, *shapes: tuple[int, ...]) -> list[Array]:
    """Return random uint32 arrays. `split` yields at least two words per hash, and `bits` one."""
    ends = list(accumulate(map(math.prod, shapes)))
    keys = jax.random.split(jax.random.wrap_key_data(key_data), ends[-1] // len(key_data) + 1)
    parts = jnp.split(jax.random.key_data(keys).ravel(), ends)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]


def shuffle_minibatches(bits: Array, count: int) -> Array:
    """Map random `bits` [epochs, 2 * size + count] to sample indices [epochs * count, size].

    Each epoch arranges the indices as a matrix and rotates each column, each row, and each column
    again by random offsets. The position of every index is uniform, and no sort is needed.
    """
    size = (bits.shape[1] - count) // 2

    def shuffle_epoch(first: Array, second: Array, third: Array) -> Array:
        row = (jnp.arange(count, dtype=jnp.uint32)[:, None] + first % count) % count
        column = (jnp.arange(size, dtype=jnp.uint32) + (second % size)[row]) % size
        return (row + (third % count)[column]) % count * size + column

    offsets = jnp.split(bits, [size, size + count], axis=1)
    return jax.vmap(shuffle_epoch)(*offsets).reshape(-1, size)
