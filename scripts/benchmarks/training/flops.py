"""The inputs of a lower bound on training time: the FLOP count and the device's peak FLOP rate."""

import timeit

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.trainers import with_rlx
from benchmarks.workloads import Workload


def measure_peak_flop_rate() -> float:
    """Return the floating-point operations per second of a large float32 matrix product."""
    size = 1536 if jax.default_backend() == "cpu" else 4096
    matrix = jnp.asarray(np.random.default_rng(0).random((size, size), np.float32))
    seconds = timeit.repeat(lambda: (matrix @ matrix).block_until_ready(), number=1, repeat=8)
    return 2 * size**3 / min(seconds)


def count_flops_per_step(workload: Workload) -> float:
    """Return the matrix product FLOPs of one forward pass plus one gradient for each epoch."""
    params = jax.eval_shape(with_rlx.make_ppo(workload).init, jax.random.key(0)).params
    mlps = params["actor"], params["critic"]
    weight_count = sum(layer["kernel"].size for mlp in mlps for layer in mlp.values())
    # The gradient with respect to the observation is not computed.
    input_weight_count = sum(mlp["Dense_0"]["kernel"].size for mlp in mlps)
    return 2 * (weight_count + workload.num_epochs * (3 * weight_count - input_weight_count))
