"""The workloads that all trainers run: an environment, a network, a batch and an epoch count."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from benchmarks.selection import select_by_name

LEARNING_RATE = 1e-3

Trainer = Callable[[int], float]
"""A function that runs a workload with a seed and returns the steps per second."""


@dataclass(frozen=True)
class Workload:
    """A training run with two float32 MLPs and Adam, which normalizes only the advantages."""

    env: str
    num_envs: int
    rollout_length: int
    num_updates: int
    num_epochs: int = 4
    num_minibatches: int = 4
    hidden: tuple[int, ...] = (64, 64)
    activation: Literal["tanh", "relu"] = "tanh"
    seeds: int = 1
    env_args: dict[str, Any] = field(default_factory=dict)

    @property
    def is_masked(self) -> bool:
        """Whether the environment has an action mask, which rejax does not support."""
        return not self.env.startswith("gymnax:")

    @property
    def total_steps(self) -> int:
        """The number of environment steps of one seed."""
        return self.num_envs * self.rollout_length * self.num_updates

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of `rlx.PPO` that differ from their defaults."""
        return {
            "num_envs": self.num_envs,
            "rollout_length": self.rollout_length,
            "num_epochs": self.num_epochs,
            "num_minibatches": self.num_minibatches,
            "total_steps": self.total_steps,
            "learning_rate": LEARNING_RATE,
            "normalize_reward": False,
        }

    def __str__(self) -> str:
        batch = f"{self.num_envs}×{self.rollout_length}, {self.num_epochs}×{self.num_minibatches}"
        seeds = f", {self.seeds} seeds" if self.seeds > 1 else ""
        return f"{batch}, {self.hidden[0]} {self.activation}{seeds}"


# Each environment, and the approximate sum of the input and output sizes of its networks.
_ENVIRONMENTS = {
    "cartpole": ("gymnax:CartPole-v1", 6),
    "cartpole-seeds": ("gymnax:CartPole-v1", 6),
    "acrobot": ("gymnax:Acrobot-v1", 9),
    "breakout": ("gymnax:Breakout-MinAtar", 400),
    "asterix": ("gymnax:Asterix-MinAtar", 400),
    "knapsack": ("jumanji:Knapsack-v1", 250),
    "2048": ("pgx:2048", 500),
    "mining": ("Mining-10x10", 3000),
}
_MINING_ARGS = {"masks": "paper"}  # no baseline supports dependent heads
_TARGET_COST = 10**10  # samples × weights of one run: about one second on two cores


def sample_cpu_workloads(seed: int) -> dict[str, Workload]:
    """Return workloads for a few cores. The sizes are random, so no trainer is tuned to them."""
    rng, workloads = random.Random(seed), {}
    for name, (env, io_size) in _ENVIRONMENTS.items():
        seed_count = rng.randint(4, 24) if name.endswith("seeds") else 1
        width, num_epochs = 16 * rng.randint(2, 10), rng.randint(2, 5)
        num_envs = 4 * round(2 ** rng.uniform(0, 2 if seed_count > 1 else 6))
        rollout_length, num_minibatches = 8 * round(2 ** rng.uniform(1, 4)), rng.choice((2, 4, 8))
        sample_count = seed_count * num_envs * rollout_length * num_epochs
        update_cost = sample_count * width * (io_size + width + 32)
        workloads[name] = Workload(
            env,
            num_envs,
            rollout_length,
            num_updates=4 * max(1, round(_TARGET_COST / update_cost / 4)),
            num_epochs=num_epochs,
            num_minibatches=num_minibatches,
            hidden=(width, width),
            activation=rng.choice(("tanh", "relu")),
            seeds=seed_count,
            env_args=_MINING_ARGS if name == "mining" else {},
        )
    return workloads


def get_accelerator_workloads() -> dict[str, Workload]:
    """Return workloads for a large GPU."""
    cartpole = Workload("gymnax:CartPole-v1", 4096, 32, 80)
    masked = replace(cartpole, num_epochs=2, hidden=(128, 128), activation="relu")
    return {
        "cartpole": cartpole,
        "cartpole-wide": replace(cartpole, num_envs=65_536, num_updates=12),
        "cartpole-one-epoch": replace(cartpole, num_envs=65_536, num_updates=24, num_epochs=1),
        "cartpole-seeds": Workload(cartpole.env, 4, 128, 40, seeds=256),
        "breakout": Workload("gymnax:Breakout-MinAtar", 1024, 128, 20, 4, 8, activation="relu"),
        "knapsack": replace(masked, env="jumanji:Knapsack-v1", num_updates=48),
        "2048": replace(masked, env="pgx:2048", num_updates=20),
        "mining": replace(masked, env="Mining-10x10", env_args=_MINING_ARGS, num_envs=2048),
    }


def select_workloads(device_kind: str, names: Sequence[str], seed: int = 0) -> dict[str, Workload]:
    """Return the workloads in `names`, or all if it is empty, sized for `device_kind`."""
    workloads = sample_cpu_workloads(seed) if device_kind == "cpu" else get_accelerator_workloads()
    return select_by_name(workloads, names)
