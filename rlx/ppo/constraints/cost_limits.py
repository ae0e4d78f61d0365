"""Limits on the mean episode sums of counters, as an extension with one critic for each."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx.env import Env
from rlx.errors import make_name_error
from rlx.policy.policy import Policy
from rlx.ppo.batch import Batch
from rlx.ppo.constraints.cost_critic import CostCritic
from rlx.ppo.constraints.multiplier import MultiplierController
from rlx.ppo.extension import Extension
from rlx.ppo.rollout import Rollout
from rlx.ppo.settings import Settings
from rlx.types import Metrics

LIMIT_PREFIX = "cost_limit/"


class _CostState(NamedTuple):
    """The state for one limit. The extension stacks them in the order of the sorted names."""

    critic: CostCritic
    controller: MultiplierController


class CostLimits(Extension):
    """Subtracts each cost's advantage, times its multiplier, from the advantage of the reward."""

    limits: Mapping[str, float]
    settings: Settings

    def init_sized_state(self, policy: Policy, env: Env, num_envs: int) -> _CostState:
        controller = MultiplierController.create_initial(num_envs)
        state = _CostState(CostCritic.from_policy(policy, num_envs), controller)
        return jax.tree.map(lambda x: jnp.stack([x] * len(self.limits)), state)

    def process_batch(
        self, state: _CostState, policy: Policy, rollout: Rollout, batch: Batch
    ) -> tuple[_CostState, Batch, Metrics]:
        def process_cost(
            inputs: tuple[_CostState, Array, Array],
        ) -> tuple[_CostState, Array, Array, Array]:
            state, cost, limit = inputs
            critic, advantage, loss = state.critic.learn_from_rollout(
                self.settings, policy, rollout, cost
            )
            progress = jnp.minimum(state.critic.update_count / self.settings.num_updates, 1)
            controller, multiplier = state.controller.adjust_multiplier(
                rollout, cost, limit, progress, self.settings.learning_rate_decay
            )
            return _CostState(critic, controller), advantage, multiplier, loss

        names = sorted(self.limits)
        costs = jnp.stack([rollout.counters[name] for name in names], dtype=jnp.float32)
        limits = jnp.array([self.limits[name] for name in names], jnp.float32)
        state, advantages, multipliers, losses = jax.lax.map(process_cost, (state, costs, limits))
        advantage = batch.advantage - (multipliers[:, None, None] * advantages).sum(0)
        columns = {
            LIMIT_PREFIX: limits,
            "cost_multiplier/": multipliers,
            "cost_value_loss/": losses,
        }
        metrics = {k + name: x[i] for k, x in columns.items() for i, name in enumerate(names)}
        return state, batch._replace(advantage=advantage / (1 + multipliers.sum())), metrics


def parse_cost_limits(limits: Mapping[str, float | None], env: Env) -> dict[str, float | None]:
    """Return `limits` as a dict. Raise ValueError unless each limits a counter of `env`."""
    if not isinstance(limits, Mapping):
        raise ValueError(f"cost_limits must map counter names to numbers, not {limits!r}")
    if limits and env.num_players > 1:
        raise ValueError(f"cost_limits needs one player, but env.num_players is {env.num_players}")
    for name, limit in limits.items():
        if not env.counters:
            raise ValueError(
                f"cost_limits names {name!r}, but the environment has no counters: return it in "
                f"each step's info, and give the environment the attribute counters = ({name!r},)"
            )
        if name not in env.counters:
            raise make_name_error("counter in cost_limits", name, env.counters)
        if isinstance(limit, str | list | tuple) or (
            isinstance(limit, Real) and not math.isfinite(limit)
        ):
            raise ValueError(f"the cost limit of {name} must be a finite number, not {limit!r}")
    return {name: float(x) if isinstance(x, Real) else x for name, x in limits.items()}
