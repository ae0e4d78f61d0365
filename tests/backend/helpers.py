import jax
import jax.numpy as jnp

import rlx


class OneHotGrid(rlx.Env):
    """An observation with two active cells out of `shape`. It compiles much faster than a game."""

    shape: tuple = rlx.static((10, 10, 3))
    action_space = rlx.spaces.Discrete(3)

    def make_time_step(self, position, time, **outcome):
        cells = jnp.arange(jnp.zeros(self.shape).size)
        obs = ((cells == position) | (cells == time)).reshape(self.shape)
        mask = jnp.array([True, True, time % 2 == 0])
        return (position, time), rlx.TimeStep(obs.astype(jnp.float32), mask, **outcome)

    def reset(self, key):
        return self.make_time_step(jnp.int32(jax.random.key_data(key)[0] % 200), jnp.int32(0))

    def step(self, key, state, action):
        position, time = state[0] + 7 * action + 1, state[1] + 1
        reward = jnp.float32(action == position % 3)
        return self.make_time_step(position, time, reward=reward, terminated=time == 5)
