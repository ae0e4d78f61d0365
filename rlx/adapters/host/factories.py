"""Making a factory of independent environment instances from a class, a function or an instance."""

import copy
import dis
import gc
import itertools
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium
import jax
import numpy as np

from rlx.adapters.env_factory import DeferredCall
from rlx.adapters.host import api
from rlx.errors import check_arguments, make_name_error

_FACTORY_HINT = "pass its class, or a function that builds a new instance on each call"
_SPACE_NAMES = ("observation_space", "action_space")
_MUTABLE_TYPES = (gymnasium.Env, np.ndarray, list, dict, set)


class Prototype:
    """An environment factory that returns a deep copy of `env` on each call."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env

    def __call__(self) -> gymnasium.Env:
        return copy.deepcopy(self._env)


def make_factory(
    source: gymnasium.Env,
    layers: list[gymnasium.Env],
    env_args: Mapping[str, object],
    adapter_args: tuple[str, ...],
) -> DeferredCall:
    """Return a factory that calls `source(**env_args)`, or that copies the instance `source`.

    `layers` has the wrappers and the base environment of an instance, and is empty for a class or a
    function. The error for an unknown argument also suggests the names in `adapter_args`.
    """
    if layers and env_args:
        owner = f"argument of a {type(source).__name__} instance"
        raise make_name_error(owner, next(iter(env_args)), adapter_args)
    if layers:
        return DeferredCall(Prototype(_copy_instance(source, layers)), {})
    check_arguments(source, env_args, adapter_args)
    for name, value in env_args.items():
        if isinstance(value, jax.core.Tracer):
            raise ValueError(
                f"{name} cannot be swept by vmap: a host environment needs a concrete value, not "
                "a JAX tracer"
            )
    return DeferredCall(source, dict(env_args))


def _copy_instance(env: gymnasium.Env, layers: list[gymnasium.Env]) -> gymnasium.Env:
    """Return a deep copy of `env`, or raise ValueError if a function in it refers to `env`."""
    name, memo = api.get_env_name(env), dict[int, object]()
    try:
        snapshot = copy.deepcopy(env, memo)
    except Exception as error:
        raise ValueError(f"the {name} cannot be copied ({error}): {_FACTORY_HINT}") from None
    state_ids = {key for key, value in memo.items() if isinstance(value, _MUTABLE_TYPES)}
    layer_ids = set(map(id, layers))
    # A method may share a constant table with its instance, so it is checked against `layers` only.
    methods = [
        getattr(type(layer), method_name, None)
        for layer in layers
        for method_name in ("action_masks", "shaping_potential", "step")
    ]
    function = _find_referring_function([snapshot], state_ids | layer_ids)
    if function := function or _find_referring_function(methods, layer_ids):
        raise ValueError(
            f"{function.__qualname__} refers to the original {name}, so every copy would read the "
            f"mask or state of that instance: {_FACTORY_HINT}"
        )
    return snapshot


def _iter_nonlocal_names(code: CodeType) -> Iterator[str]:
    """Yield the global and closure variables that `code` uses, except to read their spaces."""
    for load, following in itertools.pairwise(dis.get_instructions(code)):
        if load.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and following.argval not in _SPACE_NAMES:
            yield load.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_nonlocal_names(constant)


def _list_referents(item: object) -> list[object]:
    """Return the objects that `item` refers to. For a function, return only those that it uses."""
    if not isinstance(item, FunctionType):
        return gc.get_referents(item)
    cells = dict(zip(item.__code__.co_freevars, item.__closure__ or (), strict=True))
    names = _iter_nonlocal_names(item.__code__)
    values = [cells[name] if name in cells else item.__globals__.get(name) for name in names]
    return [*values, item.__defaults__, item.__kwdefaults__]


def _find_referring_function(roots: Iterable[object], target_ids: set[int]) -> Any:
    """Return a function on a reference path from `roots` to an object in `target_ids`, or None."""
    visited = {}  # keeps the objects alive, so that their ids are not reused
    stack: list[tuple[object, object]] = [(root, None) for root in roots]
    while stack:
        item, function = stack.pop()
        if function and id(item) in target_ids:
            return function
        if id(item) not in visited and not isinstance(item, type | ModuleType):
            visited[id(item)] = item
            if isinstance(item, FunctionType | BuiltinMethodType):
                function = function or item
            stack += [(referent, function) for referent in _list_referents(item)]
    return None
