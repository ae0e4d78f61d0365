"""Time training on environments whose reset costs 100 steps, against a free reset."""

from functools import partial
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx
from benchmarks.timing import time_call
from experiments.tables import print_header, print_row

_MEAN_EPISODE_LENGTH = 200
_OBSERVATION_SIZE = 8


class Simulator(rlx.Env):
    """A step applies a fixed layer of `width` units. A reset takes `reset_steps` such steps."""

    width: int = rlx.static()
    reset_steps: int = rlx.static()
    is_dense: bool = rlx.static()  # True for a matrix product, False for elementwise operations

    action_space = rlx.spaces.Discrete(2)

    def _apply_layer(self, x: Array) -> Array:
        if not self.is_dense:
            return jnp.tanh(1.5 * jnp.roll(x, 1) - 0.5 * x)
        weights = np.random.default_rng(0).normal(0, 2 / self.width**0.5, (self.width,) * 2)
        return jnp.tanh(x @ weights.astype(np.float32))

    def reset(self, key: Array) -> tuple[Array, rlx.TimeStep]:
        x = jnp.linspace(-1, 1, self.width) * jax.random.uniform(key)
        x = jax.lax.fori_loop(0, self.reset_steps, lambda _, x: self._apply_layer(x), x)
        return x, rlx.TimeStep(x[:_OBSERVATION_SIZE], jnp.ones(2, bool))

    def step(self, key: Array, state: Array, action: Array) -> tuple[Array, rlx.TimeStep]:
        x = self._apply_layer(state.at[0].add(action))
        terminated = jax.random.uniform(key) < 1 / _MEAN_EPISODE_LENGTH
        return x, rlx.TimeStep(x[:_OBSERVATION_SIZE], jnp.ones(2, bool), x[0], terminated)


def main(num_envs: int = 256, rollout_length: int = 128, repeats: int = 7) -> None:
    """Print the steps per second of `ppo.update`, with default settings otherwise.

    Args:
        num_envs: The number of environments.
        rollout_length: The number of steps of each environment in one update.
        repeats: The number of alternating timings.
    """
    print_header("step", "free reset", "reset of 100 steps", "ratio")
    for width, is_dense in ((64, False), (4096, False), (64, True), (512, True)):
        updates = []
        for reset_steps in (0, 100):
            env = Simulator(width, reset_steps, is_dense)
            ppo = rlx.PPO(env, num_envs=num_envs, rollout_length=rollout_length)
            updates.append(partial(jax.jit(ppo.update), ppo.init(jax.random.key(0))))
            time_call(updates[-1])
        timings = [list(map(time_call, updates)) for _ in range(repeats)]
        rates = [ppo.batch_size / median(column) for column in zip(*timings, strict=True)]
        ratio = median(free / expensive for free, expensive in timings)
        name = f"{width}×{width} product" if is_dense else f"{width} elements"
        print_row(name, *(f"{rate:,.0f}" for rate in rates), f"{ratio:.2f}")
