"""Small constrained problems whose optimal policies are known."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import rlx


class Combination(rlx.Env):
    """Each step has one infeasible action, one that costs 1 and one that costs 2.

    Failing costs nothing, and random play completes 24 steps with probability (2/3)^24 < 1e-4.
    With `risk`, the cheap action is infeasible with that probability. With `unavoidable`, that
    fraction of the episodes fails at the last step, whatever the actions.
    """

    scale: float = 1.0
    risk: float = 0.0
    unavoidable: float = 0.0
    length: int = rlx.static(24)

    counters = ("shortcuts",)

    @property
    def action_space(self):
        return rlx.spaces.Discrete(3)

    @property
    def named_players(self):
        return {"careful": lambda key, obs, mask: (obs.argmax() + 2) % 3}

    def reset(self, key):
        return jnp.int32(0), rlx.TimeStep(jnp.arange(self.length) == 0, jnp.ones(3, bool))

    def step(self, key, time, action):
        cost, is_last = (action - time) % 3, time + 1 == self.length
        probability = jnp.maximum((cost == 1) * self.risk, is_last * self.unavoidable)
        return time + 1, rlx.TimeStep(
            jnp.arange(self.length) == time + 1,
            jnp.ones(3, bool),
            -self.scale * cost,
            is_last,
            info={"shortcuts": cost == 1},
            infeasible=(cost == 0) | jax.random.bernoulli(key, probability),
        )


class Throttle(rlx.Env):
    """In each step, action 1 earns 1 and burns 1 fuel, so the best return is the limit."""

    consumption: float = 1.0
    length: int = rlx.static(4)

    counters = ("fuel",)

    @property
    def action_space(self):
        return rlx.spaces.Discrete(2)

    def reset(self, key):
        return jnp.int32(0), rlx.TimeStep(jnp.zeros(1), jnp.ones(2, bool))

    def step(self, key, time, action):
        obs, mask = jnp.ones(1) * (time + 1), jnp.ones(2, bool)
        is_last, info = time + 1 == self.length, {"fuel": self.consumption * action}
        return time + 1, rlx.TimeStep(obs, mask, 1.0 * action, is_last, info=info)


class RareExpense(rlx.Env):
    """One step that costs 1, or visibly 50 in 1% of the episodes. Action 0 fails, at no cost."""

    action_space = rlx.spaces.Discrete(2)

    def reset(self, key):
        is_rare = jax.random.bernoulli(key, 0.01)
        return is_rare, rlx.TimeStep(is_rare[None], jnp.ones(2, bool))

    def step(self, key, is_rare, action):
        reward, mask = -action * jnp.where(is_rare, 50.0, 1.0), jnp.ones(2, bool)
        return is_rare, rlx.TimeStep(is_rare[None], mask, reward, True, infeasible=action == 0)


class PythonThrottle(gymnasium.Env):
    """`Throttle` with a third action, which earns 5 and is infeasible."""

    observation_space = gymnasium.spaces.Box(0, 4, (1,))
    action_space = gymnasium.spaces.Discrete(3)
    counters = ("fuel",)

    def __init__(self, declares=True, key="fuel"):
        self.declares, self.key = declares, key

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {"infeasible": False} if self.declares else {}

    def step(self, action):
        self.time += 1
        info = {self.key: action == 1} | ({"infeasible": True} if action == 2 else {})
        return np.full(1, self.time, np.float32), (0, 1, 5)[action], self.time == 4, False, info
