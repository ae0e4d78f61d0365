"""A matrix product whose gradient runs on XLA's fast CPU kernels.

Those kernels take no transposed left operand, which the derived gradient of the weights has.
"""

import math

import jax
from jax import Array
from jax.lax import optimization_barrier

from rlx.backend.jax_internals import is_vmapped

_MIN_WIDE_SIZE = 48  # with this many rows, inputs and outputs, the derived gradient is as fast


def multiply(inputs: Array, weights: Array) -> Array:
    """Multiply `inputs` [..., I] by `weights` [I, O]."""
    is_wide = min(math.prod(inputs.shape[:-1]), *weights.shape) >= _MIN_WIDE_SIZE
    # Under a network's own vmap, the custom rule would keep a weight gradient for every item.
    if is_wide or weights.shape[1] == 1 or is_vmapped(inputs):
        return inputs @ weights
    return _multiply_narrow(inputs, weights)


@jax.custom_vjp
def _multiply_narrow(inputs: Array, weights: Array) -> Array:
    return _compute_forward(inputs, weights)[0]


def _compute_forward(inputs: Array, weights: Array) -> tuple[Array, tuple[Array, Array]]:
    outputs = _flatten_rows(inputs) @ weights
    return outputs.reshape(*inputs.shape[:-1], weights.shape[1]), (inputs, weights)


def _compute_backward(residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    (inputs, weights), gradient = residuals, _flatten_rows(gradient)
    input_gradient, rows = (gradient @ weights.T).reshape(inputs.shape), _flatten_rows(inputs)
    if rows.shape[1] <= gradient.shape[1]:  # copy the narrower operand
        return input_gradient, _copy_transposed(rows) @ gradient
    return input_gradient, optimization_barrier(_copy_transposed(gradient) @ rows).T


_multiply_narrow.defvjp(_compute_forward, _compute_backward)


def _flatten_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _copy_transposed(x: Array) -> Array:
    """The array is flat at the barrier, because XLA would otherwise copy it on both sides."""
    return optimization_barrier(x.T.ravel()).reshape(x.shape[::-1])
