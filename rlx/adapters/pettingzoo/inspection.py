"""Reading the static properties of a PettingZoo environment: its wrappers, spaces and metadata."""

import contextlib
import inspect
from collections.abc import Callable
from typing import TypeAlias

from gymnasium import Space
from pettingzoo import AECEnv, ParallelEnv, utils

from rlx.adapters.host import api, game
from rlx.adapters.pettingzoo import padding

PettingZooEnv: TypeAlias = AECEnv | ParallelEnv

_PERFECT_INFORMATION_GAMES = ("tictactoe", "connect_four", "chess", "go")
_COOPERATIVE_GAMES = (
    *("cooperative_pong", "hanabi", "knights_archers_zombies"),
    *("multiwalker", "pistonball", "pursuit"),
)


def list_layers(env: PettingZooEnv) -> list[PettingZooEnv]:
    """Return `env` and every environment that it wraps, outermost first."""
    attributes = (vars(env).get(name) for name in ("env", "aec_env"))
    inner = next((x for x in attributes if isinstance(x, PettingZooEnv)), None)
    return [env] if inner is None else [env, *list_layers(inner)]


def accepts_arguments(function: Callable[..., object], *args: object, **kwargs: object) -> bool:
    """Return whether the signature of `function` accepts `args` and `kwargs`."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _get_declared_flag(env: PettingZooEnv, name: str, default: bool | None) -> bool | None:
    """Return the attribute or `metadata` entry `name` of `env`, or `default` if it has neither."""
    values = [getattr(layer, name, None) for layer in list_layers(env)]
    values.append(getattr(env, "metadata", {}).get(name))
    return next((bool(value) for value in values if value is not None), default)


def infer_properties(env: PettingZooEnv) -> game.GameProperties:
    """Return the properties of `env`. The preset's name is "" for Atari and user-defined games."""
    path = type(env.unwrapped).__module__.split(".")
    is_builtin = path[0] == "pettingzoo" and path[1] in ("classic", "butterfly", "sisl")
    name = api.get_env_name(env).rpartition("_v")[0] if is_builtin else ""
    player_count = len(set(env.possible_agents))
    is_simultaneous = player_count > 1 and any(isinstance(x, ParallelEnv) for x in list_layers(env))
    is_hidden = is_simultaneous or (name not in _PERFECT_INFORMATION_GAMES if name else None)
    return game.GameProperties(
        player_count,
        _get_declared_flag(env, "hidden_information", is_hidden),
        _get_declared_flag(env, "is_cooperative", name in _COOPERATIVE_GAMES if name else None),
        ("pettingzoo", name),
    )


def get_shared_space(env: PettingZooEnv, method_name: str) -> Space:
    """Return the result of `env.<method_name>(agent)`. Raise ValueError if it differs by agent."""
    if not callable(get_space := getattr(env, method_name)):
        raise api.make_api_error(env, f"{method_name}(agent) must be a method", f"is {get_space}")
    first, *others = env.possible_agents
    for agent in others:
        if get_space(agent) != get_space(first):
            wrapper = _find_padding_wrapper(env, method_name)
            raise ValueError(
                f"all agents of {api.get_env_name(env)} share one policy and must have the same "
                f"{method_name}, but {first!r} has {get_space(first)} and {agent!r} has "
                f"{get_space(agent)}: pad them to one space"
                + (f", as {wrapper}(env) does" if wrapper else "")
                + (", and mask the actions that an agent lacks" * (method_name == "action_space"))
            )
    return get_space(first)


def _find_padding_wrapper(env: PettingZooEnv, method_name: str) -> str | None:
    """Return the qualified name of a wrapper that can pad the spaces of `method_name`, or None."""
    prefix = "PadActionSpace" if method_name == "action_space" else "PadObservations"
    name = f"{prefix}{'Parallel' if isinstance(env, ParallelEnv) else ''}V1"
    candidates = {f"pettingzoo.utils.wrappers.{name}": getattr(utils.wrappers, name)}
    if method_name == "observation_space":
        candidates["rlx.adapters.pettingzoo.pad_observations"] = padding.pad_observations
    for qualified_name, wrapper in candidates.items():
        with contextlib.suppress(AssertionError, ValueError):
            wrapper(env)
            return qualified_name
    return None
