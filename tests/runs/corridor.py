"""Environments and a network that compile quickly. Runs refer to this file by its path."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import rlx

TRAP = 2  # the action that is always illegal


class CorridorState(NamedTuple):
    cell: jax.Array
    time: jax.Array
    age: jax.Array  # steps over all episodes


class Linear(linen.Module):
    trap_bias: float = 0.0

    @linen.compact
    def __call__(self, obs, space):
        x = jnp.stack([obs["cell"], obs["time"]], -1)
        kernel = jnp.linspace(-0.1, 0.1, 2 * space.num_logits + 2).reshape(2, -1)
        outputs = linen.Dense(space.num_logits + 1, kernel_init=lambda *_: kernel)(x)
        return outputs[:, :-1].at[:, TRAP].add(self.trap_bias), outputs[:, -1]


class Corridor(rlx.Env):
    """The goal is cell 3. Action 0 (left) is illegal in cell 0, and action 2 is always illegal."""

    prize: float = 1.0
    poison_age: int = -1  # the step whose reward is NaN

    action_space = rlx.spaces.Discrete(3)

    @property
    def preset(self):
        return {
            "network": Linear(trap_bias=100.0),
            "normalize_obs": True,
            "total_steps": 320,
            "num_envs": 4,
            "rollout_length": 8,
            "num_epochs": 1,
            "num_minibatches": 2,
            "learning_rate": 0.05,
            "learning_rate_decay": 0.5,
        }

    @property
    def potentials(self):
        return {"cell": compute_potential}

    def reset(self, key):
        return self._make_timestep(
            CorridorState(0, 0, 0), 0
        )  # Python integers, while `step` returns arrays

    def restart(self, key, state):
        return self._make_timestep(CorridorState(0, 0, state.age), 0)

    def step(self, key, state, action):
        state = CorridorState(state.cell + 2 * (action == 1) - 1, state.time + 1, state.age + 1)
        reward = jnp.where(state.cell == 3, self.prize, -0.1)
        return self._make_timestep(state, jnp.where(state.age == self.poison_age, jnp.nan, reward))

    def _make_timestep(self, state, reward):
        obs = {"cell": 100.0 + state.cell, "time": 1.0 * state.time}
        mask = jnp.array([state.cell > 0, True, False])
        return state, rlx.TimeStep(obs, mask, reward, state.cell == 3, state.time >= 7)

    def render(self, state, ts):
        frame = np.full((8, 32, 3), 10 * int(state.time), np.uint8)
        frame[:, 8 * int(state.cell) :][:, :8] = 255
        return frame

    def write_result(self, state, stem):
        path = Path(f"{stem}.txt")
        path.write_text(f"{state.time}")
        return [path]


class SingleLegalAction(rlx.Env):
    """One action is legal at a time, so the rollout is the same on any number of devices."""

    action_space = rlx.spaces.Discrete(3)

    @property
    def preset(self):
        # Naive masking still has a policy gradient. It is neither clipped nor shuffled here.
        overrides = {"masking": "naive", "num_minibatches": 1, "max_grad_norm": 1e9}
        return Corridor().preset | overrides | {"network": Linear(), "learning_rate": 0.01}

    def reset(self, key):
        return self.restart(key, jax.random.uniform(key))

    def restart(self, key, angle):
        obs = {"cell": jnp.sin(9 * angle), "time": jnp.cos(angle)}
        mask = jnp.arange(3) == (3 * angle).astype(int) % 3
        return angle, rlx.TimeStep(obs, mask, obs["cell"], terminated=angle % 2 < 0.4)

    def step(self, key, angle, action):
        return self.restart(key, angle + 0.375)


def compute_potential(state):
    return 0.1 * state.cell
