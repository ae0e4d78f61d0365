"""An rlx environment behind gymnax's interface, for other trainers and tools."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

from rlx.env import Env, TimeStep
from rlx.spaces import Box, Discrete, Heads
from rlx.types import Action, Mask, Observation, PyTree


@struct.dataclass
class State(environment.EnvState):
    """The state of the rlx environment as `inner`, with the fields of its last time step."""

    inner: PyTree
    obs: Observation
    mask: Mask
    truncated: Array
    critic_obs: Observation = None

    @classmethod
    def from_timestep(cls, time: Array | int, inner: PyTree, ts: TimeStep) -> "State":
        """Convert the result of `Env.reset` or `Env.step` to arrays."""
        state = cls(time, inner, ts.obs, ts.mask, jnp.asarray(ts.truncated, bool), ts.critic_obs)
        return jax.tree.map(jnp.asarray, state)


@struct.dataclass
class Params(environment.EnvParams):
    """The rlx environment, whose leaves can be swept, and an optional shorter time limit."""

    max_steps_in_episode: int = np.iinfo(np.int32).max
    env: Any = None


def _infer_observation_space(obs: Observation) -> spaces.Space:
    if isinstance(obs, jax.ShapeDtypeStruct):
        return spaces.Box(-np.inf, np.inf, obs.shape, obs.dtype)
    if isinstance(obs, tuple | list):
        return spaces.Tuple([_infer_observation_space(child) for child in obs])
    children = obs if isinstance(obs, dict) else vars(obs)
    return spaces.Dict({name: _infer_observation_space(child) for name, child in children.items()})


class AsGymnax(environment.Environment[State, Params]):
    """The gymnax environment that `rlx.adapters.to_gymnax` returns.

    gymnax has no multi-discrete space, so several heads are a `Tuple` of `Discrete`. It has no
    critic observation either, so that is available only as `state.critic_obs`.
    """

    def __init__(self, env: Env) -> None:
        if env.on_host or env.num_players != 1:
            raise ValueError(
                "env must be a single-player JAX environment, but has "
                f"num_players={env.num_players} and on_host={env.on_host}"
            )
        if not isinstance(env.action_space, Box | Heads):
            raise ValueError(
                f"env.action_space is a {type(env.action_space).__name__}, which has no "
                "equivalent in gymnax: expected a Box or a space of discrete heads"
            )
        self._env = env

    @property
    def default_params(self) -> Params:
        return Params(env=self._env)

    @property
    def name(self) -> str:
        return type(self._env).__name__

    @property
    def num_actions(self) -> int:
        space = self._env.action_space
        return len(space.low) if isinstance(space, Box) else space.num_logits

    def reset_env(self, key: Array, params: Params) -> tuple[Observation, State]:
        state = State.from_timestep(0, *params.env.reset(key))
        # gymnax selects between this state and a stepped one, so their dtypes must be equal.
        action = jnp.zeros_like(params.env.action_space.no_action)
        stepped = jax.eval_shape(self.step_env, key, state, action, params)[1]
        state = jax.tree.map(
            lambda x, like: x if x.dtype == like.dtype else x.astype(like.dtype), state, stepped
        )
        return state.obs, state

    def step_env(
        self, key: Array, state: State, action: Action, params: Params
    ) -> tuple[Observation, State, Array, Array, dict[str, Any]]:
        space = params.env.action_space
        action = jnp.asarray(action).reshape(space.no_action.shape)
        if isinstance(space, Box):
            action = space.to_action(space.to_choices(action))
        else:  # gymnax actions start at 0
            action = action.astype(jnp.int32) + space.no_action + 1
        inner, ts = params.env.step(key, state.inner, action)
        state = State.from_timestep(state.time + 1, inner, ts)
        reward, terminated = jnp.asarray(ts.reward, jnp.float32), jnp.asarray(ts.terminated, bool)
        if ts.infeasible is None:
            return state.obs, state, reward, terminated, ts.info
        infeasible = jnp.asarray(ts.infeasible, bool)
        return (
            state.obs,
            state,
            reward,
            terminated | infeasible,
            ts.info | {"infeasible": infeasible},
        )

    def is_truncated(self, state: State, params: Params) -> Array:
        return state.truncated | super().is_truncated(state, params)

    def get_obs(
        self, state: State, params: Params | None = None, key: Array | None = None
    ) -> Observation:
        return state.obs

    def action_mask(self, state: State, params: Params | None = None) -> Mask:
        """Return the action mask of `state`, which is also valid after an automatic reset."""
        return state.mask

    def action_space(self, params: Params | None = None) -> spaces.Space:
        space = self._env.action_space
        if isinstance(space, Box):
            low, high = (jnp.array(bound).reshape(space.shape) for bound in (space.low, space.high))
            return spaces.Box(low, high, space.shape)
        heads = [spaces.Discrete(size) for size in cast(Heads, space).sizes]
        return heads[0] if isinstance(space, Discrete) else spaces.Tuple(heads)

    def observation_space(self, params: Params | None = None) -> spaces.Space:
        obs, _ = jax.eval_shape(self.reset_env, jax.random.key(0), params or self.default_params)
        return _infer_observation_space(obs)
