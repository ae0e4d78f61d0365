"""The layers and the input helpers that the networks share."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from rlx.backend import CompressedInputs, get_layer_backend
from rlx.errors import make_name_error
from rlx.types import Observation, PyTree

Activation = Literal["tanh", "relu", "silu", "gelu"]
HIDDEN_GAIN = math.sqrt(2)
ACTOR_GAIN = 0.01  # so that the initial policy is close to uniform
_ACTIVATIONS = {"tanh": nn.tanh, "relu": nn.relu, "silu": nn.silu, "gelu": nn.gelu}


def get_activation(name: str) -> Callable[[Array], Array]:
    """Return the activation function called `name`."""
    if name not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {name!r}")
    return _ACTIVATIONS[name]


def flatten(obs: Observation, batch_axes: int = 1) -> Array:
    """Flatten and concatenate the leaves of a batched observation.

    Args:
        obs: A pytree of arrays [B, ...]. An entry that is None is skipped.
        batch_axes: The number of leading axes to keep: 2 for sequences [T, B, ...].

    Returns:
        An array [B, features].
    """
    backend = get_layer_backend()
    return jnp.concatenate([backend.flatten(x, batch_axes) for x in jax.tree.leaves(obs)], axis=-1)


def append_critic_obs(features: Array, critic_obs: Observation) -> Array:
    """Concatenate `features` [..., F] with the flattened `critic_obs`, unless that is None."""
    return features if critic_obs is None else flatten([features, critic_obs], features.ndim - 1)


def _sample_orthogonal(key: Array, shapes: Sequence[tuple[int, int]]) -> list[Array]:
    """Return an orthogonal matrix of each of `shapes`. A single PRNG call compiles faster."""
    ends = list(accumulate(map(math.prod, shapes)))
    samples = jnp.split(jax.random.normal(key, ends[-1:], jnp.float32), ends[:-1])
    tall = (
        _multiply_reflections(x.reshape(max(shape), -1))
        for x, shape in zip(samples, shapes, strict=True)
    )
    return [q if q.shape == shape else q.T for q, shape in zip(tall, shapes, strict=True)]


@jax.default_matmul_precision("highest")
def _multiply_reflections(normal: Array) -> Array:
    """Return uniformly random orthonormal columns, from samples `normal` [M, N] with M ≥ N.

    They are a product of N Householder reflections (Stewart, 1980). A QR decomposition gives the
    same distribution, but calls LAPACK, whose threads compete with those of XLA.
    """
    size = normal.shape[1]
    if not size:
        return normal
    x, identity = jnp.tril(normal), jnp.eye(len(normal), size, dtype=bool)
    v = jnp.where(identity, abs(x) + jnp.linalg.norm(x, axis=0), x)
    gram = v.T @ v

    def back_substitute(iteration: Array, solution: Array) -> Array:
        k = size - 1 - iteration
        row = 2 * (v[:size, k] - gram[k] @ solution) / gram[k, k]
        return jax.lax.dynamic_update_index_in_dim(solution, row, k, 0)

    solution = jax.lax.fori_loop(0, size, back_substitute, jnp.zeros_like(gram))
    return (v @ solution - identity) * jnp.sign(normal[0])  # `v` is independent of these signs


def make_dense(features: int, kernel_init: nn.initializers.Initializer) -> nn.Dense:
    """Return a dense layer that uses the matrix product of the back end."""
    return nn.Dense(
        features, kernel_init=kernel_init, dot_general=_apply_matmul, promote_dtype=_promote_dtype
    )


def _apply_matmul(inputs: PyTree, weights: Array, *_: object, **__: object) -> Array:
    return get_layer_backend().matmul(inputs, weights)


def _promote_dtype(
    *args: PyTree, dtype: DTypeLike | None = None, inexact: bool = True
) -> list[Any]:
    """Cast the inputs and parameters `args` to one dtype. `CompressedInputs` need no cast."""
    if isinstance(args[0], CompressedInputs):
        return list(args)
    return nn.dtypes.promote_dtype(*args, dtype=dtype, inexact=inexact)


def make_linear(features: int, gain: float = 1.0) -> nn.Dense:
    """Return a dense layer that initially scales its inputs by about `gain`."""
    return make_dense(features, nn.initializers.variance_scaling(gain**2, "fan_in", "uniform"))


def apply_hidden_layer(x: Array, features: int) -> Array:
    """Apply a new dense layer of width `features` and a ReLU to `x`, within a compact module."""
    return nn.relu(make_linear(features, HIDDEN_GAIN)(x))


def get_named_leaves(obs: Observation) -> dict[str, Array]:
    """Return the arrays of `obs` by path, such as "ems.x1". A single array is named "obs"."""
    return {
        "_".join(jax.tree_util.keystr(path, simple=True, separator=".").split()) or "obs": leaf
        for path, leaf in jax.tree.leaves_with_path(obs)
    }


def select_leaves(obs: Observation, ignore: str, required: str) -> dict[str, Array]:
    """Return the named arrays of `obs`, except those in `ignore`.

    `ignore` and `required` are space-separated names. Raise ValueError if `obs` lacks one of them.
    """
    leaves = get_named_leaves(obs)
    for name in f"{ignore} {required}".split():
        if name not in leaves:
            raise make_name_error("array of the observation", name, leaves)
    return {name: x for name, x in leaves.items() if name not in ignore.split()}


def to_features(x: Array, item_axes: int) -> Array:
    """Convert `x` [B, *counts, ...] to floats [B, *counts, F], with `item_axes` counts."""
    x = jnp.asarray(x)
    x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
    return x.reshape(*x.shape[: 1 + item_axes], -1)


class Tower(nn.Module):
    """An MLP block: hidden layers and a linear output, [..., features] -> [..., outputs].

    The initial weights are orthogonal, with a gain of √2 in the hidden layers.

    Attributes:
        hidden: The width of each hidden layer.
        activation: The activation function of the hidden layers.
        outputs: The width of the output layer.
        output_gain: The gain of the initial weights of the output layer.
    """

    hidden: Sequence[int]
    activation: Activation
    outputs: int
    output_gain: float = 1.0

    @nn.compact
    def __call__(self, x: Array, with_hidden: bool = False) -> Any:
        """Return the output for `x`, and with `with_hidden` also the last hidden layer."""
        widths = (*self.hidden, self.outputs)
        if min(widths) < 1:
            raise ValueError(
                f"a layer needs at least one unit, but hidden and outputs are {widths}"
            )
        kernels: Sequence[Array | float] = [0.0] * len(widths)
        if not self.has_variable("params", "Dense_0"):
            shapes = list(pairwise((x.shape[-1], *widths)))
            kernels = _sample_orthogonal(self.make_rng("params"), shapes)
        for width, kernel in zip(self.hidden, kernels, strict=False):
            x = make_dense(width, nn.initializers.constant(HIDDEN_GAIN * kernel))(x)
            x = get_activation(self.activation)(x)
        y = make_dense(self.outputs, nn.initializers.constant(self.output_gain * kernels[-1]))(x)
        return (y, x) if with_hidden else y
