"""Compilation and timing code that all JAX trainers share."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.timing import time_call
from benchmarks.workloads import Trainer, Workload
from rlx.types import PyTree

Numbers = dict[str, Any]
"""Float hyperparameters by name."""

CPU_VMAP_BATCH_SIZE = 16  # on a CPU, a baseline is slower if all its seeds are in one vmap


def compile_trainer(
    workload: Workload, train: Callable[[Array], PyTree], is_baseline: bool = True
) -> Trainer:
    """Compile `train(key)` as one program, vectorized over the seeds of `workload`."""
    is_batched = workload.seeds > 1

    def make_keys(seed: int) -> Array:
        key = jax.random.key(seed)
        return jax.random.split(key, workload.seeds) if is_batched else key

    train_batch = jax.vmap(train)
    if is_baseline and jax.default_backend() == "cpu" and workload.seeds > CPU_VMAP_BATCH_SIZE:
        # Return leaves: `lax.map` traces the remainder separately, and rejax creates a new state
        # class in each trace.
        train_batch = partial(
            jax.lax.map, lambda key: jax.tree.leaves(train(key)), batch_size=CPU_VMAP_BATCH_SIZE
        )
    program = jax.jit(train_batch if is_batched else train).lower(make_keys(0)).compile()

    def measure_rate(seed: int) -> float:
        return workload.seeds * workload.total_steps / time_call(partial(program, make_keys(seed)))

    return measure_rate


def _remove_weak_types(tree: PyTree) -> PyTree:
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if leaf.weak_type else leaf, arrays)


def split_settings(
    settings: Mapping[str, Any], static_names: tuple[str, ...] = ()
) -> tuple[str, Numbers]:
    """Return the static `settings` as a hashable JSON string, and the floats, which are traced."""
    numbers = {
        name: x for name, x in settings.items() if isinstance(x, float) and name not in static_names
    }
    return json.dumps({name: settings[name] for name in settings if name not in numbers}), numbers


@partial(jax.jit, static_argnums=0)
def _call_compiled(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    return _remove_weak_types(function(*args))


def iterate_states(
    init_state: Callable[[Numbers, Array], PyTree],
    update_state: Callable[[Numbers, PyTree], PyTree],
    numbers: Numbers,
    seed: int,
) -> Iterator[PyTree]:
    """Yield the state after each update, indefinitely. Other `numbers` need no compilation."""
    run_update = partial(_call_compiled, update_state, jax.device_put(numbers))
    state = run_update(_call_compiled(init_state, numbers, jax.random.key(seed)))
    while True:
        # Dispatch the next update before blocking on the previous one.
        previous_state, state = state, run_update(state)
        yield jax.block_until_ready(previous_state)
