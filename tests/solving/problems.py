"""Deterministic problems that are small enough to enumerate. Runs refer to this file by path."""

import jax
import jax.numpy as jnp

import rlx


class Sequencing(rlx.Env):
    """Order 7 jobs to minimize the weighted completion time. A job must end by its deadline."""

    instance: float = 100.0  # the slack of the deadlines
    noise: float = 0.0

    action_space = rlx.spaces.Discrete(7)
    preset = property(lambda self: {"total_steps": 32, "num_envs": 4, "rollout_length": 8})

    def reset(self, key):
        duration, weight = jax.random.uniform(key, (2, 7), minval=0.1)
        jobs = jnp.stack([duration, weight, duration.cumsum() + self.instance], 1)
        return self._observe((jobs, jnp.ones(7, bool), jnp.float32(0)))

    def step(self, key, state, action):
        jobs, pending, time = state
        duration, weight, deadline = jobs[action]
        time += duration + self.noise * jax.random.uniform(key)
        state, ts = self._observe((jobs, pending.at[action].set(False), time))
        is_done, is_late = ~ts.mask.any(), time > deadline
        return state, ts.replace(reward=-weight * time, terminated=is_done, infeasible=is_late)

    def _observe(self, state):
        return state, rlx.TimeStep(state, state[1])


class HiddenTarget(rlx.Env):
    """One step, which rewards the action that equals an unobserved number."""

    action_space = rlx.spaces.Discrete(2)

    def reset(self, key):
        return jax.random.randint(key, (), 0, 2), rlx.TimeStep(jnp.ones(1), jnp.ones(2, bool))

    def step(self, key, target, action):
        return target, self.reset(key)[1].replace(reward=action == target, terminated=True)


class Dosing(rlx.Env):
    """300 steps with a discrete and a continuous part, which is longer than one chunk."""

    action_space = rlx.spaces.Dict(tank=rlx.spaces.Discrete(2), dose=rlx.spaces.Box(0, 1, ()))
    hidden_information = False

    def reset(self, key):
        return jnp.int32(0), rlx.TimeStep(jnp.zeros(1), {"tank": jnp.ones(2, bool)})

    def step(self, key, time, action):
        obs, mask = jnp.ones(1) * time / 300, {"tank": jnp.ones(2, bool)}
        return time + 1, rlx.TimeStep(obs, mask, action["tank"] * action["dose"], time == 299)


class Centering(rlx.Env):
    """One step, whose best action is (0.3, 0.3)."""

    action_space = rlx.spaces.Box(0, 1, (2,))
    hidden_information = False

    def reset(self, key):
        return jnp.int32(0), rlx.TimeStep(jnp.ones(1), rlx.spaces.Box.MASK)

    def step(self, key, state, action):
        reward = -jnp.abs(action - 0.3).sum()
        return state, self.reset(key)[1].replace(reward=reward, terminated=True)
