"""A Stable-Baselines3 `VecEnv` that steps a batch of JAX environments in one jitted call."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array
from stable_baselines3.common.vec_env import VecEnv

import rlx
from rlx.trees import select_rows
from rlx.types import PyTree, State


@partial(jax.jit, static_argnames="num_envs")
def _reset_batch(env: rlx.Env, num_envs: int) -> tuple[State, Array, Array]:
    state, ts = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), num_envs))
    return state, ts.obs, jnp.concatenate(ts.mask, axis=-1)


@jax.jit
def _step_batch(env: rlx.Env, state: State, actions: Array) -> PyTree:
    state, ts = jax.vmap(env.step, (None, 0, 0))(jax.random.key(0), state, actions)
    stepped = state, ts.obs, jnp.concatenate(ts.mask, axis=-1)
    after_reset = select_rows(ts.done, _reset_batch(env, len(actions)), stepped)
    return after_reset, ts.reward, ts.done, ts.truncated, ts.obs


class JaxVecEnv(VecEnv):
    """A batch of instances of a deterministic rlx environment with independent action heads."""

    render_mode = None

    def __init__(self, env: rlx.Env, num_envs: int) -> None:
        assert isinstance(env.action_space, rlx.spaces.MultiDiscrete)
        self.env, self.num_envs = env, num_envs
        observation_space = spaces.Box(0, 1, self.reset().shape[1:], np.uint8)
        action_space = spaces.MultiDiscrete(list(env.action_space.sizes))
        super().__init__(num_envs, observation_space, action_space)
        self.step(np.zeros((num_envs, *env.action_space.shape), np.int64))  # compile before timing

    def reset(self) -> np.ndarray:
        self.state, obs, self.masks = _reset_batch(self.env, self.num_envs)
        return np.array(obs)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        after_reset, reward, done, truncated, final_obs = _step_batch(
            self.env, self.state, self.actions
        )
        self.state, obs, self.masks = after_reset
        infos = [
            {"TimeLimit.truncated": True, "terminal_observation": np.array(final_obs)[index]}
            if is_truncated
            else {}
            for index, is_truncated in enumerate(np.asarray(truncated))
        ]
        return np.array(obs), np.array(reward), np.array(done), infos

    def env_method(self, method_name: str, *args: object, **kwargs: object) -> list[np.ndarray]:
        return list(np.array(self.masks))  # MaskablePPO calls only `action_masks`

    def get_attr(self, attr_name: str, indices: object = None) -> list[None]:
        return [None] * self.num_envs

    def set_attr(self, attr_name: str, value: object, indices: object = None) -> None:
        raise NotImplementedError

    def env_is_wrapped(self, wrapper_class: type, indices: object = None) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        """Do nothing: this class holds no external resources."""
