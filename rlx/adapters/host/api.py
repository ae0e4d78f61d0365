"""Calling an environment's methods, with errors that name any violation of its API."""

import functools
import inspect
import logging
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from rlx.adapters.host.game import Game

Info = Mapping[str, Any]

_RESET = "reset(self, *, seed=None, options=None) must return (obs, info dict)"
_STEP = "step(self, action) must return (obs, reward, terminated, truncated, info dict)"


def list_layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """Return `env` and every environment that it wraps, outermost first."""
    if isinstance(env, Game):
        return [env, *env.layers]
    return [env, *list_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def get_env_name(env: gymnasium.Env) -> str:
    """Return the name of `env.unwrapped`, for messages."""
    name = type(env.unwrapped).__name__
    # Nearly every class in PettingZoo is named raw_env.
    return getattr(env.unwrapped, "metadata", {}).get("name", name) if name == "raw_env" else name


def make_api_error(env: gymnasium.Env, expected: str, actual: str) -> ValueError:
    """Return the error for a Gymnasium or PettingZoo `env` that violates the rule `expected`."""
    suite = "Gymnasium" if isinstance(env, gymnasium.Env) else "PettingZoo"
    return ValueError(f"{get_env_name(env)} violates {suite}'s API: {expected}, but {actual}")


def validate_result(env: gymnasium.Env, result: object, types: list[type], expected: str) -> Any:
    """Return `result` if it has one value of each of `types`, else raise ValueError."""
    if not isinstance(result, tuple | list):
        raise make_api_error(env, expected, f"returned {type(result).__name__}")
    if len(result) != len(types) or not all(map(isinstance, result, types)):
        type_names = ", ".join(type(value).__name__ for value in result)
        raise make_api_error(env, expected, f"returned {len(result)} values ({type_names})")
    return result


def reset_env(env: gymnasium.Env, **kwargs: int) -> tuple[Any, Info]:
    """Return the observation and the info of `env.reset(**kwargs)`."""
    try:
        result = env.reset(**kwargs)
    except TypeError:
        for depth, layer in enumerate(list_layers(env)):
            try:  # a wrapper also passes `options` to the next layer
                inspect.signature(layer.reset).bind(**kwargs, **{"options": None} if depth else {})
            except TypeError as error:
                raise make_api_error(env, _RESET, f"the call raised TypeError: {error}") from None
        raise
    is_valid = type(result) is tuple and len(result) == 2 and type(result[1]) is dict
    return result if is_valid else validate_result(env, result, [object, Mapping], _RESET)


def step_env(env: gymnasium.Env, action: object) -> tuple[Any, Any, Any, Any, Info]:
    """Return the five results of `env.step(action)`."""
    try:
        result = env.step(action)
    except ValueError as error:
        if "expected 5, got 4" in str(error):  # a wrapper unpacked the results of the old gym API
            raise make_api_error(env, _STEP, "returned 4 values") from error
        raise
    is_valid = type(result) is tuple and len(result) == 5 and type(result[4]) is dict
    return result if is_valid else validate_result(env, result, [*[object] * 4, Mapping], _STEP)


def close_env(env: gymnasium.Env) -> None:
    """Call `env.close()`, and only log an exception, because it does not affect training."""
    try:
        env.close()
    except Exception as error:
        warn_once(f"{get_env_name(env)}.close() failed with {type(error).__name__}: {error}")


def to_scalar(name: str, value: object) -> float:
    """Return `value`, which may be an array or a list of size 1, as a Python number."""
    if isinstance(value, int | float):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be a numeric scalar, not {value!r}")
    return float(array.item())


@functools.cache
def warn_once(message: str) -> None:
    """Log `message` as a warning, unless this process has already logged it."""
    logging.getLogger("rlx").warning(message)
