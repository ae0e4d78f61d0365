"""The back-end interface. Every method has a default in plain JAX that runs on any device."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import ArrayTree
from jax import Array
from jax.sharding import Mesh
from jax.stages import Lowered

from rlx.backend.conditional import CostModel
from rlx.backend.deadlock import avoid_lapack_deadlock, get_fft_compiler_options
from rlx.types import MeshAxes, PyTree

Carry = TypeVar("Carry")
Result = TypeVar("Result")

HostFunction = Callable[[Any], list[np.ndarray]]


class CompressedInputs:
    """A pytree that represents a batch of normalized, flattened observations [..., I].

    Only the back end that created it can read it, in `matmul` and `all_gather`.
    """


class Backend:
    """The operations whose fastest implementation depends on the device.

    An override may change a result only by rounding.
    """

    cost_model = CostModel(operations_per_launch=1, operations_per_branch=0)
    """Determines how `conditional.update_rows` and `conditional.run_if_any` skip work."""
    max_unroll: float = 1
    """The upper bound on the `unroll` argument of `scan`."""
    max_trial_batch_size: float = math.inf
    """The maximum number of trials that a run directory vmaps on one device."""
    tuning_batch_size = 16
    """The number of trials that the tuner vmaps on one device."""
    max_tuned_run_devices: float = math.inf
    """The maximum number of the tuner's devices on which its final run shards one trial."""
    partitions_actor_critic = False
    """Whether two devices with the same rollout train the actor and the critic separately."""
    prefers_large_batches = False
    """Whether a new run scales up the batch of its preset."""

    # Network layers

    def matmul(self, inputs: PyTree, weights: Array) -> Array:
        """Multiply `inputs` [..., I], which may be `CompressedInputs`, by `weights` [I, O]."""
        return inputs @ weights

    def convolve(self, image: Array, kernel: Array) -> Array:
        """Cross-correlate `image` [B, H, W, C] with `kernel` [K, K, C, F], without padding."""
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            image, kernel, (1, 1), "VALID", dimension_numbers=layout
        )

    def convolve_neighbors(self, cells: Array, neighbors: np.ndarray, kernel: Array) -> Array:
        """Apply `kernel` [K, I, O] to the `neighbors` [N, K] of `cells` [B, N, I]: [B, N, O].

        The neighbor index N reads zeros.
        """
        gathered = jnp.pad(cells, ((0, 0), (0, 1), (0, 0)))[:, neighbors]
        weights = kernel.reshape(-1, kernel.shape[-1])
        return self.matmul(gathered.reshape(*cells.shape[:2], -1), weights)

    def flatten(self, x: Array, batch_axis_count: int) -> Array:
        """Merge all axes of `x` after the batch axes into one."""
        return x.reshape(*x.shape[:batch_axis_count], -1)

    def compress_inputs(self, inputs: Array, axis: MeshAxes) -> CompressedInputs | None:
        """Return `inputs` [T, B, I] in a representation that multiplies faster, if there is one.

        The results of the devices along `axis` are compatible for `all_gather`.
        """
        return None

    # Loops and gradient steps

    def scan(
        self,
        step: Callable[[Carry, Any], tuple[Carry, Any]],
        start: Carry,
        inputs: PyTree,
        *,
        unroll: int,
        reverse: bool = False,
    ) -> tuple[Carry, Any]:
        """Call `jax.lax.scan`, with `unroll` limited to `max_unroll`."""
        unroll = int(min(unroll, self.max_unroll))
        return jax.lax.scan(step, start, inputs, reverse=reverse, unroll=unroll)

    def average_over_samples(
        self, compute_mean: Callable[[Array], Result], indices: Array
    ) -> Result:
        """Return `compute_mean(indices)`, which must be a mean over the entries of `indices`."""
        return compute_mean(indices)

    def choose_vmap_batch_size(
        self, inputs: PyTree, product_count: int | None = None
    ) -> int | None:
        """Return the `max_size` of `limit_vmap_batch_size` for a network that reads `inputs`.

        `product_count` is the number of samples times the number of parameters of a gradient step.
        """
        return None

    def limit_vmap_batch_size(self, function: Callable[[], Result], max_size: int | None) -> Result:
        """Return `function()`. An enclosing `jax.vmap` may be split into batches of `max_size`."""
        return function()

    def compute_squared_norm(self, tree: ArrayTree) -> Array:
        """Return the sum of the squares of all elements of `tree`, in float32."""
        return jnp.asarray(optax.tree.norm(optax.tree.cast(tree, jnp.float32), squared=True))

    def scale_tree(self, tree: ArrayTree, factor: Array) -> ArrayTree:
        """Multiply each leaf of `tree` by `factor`, which lies in [0, 1]."""
        return jax.tree.map(lambda x: x * factor.astype(x.dtype), tree)

    # Several devices, and the host

    def should_gather_rollouts(self, mesh: Mesh) -> bool:
        """Return whether each device of `mesh` should get the whole rollout of a single run."""
        return False

    def all_gather(self, x: PyTree, axis: MeshAxes) -> PyTree:
        """Concatenate the devices' `x` [T, B, ...], which may be `CompressedInputs`, along B."""
        return jax.lax.all_gather(x, axis, axis=1, tiled=True)

    def compute_partitioned(
        self, function: Callable[[], Result], get_owner: Callable[[Any], int], axis: MeshAxes
    ) -> Result:
        """Return `function()`, which is the same on all devices along `axis`.

        `get_owner` maps the path of an output leaf to the device that may compute it for all.
        """
        return function()

    def call_host(
        self, function: HostFunction, shapes: Sequence[jax.ShapeDtypeStruct], argument: Array
    ) -> list[Array]:
        """Call `function(argument)` in Python, once for all enclosing `jax.vmap` axes."""
        return jax.pure_callback(function, list(shapes), argument, vmap_method="broadcast_all")

    # Compilation

    def override_lowerings(self) -> AbstractContextManager[None]:
        """Return the context in which rlx lowers the programs that it compiles itself."""
        return avoid_lapack_deadlock()

    def get_compiler_options(self, lowered: Lowered, runs_once: bool) -> dict[str, Any]:
        """Return the XLA options for compiling `lowered`, which may be a one-time program."""
        return get_fft_compiler_options(lowered)
