"""A pytree that builds a suite's environment object, and compares by its constructor arguments.

Suite objects hash by identity, so two equal ones would each compile a separate training loop.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from flax import struct

from rlx.errors import check_arguments, make_name_error


def _make_hashable(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return frozenset((key, _make_hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(_make_hashable, value))
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    return type(value), value if isinstance(value, Hashable) else id(value)


@dataclass(frozen=True)
class DeferredCall:
    """A function with bound keyword arguments, which compares and hashes by value."""

    function: Callable[..., Any]
    arguments: dict[str, Any] = field(compare=False)
    _key: Hashable = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_key", _make_hashable(self.arguments))

    def __call__(self, **kwargs: object) -> Any:
        return self.function(**self.arguments, **kwargs)


@lru_cache(maxsize=64)
def _call_cached(call: DeferredCall) -> Any:
    with jax.ensure_compile_time_eval():  # the result outlives any enclosing trace
        return call()


def _return_instance(instance: object) -> object:
    return instance


class EnvFactory(struct.PyTreeNode):
    """A constructor and its arguments. Arguments that are JAX arrays are leaves, for sweeps."""

    call: DeferredCall = struct.field(pytree_node=False)
    leaves: dict[str, Any]

    @classmethod
    def from_source(
        cls, source: object, arguments: dict[str, Any], adapter_args: tuple[str, ...] = ()
    ) -> "EnvFactory":
        """Return the factory of `source`, a class or an instance.

        `adapter_args` names the adapter's arguments, which an error message may suggest.
        """
        if not isinstance(source, type):
            if arguments:
                description = f"argument of a {type(source).__name__} instance"
                raise make_name_error(description, next(iter(arguments)), adapter_args)
            return cls(DeferredCall(_return_instance, {"instance": source}), {})
        check_arguments(source, arguments, adapter_args)
        leaves = {name: value for name, value in arguments.items() if isinstance(value, jax.Array)}
        constants = {name: value for name, value in arguments.items() if name not in leaves}
        return cls(DeferredCall(source, constants), leaves)

    @property
    def template(self) -> Any:
        """The environment object with default values instead of `leaves`, for shapes and names."""
        return _call_cached(self.call)

    def build_env(self) -> Any:
        """Return the environment object, constructed with the current values of `leaves`."""
        return self.call(**self.leaves) if self.leaves else self.template
