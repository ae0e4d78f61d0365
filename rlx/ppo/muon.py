"""Muon (Jordan et al., 2024), with the state and the results of `optax.contrib.muon`.

Minibatches in PPO are small, so orthogonalizing the input layer's gradient can take longer than
computing it. This version iterates on the Gram matrix, which is up to five times faster.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax.contrib import MuonDimensionNumbers, scale_by_muon

_MIN_SIZE = 16  # orthogonalizing a narrower matrix costs more than it gains
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATION_COUNT = 5
_ADAM_UPDATE_RMS = 0.2


def muon(
    learning_rate: optax.ScalarOrSchedule,
    weight_decay: float = 0.0,
    beta: float = 0.95,
    adam_weight_decay: float | None = None,
) -> optax.GradientTransformation:
    """Return Muon for large matrices and convolutions, at Adam's step size, and Adam for the rest.

    `weight_decay` applies to all parameters, unless `adam_weight_decay` replaces it for Adam's.
    """

    def get_label(x: Array) -> str:
        is_large = x.ndim >= 2 and min(x.size // x.shape[-1], x.shape[-1]) >= _MIN_SIZE
        return "muon" if is_large else "adam"

    def get_axes(x: Array) -> MuonDimensionNumbers:
        return MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)

    matrix_optimizer = optax.chain(
        # Without iterations, this gives the momentum with a Frobenius norm of 1.
        scale_by_muon(
            ns_steps=0, beta=beta, weight_dimension_numbers=partial(jax.tree.map, get_axes)
        ),
        optax.stateless_with_tree_map(lambda update, _: _orthogonalize_kernel(update)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
    adam_decay = weight_decay if adam_weight_decay is None else adam_weight_decay
    adam = optax.adamw(learning_rate, weight_decay=adam_decay, nesterov=True)
    return optax.partition(
        {"muon": matrix_optimizer, "adam": adam}, partial(jax.tree.map, get_label)
    )


@jax.jit
def _orthogonalize_kernel(kernel: Array) -> Array:
    """Orthogonalize `kernel` [..., outputs], whose norm is at most 1, and scale it like Adam."""
    x = kernel.reshape(-1, kernel.shape[-1])
    tall = _orthogonalize_tall(x) if len(x) >= x.shape[1] else _orthogonalize_tall(x.T).T
    return (_ADAM_UPDATE_RMS * max(x.shape) ** 0.5 * tall).reshape(kernel.shape)


def _orthogonalize_tall(x: Array) -> Array:
    """Apply Newton-Schulz iterations X ← X p(XᵀX) to `x` [M, N], where M ≥ N."""
    identity, (a, b, c) = jnp.eye(x.shape[1], dtype=x.dtype), _COEFFICIENTS

    def evaluate_polynomial(gram: Array) -> Array:
        return a * identity + b * gram + c * gram @ gram

    def iterate_on_gram(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        gram, product = carry
        factor = evaluate_polynomial(gram)
        return factor @ gram @ factor, product @ factor

    # The iterations amplify the rounding errors of the Gram matrix 200,000 times.
    if len(x) < 2 * x.shape[1] or jnp.finfo(x.dtype).bits < 32:
        return jax.lax.fori_loop(
            0, _ITERATION_COUNT, lambda _, x: x @ evaluate_polynomial(x.T @ x), x
        )
    with jax.default_matmul_precision("highest"):
        return x @ jax.lax.fori_loop(0, _ITERATION_COUNT, iterate_on_gram, (x.T @ x, identity))[1]
