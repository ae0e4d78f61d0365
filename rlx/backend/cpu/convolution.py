"""Convolution as a single matrix product, for CPUs.

Inside a scan, the gradient of XLA's CPU convolution is about 20 times slower. The barriers keep
reshapes out of fused loops, in which they would cost a division for every element.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

from rlx.backend.interface import Backend

_MAX_OUTPUT_COUNT = 64  # a matrix product is no faster per output beyond this
_PRODUCTS_PER_GATHER = 160  # multiply-adds that take as long as gathering one element


def convolve_patches(backend: Backend, image: Array, kernel: Array) -> Array:
    """Compute `Backend.convolve` as a matrix product of image patches."""
    size, filter_count = len(kernel), kernel.shape[-1]
    rows, columns = image.shape[1] - size + 1, image.shape[2] - size + 1
    # Adjacent outputs share a patch, which multiplies some zeros but copies less data.
    span = max(
        n for n in range(1, max(_MAX_OUTPUT_COUNT // filter_count, 1) + 1) if columns % n == 0
    )
    product = backend.matmul(_extract_patches(image, size, span), _expand_kernel(kernel, span))
    return optimization_barrier(product).reshape(len(image), rows, columns, filter_count)


def _extract_patches(image: Array, size: int, span: int) -> Array:
    """Return the inputs of `span` adjacent outputs, [patches, size * (size + span − 1) * C]."""
    batch, height, width, channels = image.shape
    top, left, row = np.ogrid[: height - size + 1, : width - size + 1 : span, :size]
    starts = jnp.arange(batch)[:, None] * height * width + ((top + row) * width + left).ravel()
    flat, starts = optimization_barrier(
        (optimization_barrier(image).ravel(), starts.reshape(-1, 1) * channels)
    )
    length = (size + span - 1) * channels
    layout = jax.lax.GatherDimensionNumbers((1,), (), (0,))
    patch_rows = jax.lax.gather(flat, starts, layout, (length,), mode="promise_in_bounds")
    return optimization_barrier(patch_rows).reshape(-1, size * length)


def _expand_kernel(kernel: Array, span: int) -> Array:
    """Return a matrix with a shifted, zero-padded copy of `kernel` for each output of a patch."""
    size = len(kernel)
    if span == 1:
        return kernel.reshape(-1, kernel.shape[-1])
    selector = np.arange(size + span - 1)[:, None, None] == np.arange(span)[:, None] + np.arange(
        size
    )
    copies = jnp.einsum("wvx,yxcf->ywcvf", selector.astype(kernel.dtype), kernel)
    return optimization_barrier(copies).reshape(-1, span * kernel.shape[-1])


def is_small_board(cells: Array, kernel: Array) -> bool:
    """Return whether `multiply_all_cells` is faster than gathering the neighbors."""
    return cells.shape[1] * kernel.shape[-1] <= _PRODUCTS_PER_GATHER * len(kernel)


def multiply_all_cells(
    backend: Backend, cells: Array, neighbors: np.ndarray, kernel: Array
) -> Array:
    """Compute `Backend.convolve_neighbors` as one product with a matrix over all pairs of cells."""
    batch_size, cell_count, _ = cells.shape
    adjacency = jnp.asarray(np.arange(cell_count)[:, None, None] == neighbors, kernel.dtype)
    weights = jnp.einsum("mnk,kio->mino", adjacency, kernel)
    operands = cells.reshape(batch_size, -1), weights.reshape(-1, cell_count * kernel.shape[-1])
    return backend.matmul(*map(optimization_barrier, operands)).reshape(batch_size, cell_count, -1)
