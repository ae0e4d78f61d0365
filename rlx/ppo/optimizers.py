"""Optimizers and learning rate schedules from optax, by name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias, cast

import jax
import optax
from optax.contrib import schedule_free_eval_params

from rlx.errors import check_arguments, make_name_error
from rlx.ppo.muon import muon
from rlx.types import Params

_WARMUP_FRACTION = 0.05


def _find_functions(
    module: ModuleType, prefix: str, parameters: set[str]
) -> dict[str, Callable[..., Any]]:
    """Return the functions of `module` that take one of `parameters`.

    A name from an untrusted config can select only these.
    """
    return {
        prefix + name: function
        for name, function in vars(module).items()
        if inspect.isfunction(function)
        and parameters & inspect.signature(function).parameters.keys()
    }


OPTAX_OPTIMIZERS = {
    **_find_functions(optax.contrib, "optax.contrib.", {"learning_rate"}),
    **_find_functions(optax, "optax.", {"learning_rate"}),
}
"""The optimizer factories of optax, by qualified name."""

_OPTIMIZERS = {name.rpartition(".")[2]: function for name, function in OPTAX_OPTIMIZERS.items()}
_PRECHECKED: dict[str, Callable[..., Any]] = {
    "adam": partial(optax.adam, eps=1e-5),
    "muon": muon,
    "muonw": partial(muon, weight_decay=0.1),
}
_OPTIMIZERS |= _PRECHECKED
_SCHEDULES = {
    name.removesuffix("_schedule"): function
    for name, function in _find_functions(
        optax.schedules, "", {"init_value", "peak_value", "value"}
    ).items()
}
_SCHEDULES |= {
    "cosine": _SCHEDULES["cosine_decay"],
    "warmup_cosine": _SCHEDULES["warmup_cosine_decay"],
}


@dataclass(frozen=True)
class FactorySpec:
    """A function or its name, with arguments. Unlike `functools.partial`, it compares by value."""

    source: Any
    arguments: tuple[tuple[str, Any], ...] = ()


OptimizerFactory = Callable[..., optax.GradientTransformation]
OptimizerSpec: TypeAlias = str | FactorySpec | OptimizerFactory | optax.GradientTransformation
ScheduleSpec = str | FactorySpec


def resolve_optimizer_factory(source: object) -> OptimizerFactory:
    """Return `source` if it is callable, or the optimizer factory that it names."""
    if isinstance(source, str):
        if (factory := (_OPTIMIZERS | OPTAX_OPTIMIZERS).get(source)) is None:
            raise make_name_error("optimizer", source, _OPTIMIZERS)
        return factory
    if not callable(source):
        raise ValueError(
            f"optimizer must be a name or a function such as optax.adamw, not {source!r}"
        )
    return source


def make_optimizer(
    optimizer: OptimizerSpec, learning_rate: optax.ScalarOrSchedule
) -> optax.GradientTransformation:
    """Build `optimizer` with `learning_rate`. An optimizer instance keeps its own rate."""
    if isinstance(optimizer, optax.GradientTransformation):
        return _check_on_init(lambda _: optimizer, 0.0)
    spec = optimizer if isinstance(optimizer, FactorySpec) else FactorySpec(optimizer)
    factory, arguments = resolve_optimizer_factory(spec.source), dict(spec.arguments)
    if "learning_rate" in arguments:
        raise ValueError("learning_rate is a setting, and not an argument of the optimizer")
    if "learning_rate" not in inspect.signature(factory).parameters:
        return _check_on_init(partial(factory, **arguments), learning_rate)
    check_arguments(factory, arguments | {"learning_rate": 0})
    if spec.source in tuple(_PRECHECKED):  # the check would trace them again
        return factory(learning_rate=learning_rate, **arguments)
    return _check_on_init(lambda rate: factory(learning_rate=rate, **arguments), learning_rate)


def _check_on_init(
    factory: OptimizerFactory, learning_rate: optax.ScalarOrSchedule
) -> optax.GradientTransformation:
    """Return `factory(learning_rate)`, whose `init` raises ValueError if `update` cannot work."""

    def find_type_error(rate: optax.ScalarOrSchedule, params: Params) -> TypeError | None:
        def apply_update(params: Params) -> tuple[Params, optax.OptState]:
            optimizer = factory(rate)
            return optimizer.update(params, optimizer.init(params), params)

        try:
            jax.eval_shape(apply_update, params)
        except TypeError as error:
            return error
        return None

    def init_checked_state(params: Params) -> optax.OptState:
        if (error := find_type_error(learning_rate, params)) is None:
            return factory(learning_rate).init(params)
        if "required keyword-only argument" in str(error):  # a line search needs the loss value
            raise ValueError(f"the optimizer must need only gradients: {error}") from error
        if callable(learning_rate) and find_type_error(1.0, params) is None:
            raise ValueError(
                "the optimizer takes a number as its learning rate, not a schedule: "
                "remove the schedule, or choose another optimizer"
            ) from error
        raise error

    update = cast(optax.TransformUpdateFn, lambda *args: factory(learning_rate).update(*args))
    return optax.GradientTransformation(init_checked_state, update)


def has_fixed_learning_rate(optimizer: OptimizerSpec) -> bool:
    """Return whether `optimizer` reads the learning rate only in `init`, as Rprop does."""
    source = optimizer.source if isinstance(optimizer, FactorySpec) else optimizer
    factory = (_OPTIMIZERS | OPTAX_OPTIMIZERS).get(source) if isinstance(source, str) else source
    return getattr(factory, "func", factory) in (optax.rprop, optax.scale_by_rprop)


def compute_eval_params(opt_state: optax.OptState, params: Params) -> Params:
    """Return `params`, with those of a schedule-free optimizer replaced by their average."""

    def is_schedule_free(node: object) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    def is_masked(node: object) -> bool:  # another optimizer updates this parameter
        return isinstance(node, optax.MaskedNode)

    def average_leaf(state: optax.contrib.ScheduleFreeState, z: Params, y: Params) -> Params:
        return y if is_masked(z) else schedule_free_eval_params(state._replace(z=z), y)

    for state in filter(is_schedule_free, jax.tree.leaves(opt_state, is_schedule_free)):
        params = jax.tree.map(partial(average_leaf, state), state.z, params, is_leaf=is_masked)
    return params


def make_schedule(schedule: ScheduleSpec, step_count: int) -> optax.Schedule:
    """Return the learning rate's factor over `step_count` gradient steps, with a peak of 1."""
    spec = schedule if isinstance(schedule, FactorySpec) else FactorySpec(schedule)
    if not isinstance(spec.source, str):
        raise ValueError("schedule takes a name: pass an optax schedule as the learning_rate")
    name = spec.source.replace("-", "_").removesuffix("_schedule")
    if name not in _SCHEDULES:
        raise make_name_error("schedule", spec.source, _SCHEDULES)
    parameters = inspect.signature(_SCHEDULES[name]).parameters
    defaults = {
        "value": 1.0,
        "peak_value": 1.0,
        "init_value": float("peak_value" not in parameters),
        "end_value": 0.0,
        "decay_steps": step_count,
        "transition_steps": step_count,
        "warmup_steps": int(_WARMUP_FRACTION * step_count),
    }
    required = {
        key: x
        for key, x in defaults.items()
        if key in parameters and parameters[key].default is inspect.Parameter.empty
    }
    check_arguments(_SCHEDULES[name], arguments := required | dict(spec.arguments))
    if name == "warmup_constant" and arguments["warmup_steps"] == 0:
        return optax.constant_schedule(arguments["peak_value"])  # optax would keep init_value
    return _SCHEDULES[name](**arguments)
