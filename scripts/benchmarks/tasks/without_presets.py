"""The tasks on which the default preset and the tuner are measured."""

import dataclasses
import functools
from typing import Any, NamedTuple

import rlx


class Task(NamedTuple):
    """An environment, and the options that its user would pass."""

    category: str
    env: str
    total_steps: int = 2**18
    network: str = "mlp"  # "entities" where `rlx check` suggests it
    held_out: bool = False  # if true, no choice of a default may depend on this task


TASKS = {
    "pendulum": Task("control", "gymnax:Pendulum-v1"),
    "swimmer": Task("control", "gymnax:Swimmer-misc"),
    "reacher": Task("control", "gymnax:Reacher-misc", held_out=True),
    "acrobot": Task("sparse rewards", "gymnax:Acrobot-v1"),
    "flags": Task("sparse rewards", "Flags-5x5"),
    "four-rooms": Task("sparse rewards", "gymnax:FourRooms-misc", held_out=True),
    "space-invaders": Task("boards", "gymnax:SpaceInvaders-MinAtar"),
    "tetris": Task("boards", "jumanji:Tetris-v0"),
    "breakout": Task("boards", "gymnax:Breakout-MinAtar", 2**19, held_out=True),
    "tsp": Task("sets", "jumanji:TSP-v1", 2**17, "entities"),
    "knapsack": Task("sets", "jumanji:Knapsack-v1", 2**16, "entities"),
    "tardiness": Task("sets", "benchmarks.tasks.tardiness:Tardiness", 2**17, "entities", True),
    "2048": Task("masks", "pgx:2048"),
    "snake": Task("masks", "jumanji:Snake-v1"),
    "mining": Task("masks", "Mining-10x10", 2**17, held_out=True),
    "cart-pole": Task("Python", "gymnasium:CartPole-v1", 2**15),
    "taxi": Task("Python", "gymnasium:Taxi-v4", 2**17),
    "packing": Task("Python", "benchmarks.tasks.packing:Packing", 2**17, held_out=True),
}


# With the step counts of their presets, to compare the tuner with settings that took hours to find.
LONG_TASKS = {
    "pendulum-long": Task("control", "gymnax:Pendulum-v1", 500_000),
    "tetris-long": Task("boards", "jumanji:Tetris-v0", 2_000_000),
    "tsp-long": Task("sets", "jumanji:TSP-v1", 5_000_000),
    "2048-long": Task("masks", "pgx:2048", 10_000_000),
}

FACTORY = f"{__name__}:make_without_preset"
"""The name under which `rlx train` finds `make_without_preset`."""


def make_without_preset(source: str, **env_args: object) -> rlx.Env:
    """Return `rlx.make(source, **env_args)` with the default preset, as a user would have it."""
    env = rlx.make(source, **env_args)
    names = [field.name for field in dataclasses.fields(env) if field.name != "_class"]
    env_class: Any = type(env)
    return _remove_preset(env_class)(**{name: getattr(env, name) for name in names})


@functools.cache
def _remove_preset(env_class: Any) -> Any:
    members = {"preset": rlx.Env.preset, "accelerator_preset": rlx.Env.accelerator_preset}
    return type(env_class.__name__, (env_class,), members)
