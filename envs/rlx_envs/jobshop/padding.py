"""Padding of instances to a few sizes, so that one compiled program serves many instances."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

JOB_COUNTS = (10, 15, 20, 30, 50, 75, 100, 150, 200, 300)
MACHINE_COUNTS = (5, 10, 15, 20, 30, 50, 75, 100)  # also for the operations per job
INTERVAL_COUNTS = (4, 16, 64, 256, 1024)  # per machine


def round_up_count(count: int, counts: Sequence[int]) -> int:
    """Return the first of the ascending `counts` that is at least `count`, or else `count`."""
    return next((padded for padded in counts if padded >= count), count)


def pad_array(array: ArrayLike, shape: Sequence[int], fill: ArrayLike) -> Array:
    """Return `array` extended to `shape` as int32, with `fill` broadcast to the new elements."""
    # NumPy, because JAX would compile a program for each unpadded shape.
    padded = np.full(shape, fill, np.int32)
    padded[tuple(map(slice, np.shape(array)))] = array
    return jax.device_put(padded)
