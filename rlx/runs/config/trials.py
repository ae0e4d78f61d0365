"""Expands a config into trials: one for each seed at each point of the sweep."""

import dataclasses
import inspect
import itertools
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

from rlx.ppo import PPO, describe_fault
from rlx.ppo.failures import format_hint
from rlx.ppo.optimizers import resolve_optimizer_factory
from rlx.runs.config.building import build_trainer, load_optimizer
from rlx.runs.config.extensions import build_extensions
from rlx.runs.config.schema import SETTINGS, SWEEPABLE_NAMES, TABLE_PREFIXES, Config


class Trial(NamedTuple):
    """One seed at one point of a sweep.

    Attributes:
        number: Its index among the trials of the run, which the metrics call `lane`.
        seed: Its seed.
        point: Its value of each swept key.
        ppo: Its trainer.
    """

    number: int
    seed: int
    point: dict[str, Any]
    ppo: PPO

    def __str__(self) -> str:
        return f"seed {self.seed}" + (f" with {format_point(self.point)}" if self.point else "")


TrialGroup = list[Trial]
"""Trials that differ only in pytree leaves, so that one compiled program trains them together."""


def make_trials(config: Config, env_args: dict[str, Any] | None = None) -> list[Trial]:
    """Return all trials of `config`, with the seed varying fastest. `env_args` override a sweep."""
    overrides = {f"env.{name}": value for name, value in (env_args or {}).items()}
    trials: list[Trial] = []
    trainers: dict[str, PPO] = {}  # shared between points, so that their closures compare equal
    for values in itertools.product(*config.sweep.values()):
        point = dict(zip(config.sweep, values, strict=True))
        fixed = apply_sweep_point(config, point | overrides)
        is_shared = {
            x: x in SETTINGS or x.startswith(("extension.", "cost_limits.")) for x in point
        }
        key = repr([point[x] for x in point if not is_shared[x]])
        trainers[key] = trainers.get(key) or build_trainer(fixed)
        extensions = build_extensions(fixed.extensions, fixed.extension_args)
        ppo = trainers[key].replace(
            extensions=extensions, cost_limits=fixed.cost_limits, **fixed.settings
        )
        for seed in range(config.seed, config.seed + config.seeds):
            trials.append(Trial(len(trials), seed, point, ppo))
    return trials


def apply_sweep_point(config: Config, point: Mapping[str, Any]) -> Config:
    """Return `config` with the swept values in `point`.

    In a sweep over optimizers, each gets only the arguments that it accepts. An argument that
    none accepts goes to all, so that building the trainer reports it.
    """
    changes = {key: point[key] for key in SWEEPABLE_NAMES if key in point}
    for table, prefix in TABLE_PREFIXES.items():
        swept = {k.removeprefix(prefix): x for k, x in point.items() if k.startswith(prefix)}
        changes[table] = getattr(config, table) | swept
    if "optimizer" in point:
        changes["optimizer_args"] = {
            name: value
            for name, value in changes["optimizer_args"].items()
            if _accepts_argument(point["optimizer"], name)
            or not any(_accepts_argument(x, name) for x in config.sweep["optimizer"])
        }
    settings = config.settings | {key: point[key] for key in point if key in SETTINGS}
    return dataclasses.replace(config, settings=settings, **changes)


def _accepts_argument(optimizer: str, name: str) -> bool:
    parameters = inspect.signature(resolve_optimizer_factory(load_optimizer(optimizer))).parameters
    has_kwargs = any(x.kind == x.VAR_KEYWORD for x in parameters.values())
    # The migration of revision 0 adds `adam_weight_decay` for Muon, so `**kwargs` must not get it.
    return name in parameters or (has_kwargs and name != "adam_weight_decay")


def group_trials(trials: list[Trial]) -> list[TrialGroup]:
    """Group the `trials` that can share a compiled program. Host environments cannot."""
    groups: dict[object, TrialGroup] = {}
    for trial in trials:
        leaves, structure = jax.tree.flatten(trial.ppo)
        signature = structure, tuple(map(np.shape, leaves))
        groups.setdefault(trial.number if trial.ppo.env.on_host else signature, []).append(trial)
    return list(groups.values())


def find_varying_leaves(group: TrialGroup) -> list[int]:
    """Return the indices of the trainer's leaves that differ within `group`."""
    columns = zip(*(jax.tree.leaves(trial.ppo) for trial in group), strict=True)
    return [
        index
        for index, column in enumerate(columns)
        if not all(leaf is column[0] or np.array_equal(leaf, column[0]) for leaf in column)
    ]


def describe_failures(
    group: TrialGroup, failure: np.ndarray, failure_update: np.ndarray
) -> dict[int, str]:
    """Return an error message for each failed trial of `group`, by trial number."""
    messages = {}
    for index in np.flatnonzero(failure):
        state: Any = SimpleNamespace(failure=failure[index], failure_update=failure_update[index])
        message = f"{describe_fault(state)} of {group[index]}"
        messages[group[index].number] = message + format_hint(message)
    return messages


def format_point(point: Mapping[str, Any]) -> str:
    """Return `point` as a string such as "gamma=0.9, env.slip=0.1"."""
    return ", ".join(f"{key}={value}" for key, value in point.items())
