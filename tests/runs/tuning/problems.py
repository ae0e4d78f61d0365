"""Small environments whose best settings are known. Runs refer to this file by its path."""

import gymnasium
import jax.numpy as jnp
import numpy as np
from flax import linen

import rlx


class Table(linen.Module):
    @linen.compact
    def __call__(self, obs, space):
        outputs = linen.Dense(space.num_logits + 1, kernel_init=linen.initializers.zeros)(obs)
        return outputs[:, :-1], outputs[:, -1]


PRESET = {
    "network": Table(),
    "total_steps": 960,
    "num_envs": 4,
    "rollout_length": 8,
    "num_epochs": 1,
    "num_minibatches": 2,
    "learning_rate": 1e-4,  # far too low to learn in these steps
    "learning_rate_decay": 0.5,
}


class Bandit(rlx.Env):
    """One step, in which arm 0 has the reward `prize`, and the other three have 0."""

    prize: float = 1.0

    action_space = rlx.spaces.Discrete(4)
    preset = property(lambda self: dict(PRESET))

    def reset(self, key):
        return 0, rlx.TimeStep(jnp.ones(1), jnp.ones(4, bool))

    def step(self, key, state, action):
        return state, self.reset(key)[1].replace(reward=self.prize * (action == 0), terminated=True)


class HigherCard(Bandit):
    """Each player names a card, and the higher one wins. Self-play always returns about 0."""

    num_players = 2

    def reset(self, key):
        return jnp.int32(-1), rlx.TimeStep(jnp.ones(1), jnp.ones(4, bool))

    def step(self, key, first_card, action):
        is_last = first_card >= 0
        reward = jnp.where(is_last, jnp.sign(action - first_card), 0.0)
        return action, rlx.TimeStep(jnp.ones(1), jnp.ones(4, bool), reward, is_last, player=1)


class PythonBandit(gymnasium.Env):
    """`Bandit` in Python, which counts its open instances."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(4)
    open_count = max_open_count = 0

    def __init__(self):
        cls = type(self)
        cls.open_count += 1
        cls.max_open_count = max(cls.max_open_count, cls.open_count)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action == 0), True, False, {}

    def close(self):
        type(self).open_count -= 1
