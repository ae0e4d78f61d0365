"""Rejects learning rate settings that the optimizer would ignore, and invalid schedules."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import jax
import numpy as np
import optax

from rlx.ppo.components import Components
from rlx.ppo.optimizers import (
    FactorySpec,
    OptimizerSpec,
    ScheduleSpec,
    has_fixed_learning_rate,
    make_schedule,
)
from rlx.ppo.settings import Settings

_FLOAT_SETTINGS = [field.name for field in dataclasses.fields(Settings) if field.type is float]
_SAMPLE_COUNT = 1025
# At 0, optax returns a constant schedule and ignores the other arguments.
_POSITIVE_ARGUMENTS = ("transition_steps", "decay_rate")


def find_decay_conflict(optimizer: OptimizerSpec, has_schedule: bool) -> str | None:
    """Return why `learning_rate_decay` has no effect, or None if it has one."""
    if has_schedule:
        return "with a schedule, which replaces it"
    if has_fixed_learning_rate(optimizer):
        return "with rprop, which uses learning_rate only as its initial step size"
    return None


def check_learning_rate(ppo: Components) -> None:
    """Raise ValueError if the user set a learning rate setting that has no effect.

    A value counts as set by the user unless it is the default or that of the environment's preset.
    """
    is_traced = [isinstance(getattr(ppo, name), jax.core.Tracer) for name in _FLOAT_SETTINGS]
    if 2 * sum(is_traced) > len(is_traced):
        return  # the trainer itself is an argument of a JAX transformation, so no value is known
    has_schedule = ppo.schedule is not None or callable(ppo.learning_rate)
    conflicts = {"learning_rate_decay": find_decay_conflict(ppo.optimizer, has_schedule)}
    if isinstance(ppo.optimizer, optax.GradientTransformation):
        conflicts = dict.fromkeys(
            ("learning_rate", "learning_rate_decay", "schedule"),
            "with an optimizer that has its own learning rate: pass a function of the learning "
            "rate instead, such as optimizer=optax.adamw",
        )
    for name, conflict in conflicts.items():
        value, default = getattr(ppo, name), getattr(Settings, name, None)
        if conflict and not _is_among(value, [default]):
            presets: list[Mapping[str, Any]] = [ppo.env.preset, ppo.env.accelerator_preset]
            if not _is_among(value, [preset[name] for preset in presets if name in preset]):
                raise ValueError(f"{name} has no effect {conflict}")


def _is_among(value: object, candidates: Sequence[object]) -> bool:
    if isinstance(value, jax.core.Tracer):  # jax.vmap sweeps it
        return False
    if isinstance(value, Real | np.ndarray | jax.Array):  # jax.jit rounds it to float32
        numbers = [np.float32(x) for x in candidates if isinstance(x, Real)]
        return bool(np.isin(np.asarray(value, np.float32), numbers).all())
    return getattr(value, "func", value) in candidates


def check_schedule(ppo: Components) -> None:
    """Raise ValueError if the learning rate schedule is negative or not finite during the run."""
    step_count = ppo.num_updates * ppo.steps_per_update
    schedule: Any = ppo.learning_rate
    if ppo.schedule is not None:
        _check_schedule_arguments(ppo.schedule)
        schedule = make_schedule(ppo.schedule, step_count)
    if not callable(schedule):
        return
    steps = np.linspace(0, min(step_count, 2**31) - 1, _SAMPLE_COUNT).astype(np.int32)
    with jax.ensure_compile_time_eval():
        traced_rates = jax.vmap(schedule)(steps)
    if isinstance(traced_rates, jax.core.Tracer):
        return
    rates = np.asarray(traced_rates)
    is_valid = np.isfinite(rates) & (rates >= -1e-6 * np.abs(np.nan_to_num(rates)).max())
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(
            f"the learning rate schedule gives {rates[index]:.3g} at gradient step {steps[index]}: "
            "it must be finite and at least 0"
        )
    if ppo.schedule is not None and not rates.any():
        raise ValueError(f"the schedule is 0 in all {step_count} gradient steps of the run")


def _check_schedule_arguments(schedule: ScheduleSpec) -> None:
    for name, value in schedule.arguments if isinstance(schedule, FactorySpec) else ():
        if not isinstance(value, int | float):
            continue
        if name in _POSITIVE_ARGUMENTS and value <= 0:
            raise ValueError(f"the schedule's {name} must be above 0, not {value}")
        if not 0 <= value < math.inf:
            raise ValueError(f"the schedule's {name} must be finite and at least 0, not {value}")
