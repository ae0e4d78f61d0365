"""The back end for XLA's CPU compiler. `scripts/benchmark.py ablations` times each override."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from chex import ArrayTree
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh
from jax.stages import Lowered

from rlx.backend.conditional import CostModel
from rlx.backend.cpu import convolution, cores, loops, norm, product, sparse, threefry
from rlx.backend.interface import Backend, HostFunction, Result
from rlx.types import MeshAxes, PyTree


class CpuBackend(Backend):
    """Kernels that fit the cache, avoid XLA's slow paths, and keep two cores busy."""

    cost_model = CostModel(operations_per_launch=100, operations_per_branch=0)
    max_trial_batch_size = 16  # more would hold more rollouts in memory, for little speed
    tuning_batch_size = 1
    max_tuned_run_devices = 2  # the search has a device per core, but one trial is fastest on two
    partitions_actor_critic = True

    def matmul(self, inputs: PyTree, weights: Array) -> Array:
        if isinstance(inputs, sparse.SparseBatch):
            return sparse.multiply_rows(inputs.table, inputs.rows, weights)
        return product.multiply(inputs, weights)

    def convolve(self, image: Array, kernel: Array) -> Array:
        if image.size >= 2**31:  # the offsets of the patches are int32
            return super().convolve(image, kernel)
        return convolution.convolve_patches(self, image, kernel)

    def convolve_neighbors(self, cells: Array, neighbors: np.ndarray, kernel: Array) -> Array:
        if not convolution.is_small_board(cells, kernel):
            return super().convolve_neighbors(cells, neighbors, kernel)
        return convolution.multiply_all_cells(self, cells, neighbors, kernel)

    def flatten(self, x: Array, batch_axis_count: int) -> Array:
        flat = super().flatten(x, batch_axis_count)
        # A reshape that is fused into its consumer costs a division per element.
        return jax.lax.optimization_barrier(flat) if x.ndim > flat.ndim else flat

    def compress_inputs(self, inputs: Array, axis: MeshAxes) -> sparse.SparseBatch | None:
        return sparse.compress_inputs(inputs, axis)

    def average_over_samples(
        self, compute_mean: Callable[[Array], Result], indices: Array
    ) -> Result:
        return loops.average_in_slices(compute_mean, indices)

    def choose_vmap_batch_size(
        self, inputs: PyTree, product_count: int | None = None
    ) -> int | None:
        leaves = jax.tree.leaves(inputs, lambda x: isinstance(x, sparse.SparseBatch))
        if any(isinstance(x, sparse.SparseBatch) for x in leaves):
            return 1  # vmapped, the product would run both its sparse and its dense branch
        return None if product_count is None else loops.choose_vmap_batch_size(product_count)

    def limit_vmap_batch_size(self, function: Callable[[], Result], max_size: int | None) -> Result:
        return function() if max_size is None else loops.limit_vmap_batch_size(function, max_size)

    def compute_squared_norm(self, tree: ArrayTree) -> Array:
        return norm.compute_squared_norm(tree)

    def scale_tree(self, tree: ArrayTree, factor: Array) -> ArrayTree:
        return cores.scale_leaves_sequentially(tree, factor)

    def should_gather_rollouts(self, mesh: Mesh) -> bool:
        return mesh.size == len(mesh.local_devices) == 2

    def all_gather(self, x: PyTree, axis: MeshAxes) -> PyTree:
        if isinstance(x, sparse.SparseBatch):
            return sparse.all_gather(self, x, axis)
        return super().all_gather(x, axis)

    def compute_partitioned(
        self, function: Callable[[], Result], get_owner: Callable[[Any], int], axis: MeshAxes
    ) -> Result:
        return cores.compute_partitioned(function, get_owner, axis)

    def call_host(
        self, function: HostFunction, shapes: Sequence[jax.ShapeDtypeStruct], argument: Array
    ) -> list[Array]:
        def write_buffers(_: object, buffers: Sequence[Any], argument: Array) -> None:
            for buffer, array in zip(buffers, function(argument), strict=True):
                np.asarray(buffer)[...] = array

        # NumPy can write into XLA's buffers only if they are in host memory.
        return jax.lax.platform_dependent(
            argument,
            cpu=buffer_callback(write_buffers, list(shapes), vmap_method="broadcast_all"),
            default=lambda x: Backend.call_host(self, function, shapes, x),
        )

    @contextmanager
    def override_lowerings(self) -> Iterator[None]:
        with super().override_lowerings(), threefry.unroll_threefry():
            yield

    def get_compiler_options(self, lowered: Lowered, runs_once: bool) -> dict[str, Any]:
        options = super().get_compiler_options(lowered, runs_once)
        return options | {"xla_backend_optimization_level": 0} if runs_once else options
