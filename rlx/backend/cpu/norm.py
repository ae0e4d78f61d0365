"""The norm of a gradient by a single reduction, because each has a high fixed cost."""

import math
import operator
from functools import reduce

import jax
import jax.numpy as jnp
from chex import ArrayTree
from jax import Array

_MIN_FOLDED_SIZE = 4096
_FOLD_COUNT = 16  # parts of a large array whose squares are added elementwise


def compute_squared_norm(tree: ArrayTree) -> Array:
    """Return the sum of the squares of all elements of `tree`, in float32."""

    def fold_squares(x: Array) -> Array:
        count = 1 if x.size < _MIN_FOLDED_SIZE else math.gcd(x.size, _FOLD_COUNT)
        return reduce(operator.add, map(jnp.square, x.astype(jnp.float32).reshape(count, -1)))

    squares = [jnp.zeros(0, jnp.float32), *map(fold_squares, jax.tree.leaves(tree))]
    return jax.lax.optimization_barrier(jnp.concatenate(squares)).sum()
