"""Compare the JobShop preset with dispatch rules and random legal play, on instance files.

python scripts/jobshop.py ta01.txt ta02.txt --optima 1231 1244
python scripts/jobshop.py ta01.txt ta02.txt --optima 1231 1244 --general
"""

import math
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import tyro
from jax import Array

import rlx
from experiments.tables import print_header, print_row
from rlx_envs.jobshop import DISPATCH_RULES, JobShop, follow_rule, job_shop

METHODS = *DISPATCH_RULES, "random", "greedy", "best"
EPISODE_BATCH_SIZE = 100


@dataclass(frozen=True)
class Study:
    """Print a Markdown table of makespans, with a row for each file and seed."""

    files: tyro.conf.Positional[tuple[Path, ...]]
    """The instance files, in the standard format."""
    optima: tuple[int, ...] = ()
    """The optimal makespan of each file, for reporting optimality gaps."""
    general: bool = False
    """Train one policy on random instances, instead of one on each file."""
    potential: bool = True
    """With --no-potential, train without shaping."""
    total_steps: int | None = None
    """The number of environment steps of each run; by default that of the preset."""
    seeds: int = 1
    """The number of runs."""
    episodes: int = 100
    """The number of schedules to sample from the trained policy."""


def train_policy(study: Study, env: JobShop, seed: int) -> tuple[rlx.Policy, int]:
    """Train on `env`, and return the policy and the number of training episodes."""
    ppo = rlx.PPO(env, **env.preset)
    ppo = ppo.replace(
        potential=ppo.potential if study.potential else None,
        total_steps=study.total_steps or ppo.total_steps,
    )
    state, metrics = ppo.train(jax.random.key(seed))
    return ppo.policy(state), int(metrics["episodes"].sum())


@cache
def train_general_policy(study: Study, seed: int) -> rlx.Policy:
    """Return a policy trained on random instances. It is cached, and used for all files."""
    return train_policy(study, job_shop(), seed)[0]


@partial(jax.jit, static_argnames="episodes")
def compute_best_random_makespan(env: JobShop, key: Array, episodes: int) -> Array:
    """Return the minimum makespan in at least `episodes` episodes of random legal play."""

    def evaluate_batch(key: Array) -> Array:
        policy = rlx.RandomPolicy(env.action_space)
        return -rlx.evaluate(env, policy, key, EPISODE_BATCH_SIZE).returns.max()

    batch_count = math.ceil(episodes / EPISODE_BATCH_SIZE)
    return jax.lax.map(evaluate_batch, jax.random.split(key, batch_count)).min()


def compute_makespans(study: Study, env: JobShop, seed: int) -> list[int]:
    """Return the makespan of each of `METHODS`. Random play gets as many episodes as PPO used."""
    policy, training_episodes = (
        (train_general_policy(study, seed), 0) if study.general else train_policy(study, env, seed)
    )
    key = jax.random.fold_in(jax.random.key(seed), 1)
    return [
        *(int(follow_rule(env.instance, rule).makespan) for rule in DISPATCH_RULES),
        int(compute_best_random_makespan(env, key, training_episodes + study.episodes)),
        -int(rlx.evaluate(env, policy, key, 1, greedy=True).returns[0]),
        -int(rlx.evaluate(env, policy, key, study.episodes).returns.max()),
    ]


def main(study: Study) -> None:
    """Print the makespans for each file and seed of `study`, and the mean optimality gaps."""
    if len(study.optima) not in (0, len(study.files)):
        raise SystemExit(
            f"--optima needs {len(study.files)} values, one per file, got {len(study.optima)}"
        )
    envs = [job_shop(file) for file in study.files]
    print_header("instance", *METHODS)
    results = np.zeros((len(envs), study.seeds, len(METHODS)), int)
    for index, seed in np.ndindex(results.shape[:2]):
        results[index, seed] = compute_makespans(study, envs[index], seed)
        name = study.files[index].stem
        print_row(f"{name}, seed {seed}" if study.seeds > 1 else name, *results[index, seed])
    if study.optima:
        gaps = results / np.reshape(study.optima, (-1, 1, 1)) - 1
        print_row("mean gap", *(f"{gap:.1%}" for gap in gaps.mean((0, 1))))
