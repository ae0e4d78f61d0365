import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from rlx.backend import get_backend, use_backend


@pytest.fixture(autouse=True, params=["cpu", "accelerator"])
def backend(request, full_precision):
    with use_backend(request.param):
        yield get_backend()


def convolve_image(image, kernel):
    return get_backend().convolve(image, kernel)


def multiply_matrices(inputs, weights):
    return get_backend().matmul(inputs, weights)


@jax.jit(static_argnums=0)
def apply_with_gradients(layer, x, weights, gradient):
    output, backward = jax.vjp(layer, x, weights)
    return output, *backward(gradient)


@pytest.mark.parametrize(("batch", "width", "filters"), [(2, 6, 4), (2, 14, 24), (512, 7, 16)])
def test_convolve_and_gradients_match_float64(batch, width, filters):
    rng = np.random.default_rng(0)
    image, kernel = rng.normal(size=(batch, 5, width, 4)), rng.normal(size=(3, 3, 4, filters))
    gradient = rng.normal(size=(batch, 3, width - 2, filters)) / batch
    windows = sliding_window_view(image, (3, 3), axis=(1, 2))
    image_gradient = np.zeros_like(image)
    for y, x in np.ndindex(3, 3):
        image_gradient[:, y : y + 3, x : x + width - 2] += gradient @ kernel[y, x].T
    output, *gradients = apply_with_gradients(convolve_image, image, kernel, gradient)
    np.testing.assert_allclose(output, np.einsum("bhwcyx,yxcf->bhwf", windows, kernel), atol=1e-5)
    expected = image_gradient, np.einsum("bhwcyx,bhwf->yxcf", windows, gradient)
    chex.assert_trees_all_close(tuple(gradients), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(4, 5, 1), (4, 5, 3), (4, 5, 8), (4, 8, 5), (4, 20, 5), (512, 20, 5), (4, 64, 50)],
)
def test_matmul_and_gradients_match_float64(rows, inputs, outputs):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(3, rows, inputs)), rng.normal(size=(inputs, outputs))
    gradient = rng.normal(size=(3, rows, outputs))
    expected = x @ weights, gradient @ weights.T, np.einsum("tbi,tbo->io", x, gradient)
    actual = apply_with_gradients(multiply_matrices, x, weights, gradient)
    chex.assert_trees_all_close(actual, expected, atol=1e-4)


@pytest.mark.parametrize("outputs", [20, 64])
def test_vmapped_matmul_has_no_per_item_weight_gradient(outputs):
    def compute_loss(weights, items):
        return jnp.square(jax.vmap(multiply_matrices, (0, None))(items, weights)).sum()

    traced = jax.make_jaxpr(jax.grad(compute_loss))(jnp.ones((64, outputs)), jnp.ones((500, 2, 64)))
    assert max(x.aval.size for eqn in traced.eqns for x in eqn.outvars) <= 500 * 2 * 64


def test_convolve_neighbors_sums_in_bounds_neighbors(backend):
    rng = np.random.default_rng(0)
    cells, kernel = rng.normal(size=(2, 5, 3)), rng.normal(size=(4, 3, 6))
    neighbors = rng.integers(6, size=(5, 4))
    expected = np.zeros((2, 5, 6))
    for (cell, offset), neighbor in np.ndenumerate(neighbors):
        expected[:, cell] += cells[:, neighbor] @ kernel[offset] if neighbor < 5 else 0
    actual = backend.convolve_neighbors(jnp.float32(cells), neighbors, jnp.float32(kernel))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
