"""A linen wrapper for flax NNX modules. `flax.nnx` is imported only when one is used."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial

import flax.linen as nn
import jax
from flax.core import FrozenDict, unfreeze
from jax import Array

from rlx.errors import check_arguments
from rlx.spaces import Space
from rlx.types import Observation, PyTree

_SUPPLIED_ARGUMENTS = "obs", "space", "critic_obs", "rngs"


class NNXNetwork(nn.Module):
    """The linen module that `from_nnx` returns. Its parameters are those of the NNX module."""

    module_class: type
    arguments: Mapping[str, object]

    @nn.compact
    def __call__(
        self, obs: Observation, space: Space, *recurrent_inputs: PyTree, **keywords: Observation
    ) -> tuple[PyTree, ...]:
        from flax import nnx

        def build_module(key: Array) -> PyTree:
            values = {"obs": obs, "space": space, "rngs": nnx.Rngs(key), **keywords}
            supplied = {name: values.get(name) for name in _get_supplied_names(self.module_class)}
            return self.module_class(**supplied, **self.arguments)

        # XLA removes the initializers of this instance, because its parameters are replaced.
        module = build_module(jax.random.key(0))
        if self.is_initializing():
            initial = build_module(self.make_rng("params"))
            types = {type(x) for _, x in nnx.iter_graph(initial) if isinstance(x, nnx.Variable)}
            if unsupported := sorted(x.__name__ for x in types if not issubclass(x, nnx.Param)):
                raise ValueError(
                    f"the only variables of a network must be nnx.Param, but "
                    f"{self.module_class.__name__} has {', '.join(unsupported)}"
                )
            for name, value in nnx.to_pure_dict(nnx.state(initial, nnx.Param)).items():
                self.put_variable("params", name, value)
        params = unfreeze(dict(self.variables["params"]))
        nnx.update(module, {name: params[name] for name in nnx.state(module, nnx.Param)})
        object.__setattr__(module, "sow", self.sow)  # so that `offer` reaches the policy
        return module(obs, space, *recurrent_inputs, **keywords)


def from_nnx(module_class: type, /, **arguments: object) -> NNXNetwork:
    """Wrap a flax NNX module as a network for `rlx.PPO`.

    The module has the same `__call__` and optional class attributes as a linen network. Its
    `__init__` receives those of `rngs`, `obs`, `critic_obs` and `space` that it declares, where
    the observations are a batch, as in `__call__`. All its variables must be `nnx.Param`. A
    recurrent module defines `initial_memory` as a static method or a class method.

    Args:
        module_class: A subclass of `flax.nnx.Module`.
        **arguments: The other arguments of its `__init__`. They must be hashable.

    Returns:
        A linen module.
    """
    if not is_nnx_class(module_class):
        raise TypeError(
            f"module_class must be a subclass of flax.nnx.Module, but its type is "
            f"{type(module_class).__name__}"
        )
    if inspect.isfunction(inspect.getattr_static(module_class, "initial_memory", None)):
        raise ValueError(
            f"{module_class.__name__}.initial_memory must be a static method or a class method, "
            "because it is called without an instance"
        )
    check_arguments(get_nnx_constructor(module_class), arguments)
    return NNXNetwork(module_class, FrozenDict(arguments))


def is_nnx_class(value: object) -> bool:
    """Return whether `value` is a subclass of `flax.nnx.Module`."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, type) and issubclass(value, nnx.Module)


def get_nnx_constructor(module_class: type) -> Callable[..., object]:
    """Return `module_class` as a callable whose signature has only the arguments of `from_nnx`."""
    _, *parameters = inspect.signature(module_class.__init__).parameters.values()  # type: ignore[misc]
    constructor = partial(module_class)
    configurable = [p for p in parameters if p.name not in _SUPPLIED_ARGUMENTS]
    vars(constructor)["__signature__"] = inspect.Signature(configurable)
    return constructor


def _get_supplied_names(module_class: type) -> list[str]:
    parameters = inspect.signature(module_class.__init__).parameters  # type: ignore[misc]
    return [name for name in _SUPPLIED_ARGUMENTS if name in parameters]
