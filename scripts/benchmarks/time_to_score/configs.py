"""The tasks of the time-to-score benchmark, and the baseline configurations for each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

EVALUATION_EPISODES = 256


@dataclass(frozen=True)
class BaselineConfig:
    """A baseline library, and the `settings` that override its defaults.

    If `steps_per_second` is not 0, the learning rate decays to 0 at the estimated time limit.
    """

    library: str
    settings: dict[str, Any] = field(default_factory=dict)
    steps_per_second: int = 0
    env_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    """An environment, the `flags` that rlx adds to its preset, and the baseline configurations."""

    env: str
    configs: tuple[BaselineConfig, ...]
    best_index: int = 0  # of the configuration that scored highest in tuning
    flags: str = ""
    held_out: bool = False
    baseline_learns: bool = True  # whether any baseline scores well above random play

    @property
    def counts_in_mean(self) -> bool:
        """Whether the task is included in the mean speedup."""
        return self.baseline_learns and not self.held_out


class TrainingRun(NamedTuple):
    """A baseline's parameters after each update, and a function that computes their mean return."""

    snapshots: Iterator[Any]
    compute_score: Callable[[Any], float]


def _make_batch(
    num_envs: int, num_steps: int, num_epochs: int, num_minibatches: int
) -> dict[str, Any]:
    return {
        "num_envs": num_envs,
        "num_steps": num_steps,
        "num_epochs": num_epochs,
        "num_minibatches": num_minibatches,
    }


def _configure_jaxnasium(
    hidden: tuple[int, ...], steps_per_second: int = 0, **settings: object
) -> BaselineConfig:
    defaults = {
        "hidden": hidden,
        "ent_coef_start": 0.01,
        "ent_coef_end": 0.0 if steps_per_second else None,
        "normalize_observations": False,
    }
    return BaselineConfig("jaxnasium", defaults | settings, steps_per_second)


# A task's first configuration has the library authors' settings. Most others follow rlx's presets.
_RELU = {"agent_kwargs": {"activation": "relu"}, "max_grad_norm": 0.5}
_MINATAR = (
    BaselineConfig(  # rejax's benchmark/breakout_1m.yaml
        "rejax",
        _make_batch(32, 32, 4, 4)
        | {"agent_kwargs": {"activation": "tanh"}, "learning_rate": 2.57e-4}
        | {"max_grad_norm": 1.0, "gamma": 0.995},
    ),
    BaselineConfig(
        "rejax",
        _RELU | _make_batch(128, 32, 2, 8) | {"learning_rate": 5e-3, "gae_lambda": 0.8},
        95_000,
    ),
    BaselineConfig(
        "rejax", _RELU | _make_batch(64, 128, 4, 8) | {"learning_rate": 5e-3}, 62_000
    ),  # PureJaxRL's
    _configure_jaxnasium(
        (64, 64),
        130_000,
        **_make_batch(128, 32, 2, 8),
        learning_rate_start=1e-2,
        gae_lambda=0.8,
        ent_coef_start=0.05,
    ),
)
# On Breakout, PureJaxRL's learning rate is best in a short trial, but diverges in longer runs.
_BREAKOUT = (
    *_MINATAR,
    replace(_MINATAR[2], settings=_MINATAR[2].settings | {"learning_rate": 2e-3}),
)
_2048 = (
    BaselineConfig("jaxnasium"),
    _configure_jaxnasium(
        (128, 64), 48_000, **_make_batch(128, 32, 2, 4), learning_rate_start=3e-3, gae_lambda=0.6
    ),
    _configure_jaxnasium(
        (128, 64), 48_000, **_make_batch(128, 32, 2, 4), learning_rate_start=1e-3, gae_lambda=0.8
    ),
    _configure_jaxnasium(
        (64, 64), 110_000, **_make_batch(128, 32, 1, 4), learning_rate_start=3e-3, gae_lambda=0.6
    ),
)
_TSP_SETTINGS = {"gamma": 1.0, "gae_lambda": 0.9, "normalize_observations": True}
_TSP = (
    BaselineConfig("jaxnasium"),
    _configure_jaxnasium(
        (128, 128), 130_000, **_make_batch(256, 20, 1, 4), **_TSP_SETTINGS, learning_rate_start=3e-3
    ),
    _configure_jaxnasium(
        (128, 128), 90_000, **_make_batch(128, 20, 2, 4), **_TSP_SETTINGS, learning_rate_start=1e-3
    ),
    _configure_jaxnasium(
        (256, 256),
        60_000,
        **_make_batch(256, 20, 1, 4),
        **_TSP_SETTINGS | {"gae_lambda": 0.5},
        learning_rate_start=2e-3,
    ),
)
_MINING_SETTINGS = {
    "n_envs": 16,
    "n_steps": 32,
    "batch_size": 256,
    "n_epochs": 4,
    "gae_lambda": 0.8,
}
_MINING_SETTINGS |= {"gamma": 0.95, "ent_coef": 0.003, "norm_obs": True, "relu": True}
_MINING = tuple(
    replace(config, env_args={"masks": "paper"})  # no baseline supports dependent heads
    for config in (
        BaselineConfig("maskable_ppo"),
        BaselineConfig("maskable_ppo", _MINING_SETTINGS | {"learning_rate": 4e-3, "hidden": (32,)}),
        BaselineConfig("maskable_ppo", _MINING_SETTINGS | {"learning_rate": 1e-3, "hidden": (64,)}),
        _configure_jaxnasium(
            (32,),
            **_make_batch(16, 32, 4, 2),
            learning_rate_start=4e-3,
            gamma=0.95,
            gae_lambda=0.8,
            ent_coef_start=0.003,
            normalize_observations=True,
        ),
    )
)
_RLX_DEFAULTS: dict[str, Any] = {"n_envs": 16, "n_steps": 128, "batch_size": 512, "n_epochs": 4}
_RLX_DEFAULTS |= {"ent_coef": 0.01, "norm_reward": True}
_PYTHON = (
    BaselineConfig("maskable_ppo"),
    *(
        BaselineConfig("maskable_ppo", _RLX_DEFAULTS | {"learning_rate": rate})
        for rate in (3e-4, 1e-3, 3e-3)
    ),
)
# Gymnasium's environments have no presets of their own.
_PYTHON_FLAGS = "--config ../configs/textbook.toml --learning-rate 1e-3 --no-normalize-obs"


def get_cpu_tasks() -> dict[str, Task]:
    """Return the tasks for a few cores. A held-out task reuses the settings of a similar task.

    Packing has no preset, so its `total_steps` is large enough to last until the time limit.
    """
    breakout = Task("gymnax:Breakout-MinAtar", _BREAKOUT, best_index=4)
    taxi = Task(
        "gymnasium:Taxi-v4", _PYTHON, best_index=2, flags=f"{_PYTHON_FLAGS} --total-steps 3e5"
    )
    return {
        "breakout": breakout,
        "asterix": Task("gymnax:Asterix-MinAtar", _MINATAR, best_index=1),
        "2048": Task("pgx:2048", _2048, best_index=1),
        "tsp": Task("jumanji:TSP-v1", _TSP, best_index=1, baseline_learns=False),
        "mining": Task("Mining-10x10", _MINING, best_index=3, flags="--env-arg masks=paper"),
        "taxi": taxi,
        "space-invaders": replace(breakout, env="gymnax:SpaceInvaders-MinAtar", held_out=True),
        "packing": replace(
            taxi,
            env="benchmarks.tasks.packing:Packing",
            flags=f"{_PYTHON_FLAGS} --total-steps 2e6",
            held_out=True,
        ),
    }


def get_accelerator_tasks() -> dict[str, Task]:
    """Return the tasks for a GPU. Both trainers use 4,096 environments and untuned settings."""
    batch, flags = _make_batch(4096, 32, 2, 8), "--num-envs 4096 --total-steps 1e8"
    rejax = BaselineConfig("rejax", _RELU | batch | {"learning_rate": 5e-3, "gae_lambda": 0.8})
    jaxnasium = _configure_jaxnasium((128, 64), **batch, learning_rate_start=3e-3, gae_lambda=0.6)
    return {
        "breakout": Task("gymnax:Breakout-MinAtar", (rejax,), flags=flags),
        "2048": Task("pgx:2048", (jaxnasium,), flags=flags),
    }
