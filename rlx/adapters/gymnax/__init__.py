"""The adapter for gymnax environments, including user-defined ones with an `action_mask` method."""

import dataclasses
import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments import spaces as gymnax_spaces
from gymnax.environments.environment import Environment, EnvParams
from jax import Array

from rlx import spaces
from rlx.adapters.base import SuiteEnv, reject_ignored_mask, require_single_player
from rlx.adapters.env_factory import EnvFactory
from rlx.adapters.masks import make_all_legal_mask
from rlx.env import Categories, PlayEpisode, TimeStep, static
from rlx.errors import make_name_error
from rlx.gif import subsample_frames, write_gif
from rlx.types import Action, Observation, State

_TIME_LIMIT = "max_steps_in_episode"


class GymnaxEnv(SuiteEnv):
    """A gymnax environment. It uses gymnax's state, and `params` are its sweepable leaves.

    The wrapped environment may also define `action_mask(state, params)`, `potentials` and `preset`.
    """

    params: EnvParams
    num_states: int | None = static()
    """The size of a discrete observation space, whose observations are one-hot encoded."""
    has_illegal_flag: bool = static(False)

    @property
    def _preset_key(self) -> tuple[str, str]:
        return "gymnax", self.factory.template.name

    @property
    def mask_source(self) -> str | None:
        has_mask = hasattr(self.factory.template, "action_mask")
        return "action_mask(state, params)" if has_mask else None

    @property
    def obs_categories(self) -> Mapping[str, Categories]:
        return {"": Categories((self.num_states,), (0,), ())} if self.num_states else {}

    @property
    def native_inputs(self) -> tuple[Any, Any] | None:
        if not self.num_states:
            return None
        mask = jax.eval_shape(lambda: self.reset(jax.random.key(0))[1].mask)
        mask = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, bool), mask)
        return jax.ShapeDtypeStruct((), jnp.int32), mask

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        env = self.factory.build_env()
        obs, state = env.reset_env(key, self.params)
        return state, self._make_time_step(env, state, obs, {"illegal": False})

    def step(self, key: Array, state: State, action: Action) -> tuple[State, TimeStep]:
        env = self.factory.build_env()
        if isinstance(self.space, spaces.Box):
            bounds = env.action_space(self.params)
            action = jnp.clip(jnp.asarray(action), bounds.low, bounds.high)
        elif isinstance(self.space, spaces.MultiDiscrete):
            action = tuple(action)
        # `env.step` would reset automatically, and discard the final state.
        obs, state, reward, terminated, info = env.step_env(key, state, action, self.params)
        truncated = env.is_truncated(state, self.params)
        if type(env).is_terminal is not Environment.is_terminal:
            # In gymnax 0.x `is_terminal` includes the time limit, so evaluate it without a limit.
            unlimited = dataclasses.replace(self.params, **{_TIME_LIMIT: np.iinfo(np.int32).max})
            terminated = jnp.where(truncated, env.is_terminal(state, unlimited), terminated)
        return state, self._make_time_step(env, state, obs, info).replace(
            reward=jnp.asarray(reward, jnp.float32).reshape(()),
            terminated=jnp.asarray(terminated, bool).reshape(()),
            truncated=jnp.asarray(truncated, bool),
        )

    def write_replay(self, play: PlayEpisode, stem: Path, fps: float) -> list[Path]:
        from gymnasium.error import DependencyNotInstalled
        from gymnax.visualize import Visualizer
        from matplotlib import pyplot
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        env, states = self.factory.template, subsample_frames([state for state, _ in play(self)])

        def render_frame(state: State) -> np.ndarray:
            figure = env.render(state, self.params)[0]
            pyplot.close(figure)
            (canvas := FigureCanvasAgg(figure)).draw()
            return np.array(canvas.buffer_rgba())[..., :3]

        if hasattr(env, "render"):
            return [write_gif(map(render_frame, states), stem, fps)]
        if not (env.name.endswith("-MinAtar") or ".classic_control." in type(env).__module__):
            return []
        visualizer, path = Visualizer(env, self.params, states), Path(f"{stem}.gif")
        visualizer.interval = round(1000 / fps)
        try:
            visualizer.animate(str(path))
        except (ImportError, DependencyNotInstalled) as error:
            raise ValueError(f"{env.name} cannot be rendered: {error}") from None
        return [path]

    def _make_time_step(
        self, env: Environment, state: State, obs: Observation, info: dict[str, Any]
    ) -> TimeStep:
        has_mask = hasattr(env, "action_mask")
        mask = env.action_mask(state, self.params) if has_mask else make_all_legal_mask(self.space)
        if self.num_states:
            obs = self.obs_categories[""].one_hot(jnp.reshape(obs, ()))
        info = {"illegal": jnp.asarray(info["illegal"], bool)} if self.has_illegal_flag else {}
        return TimeStep(obs, mask, info=info)


def _convert_space(space: gymnax_spaces.Space) -> spaces.Space:
    if isinstance(space, gymnax_spaces.Discrete):
        return spaces.Discrete(space.n)
    if isinstance(space, gymnax_spaces.Box):
        if any(isinstance(bound, jax.core.Tracer) for bound in (space.low, space.high)):
            return spaces.Box(-np.inf, np.inf, space.shape)  # `step` clips to the swept bounds
        return spaces.Box(space.low, space.high, space.shape)
    if isinstance(space, gymnax_spaces.Tuple) and all(hasattr(head, "n") for head in space.spaces):
        return spaces.MultiDiscrete(tuple(head.n for head in space.spaces))
    raise ValueError(f"the action space must be Discrete, Box or a Tuple of Discrete, not {space}")


def _reject_bypassed_methods(cls: type) -> None:
    """Raise ValueError if `cls` has code in `step` or `reset`, which the adapter never calls."""
    if not issubclass(cls, Environment):
        raise ValueError(
            f"{cls.__name__} is a gymnax wrapper, which resets inside `step` and discards the "
            "final state: pass the unwrapped environment, or subclass it and override step_env "
            "and reset_env"
        )
    for method in ("step", "reset"):
        owner = next(base for base in cls.__mro__ if method in vars(base))
        if not owner.__module__.startswith("gymnax."):
            raise ValueError(
                f"{owner.__name__} overrides `{method}`, which rlx never calls: "
                f"move that code to `{method}_env`"
            )


def _reject_inherited_time_limit(env: Environment, params: EnvParams) -> None:
    subclasses = [base for base in type(params).__mro__ if base is not EnvParams]
    if (
        type(env).is_truncated is Environment.is_truncated
        and not any(_TIME_LIMIT in inspect.get_annotations(base) for base in subclasses)
        and getattr(params, _TIME_LIMIT, 1) == 1
    ):
        raise ValueError(
            f"{type(env).__name__} sets no {_TIME_LIMIT}, and gymnax's default truncates every "
            "episode after one step: declare it in your EnvParams"
        )


def _convert_parameter(name: str, value: object) -> object:
    if isinstance(value, str):
        raise ValueError(f"{name} must be a number, but is {value!r}")
    return np.asarray(value) if isinstance(value, list) else value


def adapt(source: Environment | type, /, **env_args: Any) -> GymnaxEnv:
    """Wrap a gymnax class or instance. `env_args` go to its constructor or its `EnvParams`."""
    _reject_bypassed_methods(source if isinstance(source, type) else type(source))
    signature = inspect.signature(source).parameters if isinstance(source, type) else {}
    constructor_args = {name: value for name, value in env_args.items() if name in signature}
    with jax.ensure_compile_time_eval():
        defaults = EnvFactory.from_source(source, constructor_args).template.default_params
        fields = tuple(field.name for field in dataclasses.fields(defaults))
        overrides = {
            name: _convert_parameter(name, env_args.pop(name))
            for name in fields
            if name in env_args and name not in signature
        }
        factory = EnvFactory.from_source(source, env_args, fields)
        env = factory.template
        params = dataclasses.replace(env.default_params, **overrides)
        if _TIME_LIMIT not in overrides:
            _reject_inherited_time_limit(env, params)
        space, num_states = _convert_space(env.action_space(params)), None
        with suppress(NotImplementedError):
            num_states = getattr(env.observation_space(params), "n", None)

    def take_first_step(key: Array, params: EnvParams) -> dict[str, Any]:
        zeros = jnp.zeros_like(space.no_action)
        action = tuple(zeros) if isinstance(space, spaces.MultiDiscrete) else zeros
        obs, state, *_, info = env.step_env(key, env.reset_env(key, params)[1], action, params)
        return {"obs": obs, "state": state, "info": info}

    require_single_player(type(env).__name__, getattr(env, "num_players", 1))
    trace_step = partial(jax.eval_shape, take_first_step, jax.random.key(0), params)
    has_mask, outputs = hasattr(env, "action_mask"), {}
    if not has_mask and not type(env).__module__.startswith("gymnax."):  # user-defined
        with suppress(Exception):  # `rlx.check` and the trainer report a failing step
            outputs = trace_step()
        reject_ignored_mask(env, outputs, space, "define action_mask(state, params)")
    has_illegal_flag = has_mask and "illegal" in trace_step()["info"]
    return GymnaxEnv(factory, space, params, num_states, has_illegal_flag)


def list_names() -> list[str]:
    """Return the IDs of gymnax's registered environments."""
    return list(gymnax.registered_envs)


def make(name: str, /, **env_args: Any) -> GymnaxEnv:
    """Return the environment that gymnax registers as `name`."""
    if name not in list_names():
        raise make_name_error("gymnax environment", name, list_names())
    source = gymnax.registration._registry[name]  # `gymnax.make` does not expose the signature
    return adapt(source, **env_args) if isinstance(source, type) else adapt(source(**env_args))
