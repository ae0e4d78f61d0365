"""Splitting large batches, of samples or of vmapped trials, into parts that fit the cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax
from jax import Array
from jax.custom_batching import custom_vmap

from rlx.backend.interface import Result

MAX_SLICE_SIZE = 2048  # samples of one gradient computation
# The limit on trials × samples × parameters. Batching amortizes the cost of launching kernels,
# but a larger batch overflows the cache.
MAX_PRODUCT_COUNT = 20_000_000
MIN_THREADED_TRIALS = 8  # the kernels of fewer trials are too small for XLA to use several cores


def _find_divisor(count: int, maximum: int) -> int:
    """Return the largest divisor of `count` up to `maximum`, or `count` if that is very small."""
    size = max(n for n in range(1, min(count, maximum) + 1) if count % n == 0)
    return size if 4 * size >= maximum else count


def average_in_slices(compute_mean: Callable[[Array], Result], indices: Array) -> Result:
    """Return `compute_mean(indices)`, from equal slices of at most `MAX_SLICE_SIZE` indices."""
    size = _find_divisor(len(indices), MAX_SLICE_SIZE)
    if size == len(indices):
        return compute_mean(indices)

    def add_slice(total: Result, part: Array) -> tuple[Result, None]:
        return optax.tree.add_scale(total, size / len(indices), compute_mean(part)), None

    parts = indices.reshape(-1, size)
    zeros = optax.tree.zeros_like(jax.eval_shape(compute_mean, parts[0]))
    return jax.lax.scan(add_slice, zeros, parts)[0]


def choose_vmap_batch_size(product_count: int) -> int:
    """Return how many trials to batch. `product_count` is samples × parameters of one step."""
    has_dedicated_core = bool(jax.sharding.get_abstract_mesh().manual_axes)
    return max(
        MAX_PRODUCT_COUNT // max(product_count, 1), 1 if has_dedicated_core else MIN_THREADED_TRIALS
    )


def limit_vmap_batch_size(function: Callable[[], Result], max_size: int) -> Result:
    """Return `function()`. An enclosing `jax.vmap` runs in equal batches of up to `max_size`.

    If its axis has no suitable divisor, it runs as one batch.
    """
    # Tracing turns the closure's arrays into arguments, which a vmap rule can slice.
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    def evaluate_jaxpr(*arrays: Array) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, arrays)

    def map_trials(count: int, batched: list[bool], *arrays: Array) -> tuple[list[Array], Any]:
        def run_trial(per_trial: dict[int, Array]) -> list[Array]:
            return evaluate_jaxpr(*(per_trial.get(i, shared) for i, shared in enumerate(arrays)))

        inputs = {i: array for i, array in enumerate(arrays) if batched[i]}
        if (size := _find_divisor(count, max_size)) == count:
            results = jax.vmap(run_trial)(inputs)
        else:
            results = jax.lax.map(run_trial, inputs, batch_size=size if size > 1 else None)
        return results, [True] * len(results)

    mapped = custom_vmap(evaluate_jaxpr)
    mapped.def_vmap(map_trials)
    differentiable = jax.custom_jvp(mapped)  # custom_vmap has no reverse mode
    differentiable.defjvp(partial(jax.jvp, evaluate_jaxpr))
    return jax.tree.unflatten(jax.tree.structure(shapes), differentiable(*traced.consts))
