"""The adapter for jumanji environments, with flat, per-head and joint masks."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from jax import Array
from jumanji import registration, types, wrappers

from rlx import spaces
from rlx.adapters.base import SuiteEnv, reject_ignored_mask, require_single_player
from rlx.adapters.env_factory import EnvFactory
from rlx.adapters.jumanji.heuristics import HEURISTICS
from rlx.adapters.jumanji.instances import load_instance
from rlx.adapters.masks import make_all_legal_mask
from rlx.env import PlayEpisode, TimeStep, static
from rlx.errors import check_arguments, make_name_error
from rlx.gif import subsample_frames
from rlx.masking import convert_mask
from rlx.types import Mask, Observation, State

MaskKind = Literal["joint", "per_head"]

# Their time limit also sizes arrays or scales rewards, so reaching it is a termination.
_FINITE_HORIZON = ("MMST", "SearchAndRescue")
_PARTIALLY_OBSERVABLE = ("Minesweeper", "LevelBasedForaging", "RobotWarehouse", "SearchAndRescue")


class JumanjiEnv(SuiteEnv):
    """A jumanji environment. It uses jumanji's state, and its observation is a flat dict.

    The agents of a multi-agent environment are the heads of one policy, with summed rewards.
    """

    time_limit: int | None
    """The step count at which the adapter truncates, if jumanji would terminate instead."""
    has_mask: bool = static(True)
    instance: dict[str, Any] | None = None
    """Fields of the initial state, which replace those that the generator samples."""
    strict_instance: bool = static(True)
    """Whether an invalid value in `instance` is an error, or only a warning."""

    @property
    def mask_source(self) -> str | None:
        return "observation.action_mask" if self.has_mask else None

    @property
    def named_players(self) -> Mapping[str, Callable[..., Any]]:
        return super().named_players or HEURISTICS.get(self._preset_key[1], {})

    @property
    def hidden_information(self) -> bool | None:
        return self._preset_key[1] in _PARTIALLY_OBSERVABLE or super().hidden_information

    @property
    def _preset_key(self) -> tuple[str, str]:
        return "jumanji", type(self.factory.template).__name__

    def with_instance(self, source: object) -> "JumanjiEnv":
        """Return a copy that starts from `source`: a dict of arrays, a .npz file, or None."""
        env, strict = self.factory.template, self.strict_instance
        return self.replace(instance=None if source is None else load_instance(env, source, strict))

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        env = self.factory.build_env()
        if self.instance is not None:
            env = copy.copy(env)
            env.generator = partial(_generate_instance, env.generator, self.instance)
        state, time_step = env.reset(_to_raw_key(key))
        return state, _convert_time_step(time_step, self.space)

    def step(self, key: Array, state: State, action: Array) -> tuple[State, TimeStep]:
        env = self.factory.build_env()
        if self.time_limit is not None:
            env = copy.copy(env)
            env.time_limit = np.iinfo(np.int32).max
        state, time_step = env.step(state, jnp.asarray(action, env.action_spec.dtype))
        ts = _convert_time_step(time_step, self.space)
        reward = jnp.sum(time_step.reward, dtype=jnp.float32)
        discount = jnp.asarray(time_step.discount)
        if _has_builtin_step(env):  # its discount is 0 or 1
            terminated = time_step.last() & jnp.all(discount == 0)
            if not isinstance(self.space, spaces.Box):
                # Snake and FlatPack can continue with an empty action mask, and no further reward.
                terminated |= ~jnp.array([x.any() for x in jax.tree.leaves(ts.mask)]).any()
        else:
            # Continuing with probability d multiplies the expected later rewards by d, in
            # training, evaluation and search alike.
            terminated = jax.random.uniform(key) >= discount.max()
            reward = jnp.where(_is_valid_discount(discount), reward, jnp.nan)
        timed_out = self.time_limit is not None and state.step_count >= self.time_limit
        truncated = (time_step.last() & ~terminated) | timed_out
        return state, ts.replace(reward=reward, terminated=terminated, truncated=truncated)

    def write_replay(self, play: PlayEpisode, stem: Path, fps: float) -> list[Path]:
        path, states = Path(f"{stem}.gif"), subsample_frames([state for state, _ in play(self)])
        self.factory.template.animate(states, interval=round(1000 / fps), save_path=str(path))
        return [path]


def _to_raw_key(key: Array) -> Array:
    """Return `key` as raw data of the default PRNG, which a checkpoint of the state can store."""
    data, shape = jax.random.key_data(key), jax.eval_shape(jax.random.PRNGKey, 0).shape
    return data if data.shape == shape else jax.random.bits(key, shape, jnp.uint32)


def _generate_instance(
    generator: Callable[[Array], State], instance: dict[str, Any], key: Array
) -> State:
    state = generator(key)
    return state.replace(
        **{name: jnp.asarray(x, jnp.result_type(state[name])) for name, x in instance.items()}
    )


def _is_valid_discount(discount: Array) -> Array:
    """Return whether all nonzero entries of `discount` are equal and lie in [0, 1]."""
    maximum = jnp.max(discount)
    return jnp.all((discount == maximum) | (discount == 0)) & (maximum >= 0) & (maximum <= 1)


def _check_first_discount(env: jumanji.Environment, space: spaces.Space) -> None:
    """Raise ValueError if the first discount of `env` is invalid. Compiled code cannot raise."""

    def get_discount(key: Array) -> Array:
        state, time_step = env.reset(jax.random.key_data(key))
        decision = space.sample(key, _convert_time_step(time_step, space).mask)
        action = jnp.asarray(space.to_action(decision.choices), env.action_spec.dtype)
        return env.step(state, action)[1].discount

    is_valid = True
    # `rlx.check` and the trainer report a failing step.
    with suppress(Exception), jax.core.eval_context():
        discount = jax.jit(get_discount)(jax.random.key(0))
        is_valid = bool(_is_valid_discount(discount))
    if not is_valid:
        raise ValueError(
            f"{type(env).__name__}'s discount is {discount}, but the agents' rewards are summed, "
            "so it must be in [0, 1] and equal for all agents, or 0 for a terminated agent"
        )


def _convert_time_step(time_step: types.TimeStep, space: spaces.Space) -> TimeStep:
    """Return the observation, mask and info of jumanji's `time_step`."""
    obs = _flatten_observation(time_step.observation)
    if "action_mask" in obs:
        # The normalizer skips boolean leaves, so cast the mask in the observation too.
        mask: Mask = convert_mask(obs["action_mask"], obs["action_mask"].shape)
        obs["action_mask"] = mask
        mask = tuple(mask) if isinstance(space, spaces.MultiDiscrete) else mask
    else:
        mask = make_all_legal_mask(space)
    extras = time_step.extras or {}
    info = {"illegal": extras["invalid_action"]} if "invalid_action" in extras else {}
    return TimeStep(obs, mask, info=info)


def _flatten_observation(observation: Observation) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "observation": jnp.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(observation)
    }


def _has_builtin_step(env: jumanji.Environment) -> bool:
    """Return whether `env.step` is defined by jumanji, and not by a user's subclass."""
    return type(env).step.__module__.startswith("jumanji.environments.")


def _infer_space(
    spec: jumanji.specs.BoundedArray, mask: Mask, mask_kind: MaskKind | None
) -> spaces.Space:
    if jnp.issubdtype(spec.dtype, jnp.floating):
        return spaces.Box(spec.minimum, spec.maximum, spec.shape)
    if len(spec.shape) > 1 or np.asarray(spec.minimum).any():
        raise ValueError(f"action_spec must be a scalar or a vector with minimum 0, not {spec}")
    sizes = tuple((np.broadcast_to(np.asarray(spec.maximum), spec.shape).ravel() + 1).tolist())
    if not spec.shape:
        return spaces.Discrete(sizes[0])
    if mask is None:
        return spaces.MultiDiscrete(sizes)
    is_joint = mask_kind != "per_head" and mask.shape == sizes
    is_per_head = mask_kind != "joint" and mask.shape[:-1] == spec.shape and len(set(sizes)) == 1
    if is_joint and is_per_head:
        raise ValueError(
            "action_mask has the ambiguous shape (2, 2): set mask_kind to joint or per_head"
        )
    if is_joint:
        return spaces.Joint(sizes)
    # MultiCVRP's spec has one choice too many, so the size comes from the mask.
    if is_per_head and mask.shape[1] <= sizes[0]:
        return spaces.MultiDiscrete((mask.shape[1],) * len(sizes))
    raise ValueError(f"action_mask has shape {mask.shape}, which does not match head sizes {sizes}")


def _reject_unsupported_wrappers(env: jumanji.Environment) -> None:
    unsupported = wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper
    while isinstance(env, wrappers.Wrapper):
        if isinstance(env, unsupported):
            raise ValueError(f"remove {type(env).__name__}: rlx resets and batches environments")
        env = env._env


def adapt(
    source: jumanji.Environment | type,
    /,
    mask_kind: MaskKind | None = None,
    strict_instance: bool = True,
    **env_args: Any,
) -> JumanjiEnv:
    """Wrap a jumanji class or instance. `env_args` go to its constructor.

    `mask_kind` is required only for two heads with two choices each. With `strict_instance=False`,
    an invalid value in `instance` is logged and cast.
    """
    check_arguments(adapt, {"strict_instance": strict_instance}, complete=False)
    if mask_kind not in (None, "joint", "per_head"):
        raise make_name_error("mask_kind", str(mask_kind), ("joint", "per_head"))
    takes_instance = isinstance(source, type) and "instance" in inspect.signature(source).parameters
    instance = None if takes_instance else env_args.pop("instance", None)
    is_swept = isinstance(env_args.get("time_limit"), jax.Array)
    time_limit = env_args.pop("time_limit") if is_swept else None
    factory = EnvFactory.from_source(source, env_args, ("mask_kind", "strict_instance"))
    env = factory.template
    _reject_unsupported_wrappers(env)
    has_finite_horizon = any(base.__name__ in _FINITE_HORIZON for base in type(env).__mro__)
    if _has_builtin_step(env) and hasattr(env, "time_limit") and not has_finite_horizon:
        time_limit = time_limit if is_swept else env.time_limit
    elif is_swept:
        raise ValueError(f"the time_limit of {type(env).__name__} cannot be swept")
    require_single_player(type(env).__name__, getattr(env, "num_players", 1))
    state, first = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
    obs = jax.eval_shape(_flatten_observation, first.observation)
    mask = obs.get("action_mask")
    space = _infer_space(env.action_spec, mask, mask_kind)
    if mask is None and not type(env).__module__.startswith("jumanji.environments."):
        outputs = {"observation": obs, "extras": first.extras, "state": state}
        reject_ignored_mask(env, outputs, space, "give the observation a field action_mask")
    if not _has_builtin_step(env) and np.size(first.discount) > 1:
        _check_first_discount(env, space)
    adapted = JumanjiEnv(factory, space, time_limit, mask is not None, None, strict_instance)
    return adapted.with_instance(instance)


def list_names() -> list[str]:
    """Return the IDs of jumanji's registered environments."""
    return sorted(jumanji.registered_environments())


def make(name: str, /, **env_args: Any) -> JumanjiEnv:
    """Return the environment that jumanji registers as `name`."""
    if name not in list_names():
        raise make_name_error("jumanji environment", name, list_names())
    spec = registration._REGISTRY[name]  # `jumanji.make` does not expose the class
    cls = registration.load(spec.entry_point)
    return adapt(cls, **_resolve_generator(cls, spec.kwargs, env_args))


def _resolve_generator(
    cls: type, defaults: dict[str, Any], env_args: dict[str, Any]
) -> dict[str, Any]:
    """Return the arguments for `cls`, passing the `env_args` that it lacks to a new generator."""
    accepted = [*inspect.signature(cls).parameters, "mask_kind", "instance", "strict_instance"]
    overrides = {name: value for name, value in env_args.items() if name not in accepted}
    if not overrides or "generator" not in accepted or "generator" in env_args:
        return defaults | env_args
    env = EnvFactory.from_source(cls, defaults).template
    original = getattr(env, "generator", None) or env._generator
    check_arguments(type(original), overrides, extra_names=accepted, complete=False)
    attributes = {name.lstrip("_"): value for name, value in vars(original).items()}
    parameters = inspect.signature(type(original)).parameters
    generator_args = {name: attributes[name] for name in parameters if name in attributes}
    generator = EnvFactory.from_source(type(original), generator_args | overrides).template
    remaining = {name: value for name, value in env_args.items() if name in accepted}
    return defaults | remaining | {"generator": generator}
