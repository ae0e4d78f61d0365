"""The assignment of computations to cores. Each CPU device has a dedicated core."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from rlx.backend.interface import Result
from rlx.trees import is_prng_key
from rlx.types import MeshAxes

# By default XLA ends the process once a device has waited a minute for another, as after Ctrl-Z.
_TIMEOUT_FLAGS = " ".join(
    f"--xla_cpu_collective_call_{limit}_timeout_seconds={10**8}"
    for limit in ("warn_stuck", "terminate")
)


def count_usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def request_cpu_devices(count: int) -> None:
    """Give JAX up to `count` CPU devices, one per core, unless their number is already set.

    It changes the whole process, so only the command line calls it, before JAX is initialized.
    """
    if _TIMEOUT_FLAGS not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{_TIMEOUT_FLAGS} {flags}"
    in_flags = "xla_force_host_platform_device_count" in flags
    if in_flags or jax.config.values["jax_num_cpu_devices"] > 0 or jax.distributed.is_initialized():
        return
    if (count := min(count, count_usable_cores())) > 1:
        with suppress(RuntimeError):  # the caller has already initialized JAX
            jax.config.update("jax_num_cpu_devices", count)


def compute_partitioned(
    function: Callable[[], Result], get_owner: Callable[[Any], int], axis: MeshAxes
) -> Result:
    """Return `function()`, of which each device along `axis` computes only the leaves it owns.

    Any `get_owner` gives the same result. It saves time if the partitions share little work.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    outputs, device_count = jax.tree.leaves(shapes), jax.lax.axis_size(axis)
    owners = [get_owner(path) % device_count for path, _ in jax.tree.leaves_with_path(shapes)]

    def compute_partition(device: int) -> list[Array]:
        # A PRNG key cannot be summed, so every device computes it.
        used = [owner == device or is_prng_key(x) for x, owner in zip(outputs, owners, strict=True)]
        # JAX would eliminate the dead code itself, but not inside a while loop.
        jaxpr, _ = dce_jaxpr(traced.jaxpr, used, instantiate=True)
        computed = iter(jax.core.eval_jaxpr(jaxpr, traced.consts))
        return [
            next(computed) if is_used else jnp.zeros_like(x)
            for x, is_used in zip(outputs, used, strict=True)
        ]

    branches = [partial(compute_partition, device) for device in range(device_count)]
    leaves = jax.lax.switch(jax.lax.axis_index(axis), branches)
    summed = [x if is_prng_key(x) else jax.lax.psum(x, axis).astype(x.dtype) for x in leaves]
    return jax.tree.unflatten(jax.tree.structure(shapes), summed)


def scale_leaves_sequentially(tree: ArrayTree, factor: Array) -> ArrayTree:
    """Multiply each leaf by a copy of `factor` in [0, 1] that depends on the previous copy.

    When ten kernels are ready at once, as the optimizer's would be, XLA moves half of them to
    another core. For small kernels that takes longer than running them.
    """
    leaves, structure = jax.tree.flatten(tree)
    for index, leaf in enumerate(leaves):
        leaves[index] = leaf * factor.astype(leaf.dtype)
        factor /= jnp.maximum(factor, 1)  # a division by 1, because XLA fuses anything cheaper
    return jax.tree.unflatten(structure, leaves)
