"""Constrained environments in which the highest return violates a constraint."""

import jax.numpy as jnp

import rlx
from tests.runs.tuning.problems import PRESET


class Cliff(rlx.Env):
    """One step. Action a earns `prize` × a and burns a fuel, and the last action is infeasible."""

    prize: float = 1.0
    instance: float = 0.0  # is added to the reward
    is_hard: bool = rlx.static(True)

    action_space = rlx.spaces.Discrete(3)
    counters = ("fuel",)
    preset = property(lambda self: PRESET | {"learning_rate": 0.1})
    named_players = property(
        lambda self: {"reckless": lambda key, obs, mask: 2, "safe": lambda key, obs, mask: 0}
    )

    def reset(self, key):
        return 0, rlx.TimeStep(jnp.ones(1), jnp.ones(3, bool))

    def step(self, key, state, action):
        return state, self.reset(key)[1].replace(
            reward=self.prize * action + self.instance,
            terminated=True,
            info={"fuel": action},
            infeasible=action == 2 if self.is_hard else None,
        )
