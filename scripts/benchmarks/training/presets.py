"""Train with the settings that `rlx train` chooses, and evaluate the result."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import tyro

import rlx
from benchmarks.processes import run_command
from experiments.tables import print_header, print_row

_EPISODE_COUNT = 256


def train_and_evaluate(env: str, seed: int, flags: str) -> tuple[object, ...]:
    """Return the table row of one run, which starts with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as directory:
        output_directory = Path(directory, "run")
        command = ["train", env, "--seed", str(seed), "--out", str(output_directory)]
        seconds, _ = run_command([*command, *flags.split()], Path(directory))
        run = rlx.runs.load(output_directory)
        ppo, key = run.lanes[0].ppo, jax.random.key(1000)
        opponent = "random" if run.env.num_players > 1 else None
        result = rlx.evaluate(run.env, run.policy(), key, _EPISODE_COUNT, opponent=opponent)
    batch, mean_return = f"{ppo.num_envs}×{ppo.rollout_length}", f"{result.returns.mean():.2f}"
    return f"`{env}`", batch, f"{ppo.total_steps:,}", seed, f"{seconds:.0f}", mean_return


def main(
    envs: tyro.conf.Positional[tuple[str, ...]] = ("Mining-10x10", "gymnax:Breakout-MinAtar"),
    seeds: tuple[int, ...] = (0, 1, 2),
    flags: str = "",
    jobs: int = 1,
) -> None:
    """Print the mean return of each run's sampled policy. In a game, the opponent is random.

    With RLX_BACKEND=accelerator, a CPU trains with the settings of an accelerator.

    Args:
        envs: The environments.
        seeds: The seeds. Each is trained in a separate run.
        flags: Additional flags for `rlx train`.
        jobs: The number of concurrent runs.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the device
    print_header("environment", "environments×steps", "total steps", "seed", "seconds", "return")
    with ThreadPoolExecutor(jobs) as executor:
        futures = [
            executor.submit(train_and_evaluate, env, seed, flags) for env in envs for seed in seeds
        ]
        for future in futures:
            print_row(*future.result())
