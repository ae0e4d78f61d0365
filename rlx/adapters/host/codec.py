"""The array layout in which a Python environment's results reach compiled code."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from rlx import spaces
from rlx.adapters.base import require_single_player
from rlx.adapters.host import actions, api, masks, observations
from rlx.adapters.host.game import Game, GameProperties, get_turn
from rlx.env import TimeStep
from rlx.types import Mask, Observation

POTENTIAL_METHOD = "shaping_potential"
INFEASIBLE_KEY = "infeasible"


def _read_counter_names(env: gymnasium.Env) -> tuple[str, ...]:
    """Return the attribute `counters` of `env` if it lists names. It may be unrelated to rlx."""
    names = env.get_wrapper_attr("counters") if env.has_wrapper_attr("counters") else ()
    is_list = isinstance(names, tuple | list) and all(isinstance(x, str) for x in names)
    return tuple(names) if is_list else ()


class Codec:
    """The spaces and the array layout of `env`, inferred from the `obs` and `info` of its reset.

    All instances from one factory share a codec. A *frame* is a list of arrays that describes one
    state: the leaves of the observation and of any `info["critic_obs"]`, the current player (only
    in a game), the flat mask and the potential. `layout` has their shapes and dtypes.
    """

    def __init__(
        self, env: gymnasium.Env, obs: Observation, info: api.Info, mask_from: masks.MaskFrom
    ) -> None:
        for name in ("action_space", "observation_space"):
            if not env.has_wrapper_attr(name):
                raise ValueError(f"{api.get_env_name(env)} must have the attribute {name}")
        game = next((layer for layer in api.list_layers(env) if isinstance(layer, Game)), None)
        if not game and env.has_wrapper_attr("num_players"):
            require_single_player(api.get_env_name(env), env.get_wrapper_attr("num_players"))
        self.properties = game.properties if game else GameProperties()
        self.is_game = is_game = self.properties.player_count > 1
        self.env_class = type(env.unwrapped)
        self.render_modes = getattr(env.unwrapped, "metadata", {}).get("render_modes") or ()
        self.has_potential = env.has_wrapper_attr(POTENTIAL_METHOD)
        self.counters = () if is_game else _read_counter_names(env)
        self.has_hard_constraints = not is_game and INFEASIBLE_KEY in info
        self.info_keys = (*self.counters, *[INFEASIBLE_KEY] * self.has_hard_constraints)
        self.actions = actions.ActionCodec(env.action_space)
        self.space = space = self.actions.space
        observations.validate_observation_space(env)
        parts = observations.flatten_space(env.observation_space)
        self._leaves = [observations.Leaf("obs", *item) for item in parts.items()]
        critic_obs = info.get("critic_obs")
        parts = (
            {}
            if critic_obs is None
            else observations.flatten_space(observations.infer_space(critic_obs))
        )
        self._critic_leaves = [observations.Leaf('info["critic_obs"]', *x) for x in parts.items()]
        self.categories = {leaf.name: leaf.categories for leaf in self._leaves if leaf.categories}
        self.mask_source = masks.find_mask_source(env, obs, info, space, mask_from)
        # A mask that appears only in a later step must not be ignored.
        self.check_for_mask = space.is_maskable and mask_from is not False and not self.mask_source
        self._mask_shape = (space.mask_size if self.mask_source else 1,)
        self.layout = [
            *((leaf.shape, leaf.dtype) for leaf in self._leaves + self._critic_leaves),
            *[((), np.dtype(np.int32))] * is_game,
            (self._mask_shape, np.dtype(bool)),
            ((self.properties.player_count,) * is_game, np.dtype(np.float32)),
        ]
        frame = [np.zeros((1, *shape), dtype) for shape, dtype in self.layout]
        self.write_frame(frame, 0, env, obs, info)
        if self.check_for_mask:
            masks.reject_ignored_mask(env, obs, info, space, info_only=False)
        shapes = {leaf.path: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in self._leaves}
        native_obs = observations.map_space(lambda path, _: shapes[path], env.observation_space)
        self.native_inputs = native_obs, self._infer_native_mask(env, obs, info)

    def _infer_native_mask(self, env: gymnasium.Env, obs: Observation, info: api.Info) -> Mask:
        """Return the shapes of the mask in the environment's format, which exports accept."""
        if not self.mask_source:
            return jax.eval_shape(self._nest_mask, jax.ShapeDtypeStruct(self._mask_shape, bool))
        mask = self.mask_source.read_mask(env, obs, info)
        if self.actions.is_composite:
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(np.shape(x), bool), mask, is_leaf=masks.is_flat
            )
        if isinstance(self.space, spaces.MultiDiscrete) and masks.is_per_head(mask, self.space):
            return tuple(jax.ShapeDtypeStruct((size,), bool) for size in self.space.sizes)
        is_discrete = isinstance(self.space, spaces.Discrete)
        return jax.ShapeDtypeStruct(self._mask_shape if is_discrete else np.shape(mask), bool)

    def is_compatible(self, other: "Codec") -> bool:
        """Return whether the environment of `other` can replace this one in a training state."""
        names = "space", "layout", "categories", "info_keys"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def read_info_values(self, info: api.Info) -> list[float]:
        """Return the entries `info_keys` of a step's `info`."""
        if missing := [name for name in self.counters if name not in info]:
            raise ValueError(f"counters lists {missing[0]!r}, so every step's info must have it")
        return [api.to_scalar(f"info[{key!r}]", info.get(key, False)) for key in self.info_keys]

    def write_frame(
        self,
        frame: list[np.ndarray],
        row: int,
        env: gymnasium.Env,
        obs: Observation,
        info: api.Info,
        terminated: bool = False,
        truncated: bool = False,
    ) -> None:
        """Write the current state of `env` into `row` of the batched `frame`.

        MaskablePPO uses neither the mask of a final state nor the observation of a terminal state,
        so environments that were written for it may omit them.
        """
        if self.is_game:
            frame[-3][row] = get_turn(env).player
        for array, leaf in zip(frame, self._leaves, strict=False):
            try:
                array[row] = leaf.extract_array(obs)
            except ValueError:
                if not terminated:
                    raise
        if terminated:
            return
        if self._critic_leaves or "critic_obs" in info:
            self._write_critic_obs(frame[len(self._leaves) :], row, info.get("critic_obs"))
        if self.mask_source and not truncated:
            mask = self.mask_source.read_mask(env, obs, info)
            if type(mask) is not np.ndarray or mask.shape != self._mask_shape or mask.dtype != bool:
                mask = masks.flatten_mask(mask, self.actions, self.mask_source)
            frame[-2][row] = mask
        if self.has_potential:
            value = env.get_wrapper_attr(POTENTIAL_METHOD)()
            frame[-1][row] = value if self.is_game else api.to_scalar("shaping_potential()", value)

    def _write_critic_obs(self, arrays: list[np.ndarray], row: int, value: Observation) -> None:
        if (value is None) == bool(self._critic_leaves):
            raise ValueError(
                'info["critic_obs"] must be set by every reset and non-terminal step, or by none, '
                f"but is now {'missing' if value is None else 'set'}, unlike at the first reset"
            )
        for array, leaf in zip(arrays, self._critic_leaves, strict=False):
            array[row] = leaf.extract_array(value)

    def read_frame(self, frame: list[jax.Array]) -> TimeStep:
        """Return a time step with the observations, the mask and the player of one `frame`."""
        obs = observations.encode_leaves(self._leaves, frame)
        player = frame[-3] if self.is_game else 0
        critic_obs = observations.encode_leaves(self._critic_leaves, frame[len(self._leaves) :])
        return TimeStep(
            obs,
            self._nest_mask(frame[-2]),
            player=player,
            critic_obs=critic_obs if self._critic_leaves else None,
        )

    def _nest_mask(self, flags: jax.Array) -> Mask:
        flags = flags if self.mask_source else jnp.ones(self.space.mask_size, bool)
        return actions.nest_mask(self.actions.native, self.space, flags)
