"""Timing of calls that dispatch JAX computations asynchronously."""

import time
from collections.abc import Callable

import jax


def time_call(function: Callable[[], object]) -> float:
    """Return the duration of `function()` in seconds, until its results are ready."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start
