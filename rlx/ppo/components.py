"""The objects from which a trainer is assembled, and the values that it derives from them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.tree_util import Partial

from rlx.env import Env, Potential, static
from rlx.episodes import EnvState
from rlx.errors import make_name_error, require_integer
from rlx.multiplayer.opponents import OpponentSampler, parse_opponents
from rlx.networks import MLP
from rlx.networks.protocol import Network, get_network_properties, is_recurrent
from rlx.policy.encoding import Encoding
from rlx.policy.initialization import infer_network_fields
from rlx.policy.policy import Policy, get_policy_space
from rlx.ppo.batch_shape import choose_batch_shape
from rlx.ppo.constraints.cost_limits import CostLimits, parse_cost_limits
from rlx.ppo.extension import Extension
from rlx.ppo.optimizers import OptimizerSpec, ScheduleSpec, make_optimizer, make_schedule
from rlx.ppo.rewards import compute_shaping_weight
from rlx.ppo.rollout import Collector
from rlx.ppo.settings import Settings
from rlx.ppo.state import TrainState
from rlx.shaping import make_pytree_function
from rlx.types import State

LEARNED_FIELDS = ("params", "obs_moments", "critic_moments", "value_offset")
"""The fields that a `Policy` takes from a `TrainState`."""

_DECAY_SETTINGS = {
    "learning_rate": "learning_rate_decay",
    "kl_limit": "learning_rate_decay",
    "entropy_weight": "entropy_decay",
    "shaping_scale": "shaping_decay",
}


@jax.tree_util.register_static
class _PotentialName(str):
    """A key of `env.potentials`. It is resolved on use, so it follows `ppo.replace(env=...)`."""


class Components(Settings):
    """The fields of `rlx.PPO`, which documents them."""

    env: Env
    _: dataclasses.KW_ONLY
    network: Network = static(MLP())
    potential: Potential | str | None = None
    optimizer: OptimizerSpec = static("adam")
    schedule: ScheduleSpec | None = static(None)
    opponents: Any = ()  # a tuple of `Opponent` after construction
    opponent_weights: Sequence[float] = ()
    extensions: Sequence[Extension] = ()
    cost_limits: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    checks_optimizer: bool = static(True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "extensions", _parse_extensions(self.extensions))
        shape = choose_batch_shape(vars(self), is_recurrent(self.network), self.reset_group_size)
        for name, size in shape.items():
            object.__setattr__(self, name, size)
        super().__post_init__()
        if not isinstance(self.env, Env):
            raise TypeError(f"env must be an rlx.Env, such as rlx.make returns, not {self.env!r}")
        if isinstance(self.network, str | type) or not hasattr(self.network, "apply"):
            raise ValueError(
                "network must be a flax module, such as rlx.networks.MLP() or "
                f"rlx.networks.from_nnx(Class), not {self.network!r}"
            )
        require_integer("num_players", self.env.num_players, 1)
        if is_recurrent(self.network) and self.num_envs % self.num_minibatches:
            raise ValueError(
                f"a recurrent network trains on whole sequences, so num_minibatches "
                f"({self.num_minibatches}) must divide num_envs ({self.num_envs})"
            )
        potential, is_named = self.resolve_potential(), isinstance(self.potential, str)
        normalized = {
            "opponents": parse_opponents(self.env, self.opponents, self.opponent_weights),
            "cost_limits": parse_cost_limits(self.cost_limits, self.env),
            "network": infer_network_fields(self.network, self.env),
            "potential": _PotentialName(self.potential) if is_named else potential,
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)
        if self.reset_group_size > 1 and self.env.on_host:
            raise ValueError(
                "an extension with reset groups needs a JAX environment, because a Python "
                "environment does not take a reset key for each episode"
            )
        if self.num_envs % self.reset_group_size:
            raise ValueError(
                f"the extensions' group size ({self.reset_group_size}) must divide "
                f"num_envs ({self.num_envs})"
            )

    @property
    def has_independent_critic(self) -> bool:
        """Whether the actor and the critic share neither parameters nor gradient clipping."""
        return self.clip_apart and get_network_properties(self.network).separate_critic

    @property
    def can_partition_critic(self) -> bool:
        """Whether the actor and the critic can take their gradient steps on separate devices."""
        return self.has_independent_critic and self.target_kl is None

    @property
    def all_extensions(self) -> tuple[Extension, ...]:
        """`extensions`, and after them the one for `cost_limits`, which builds on their result."""
        limits = self.active_cost_limits
        return (*self.extensions, CostLimits(limits, self)) if limits else tuple(self.extensions)

    @property
    def active_cost_limits(self) -> dict[str, float]:
        """The entries of `cost_limits` that are not None."""
        return {name: limit for name, limit in self.cost_limits.items() if limit is not None}

    @property
    def reset_group_size(self) -> int:
        """The number of consecutive environments that reset with the same keys."""
        return math.lcm(*(extension.reset_group_size for extension in self.extensions))

    @property
    def opponent_names(self) -> list[str]:
        """The names of the opponents in metrics."""
        return [opponent.name for opponent in self.opponents]

    def resolve_potential(self) -> Potential | None:
        """Return the potential as a pytree function, so that its numbers are leaves."""
        if not isinstance(self.potential, str):
            return None if self.potential is None else make_pytree_function(self.potential)
        if self.potential not in self.env.potentials:
            raise make_name_error("potential", self.potential, self.env.potentials)
        return Partial(_call_named_potential, _PotentialName(self.potential), self.env)

    def make_empty_policy(self, current: EnvState) -> Policy:
        """Return a policy without parameters for the batch of episodes `current`, [N, ...]."""
        return Policy(
            network=self.network,
            space=get_policy_space(self.env, self.network, self.scale_actions),
            scale_actions=self.scale_actions,
            precision=self.precision,
            encoding=Encoding.from_obs(current.obs, self.env.obs_categories, batch_axes=1),
            critic_encoding=Encoding.from_critic_obs(current.critic_obs),
            params=None,
            obs_moments=None,
            reward_scale=jnp.float32(1),
            potential=self.resolve_potential(),
            shaping_scale=self.shaping_scale,
            gamma=self.gamma,
        )

    def make_policy(self, state: TrainState) -> Policy:
        """Return the policy with the parameters and the normalizers of `state`."""
        learned = {name: getattr(state, name) for name in LEARNED_FIELDS}
        return self.make_empty_policy(state.runner.env).replace(**learned)

    def make_scaled_policy(self, state: TrainState) -> Policy:
        """Return `make_policy(state)` with the `reward_scale` of its critic."""
        scale = state.return_rms.get_scale(compute_shaping_weight(self, state.update))
        return self.make_policy(state).replace(reward_scale=scale)

    def make_collector(self, policy: Policy, snapshot: Policy) -> Collector:
        """Return the collector for `policy`, with `snapshot` as the opponent "past"."""
        opponents = self.opponents, self.opponent_weights
        sampler = OpponentSampler.from_opponents(self.env, *opponents, snapshot)
        info_keys = [key for extension in self.extensions for key in extension.info_keys]
        return Collector(self, self.env, policy, sampler, info_keys)

    def make_optimizer(self, update: Array | int = 0) -> optax.GradientTransformation:
        """Return the optimizer for the gradient steps of `update`."""
        learning_rate = self._make_learning_rate()
        if callable(learning_rate) and self.target_kl is not None:
            # The optimizer does not count skipped steps, so its schedule would fall behind.
            return make_optimizer(self.optimizer, lambda _: self.get_learning_rate(update))
        return make_optimizer(self.optimizer, learning_rate)

    def get_learning_rate(self, update: Array | int) -> Array:
        """Return the learning rate at the start of `update`, or NaN if the optimizer fixes it."""
        is_fixed = isinstance(self.optimizer, optax.GradientTransformation)
        rate = jnp.nan if is_fixed else self._make_learning_rate()
        step = update * self.steps_per_update
        return jnp.asarray(rate(step) if callable(rate) else rate, jnp.float32)

    def anneal_settings(self, update: Array | int) -> Self:
        """Return a copy whose decaying settings have their values after `update` updates."""
        values = self.get_numeric_fields()
        has_schedule = self.schedule is not None or callable(self.learning_rate)
        for name, decay in _DECAY_SETTINGS.items():
            if name in values and not (decay == "learning_rate_decay" and has_schedule):
                schedule = optax.linear_schedule(1.0, 1 - values[decay], self.num_updates)
                values[name] *= schedule(update).astype(jnp.float32)
        return self.replace(**values)

    def _make_learning_rate(self) -> optax.ScalarOrSchedule:
        if self.schedule is None:
            return self.learning_rate
        if callable(self.learning_rate):
            raise ValueError("schedule must be None if learning_rate is itself a schedule")
        factor = make_schedule(self.schedule, self.num_updates * self.steps_per_update)
        return lambda step: self.learning_rate * factor(step)


def _parse_extensions(extensions: Sequence[Extension] | Extension) -> tuple[Extension, ...]:
    parsed = tuple(extensions) if isinstance(extensions, list | tuple) else (extensions,)
    for extension in parsed:
        if not isinstance(extension, Extension):
            raise TypeError(f"extensions must hold instances of rlx.Extension, not {extension!r}")
        if isinstance(extension.info_keys, str):
            raise ValueError(f"info_keys must be a tuple of strings, not {extension.info_keys!r}")
    return parsed


def _call_named_potential(name: str, env: Env, state: State) -> Array | Mapping[str, Array]:
    return env.potentials[name](state)
