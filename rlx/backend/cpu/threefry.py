"""A bit-identical lowering of JAX's PRNG with two kernels, instead of a loop of about seventy.

On a CPU, JAX computes Threefry (Salmon et al., 2011) in a loop, since XLA would otherwise repeat
its rounds inside every kernel that uses them. Barriers prevent that too, and cost nothing.
"""

import jax
import numpy as np
from jax import Array
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

from rlx.backend.lowerings import LoweringOverride

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def _compute_threefry(*words: Array) -> tuple[Array, Array]:
    first, second, x, y = jax.lax.optimization_barrier(words)
    keys = first, second, first ^ second ^ _PARITY
    x, y = x + first, y + second
    for group in range(1, 6):
        for bits in map(np.uint32, _ROTATIONS[(group - 1) % 2]):
            x = x + y
            y = (y << bits | y >> np.uint32(32) - bits) ^ x
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + np.uint32(group)
    return jax.lax.optimization_barrier((x, y))


unroll_threefry = LoweringOverride(
    lambda: {threefry2x32_p: mlir.lower_fun(_compute_threefry)}, inline=False
).apply
