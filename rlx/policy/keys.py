"""Converts PRNG keys of any implementation to the default one."""

import jax
import jax.numpy as jnp
from jax import Array

from rlx.trees import is_prng_key


def convert_to_default_impl(key: Array) -> Array:
    """Return `key`, or a key derived from it if it is not of JAX's default PRNG implementation.

    The training state and some environments store raw key data, which has no implementation.
    """
    # With new lambdas, because JAX's trace cache ignores a change of the default.
    if not is_prng_key(key) or key.dtype == jax.eval_shape(lambda: jax.random.key(0)).dtype:
        return key
    data_shape = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
    return jax.random.wrap_key_data(jax.random.bits(key, data_shape, jnp.uint32))
