"""Measure the time from process start to a target return, including compilation.

The baseline runs first, and the target is 95% of its return at the time limit. Policies are
evaluated after training, on sampled episodes, so evaluation is not part of either trainer's time.
"""

import math
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import tyro

from benchmarks.processes import (
    call_in_subprocess,
    get_checkpoint_times,
    get_device_kind,
    run_command,
)
from benchmarks.records import load_or_compute
from benchmarks.selection import select_by_name
from benchmarks.time_to_score.baseline import Curve, record_curve
from benchmarks.time_to_score.configs import (
    EVALUATION_EPISODES,
    Task,
    get_accelerator_tasks,
    get_cpu_tasks,
)
from experiments.tables import format_range, print_header, print_row

CHECKPOINT_COUNT = 20
TARGET_FRACTION = 0.95
_MAX_WARM_SECONDS = 60  # compilation is a small part of a longer run, so it gets no warm timing


def _evaluate_checkpoints(
    run_directory: Path, steps: list[int], target: float
) -> tuple[int | None, float, float]:
    """Return the first of `steps` that reaches `target`, the final score and the random score."""
    import jax

    import rlx

    run = rlx.runs.load(run_directory)

    def compute_score(player: rlx.Policy | str) -> float:
        result = rlx.evaluate(run.env, player, jax.random.key(1000), EVALUATION_EPISODES)
        return float(result.returns.mean())

    successful_steps = (step for step in steps if compute_score(run.policy(0, step)) >= target)
    target_step = next(successful_steps, None)
    return target_step, compute_score(run.policy(0, steps[-1])), compute_score("random")


def time_rlx(task: Task, seed: int, target: float, seconds: float) -> dict[str, Any]:
    """Time `rlx train` until it reaches `target`, with a cold and then a warm compilation cache."""
    args = ["train", task.env, "--seed", str(seed), "--milestones", str(CHECKPOINT_COUNT)]
    with tempfile.TemporaryDirectory() as directory:

        def time_checkpoints(run_name: str, *flags: str) -> dict[int, float]:
            start_time, run_directory = time.time(), Path(directory, run_name)
            command = [*args, *task.flags.split(), *flags, "--out", str(run_directory)]
            run_command(command, Path(directory), seconds)
            write_times = get_checkpoint_times(run_directory)
            return {step: write_time - start_time for step, write_time in write_times.items()}

        if not (all_times := time_checkpoints("cold")):
            raise SystemExit(f"`rlx train {task.env}` wrote no checkpoint in --seconds {seconds:g}")
        cold_times = {
            step: elapsed
            for step, elapsed in all_times.items()
            if elapsed <= seconds or step == min(all_times)
        }
        target_step, final_score, random_score = call_in_subprocess(
            _evaluate_checkpoints, Path(directory, "cold"), list(cold_times), target
        )
        cold_seconds, warm_seconds = cold_times[target_step] if target_step else math.inf, None
        if target_step and cold_seconds < _MAX_WARM_SECONDS:
            warm_seconds = time_checkpoints("warm", "--stop-at", str(target_step))[target_step]
    return {
        "cold": cold_seconds,
        "warm": warm_seconds,
        "score": final_score,
        "at": max(cold_times.values()),
        "random": random_score,
    }


def time_baseline(task: Task, seed: int, seconds: float) -> Curve:
    """Return the learning curve of the best baseline configuration of `task`."""
    config = task.configs[task.best_index]
    return call_in_subprocess(record_curve, task.env, config, seed, time.time(), seconds)


def main(
    names: tyro.conf.Positional[tuple[str, ...]] = (),
    seeds: int = 3,
    seconds: float = 120.0,
    record: Path | None = None,
    peers_only: bool = False,
) -> None:
    """Print the median and the range over seeds of each score and duration.

    Args:
        names: The tasks to run; all of them by default.
        seeds: The number of seeds, starting at 0. A task that is excluded from the mean uses one.
        seconds: The time limit of each trainer.
        record: A directory that caches the result of each run. Cached runs are not repeated.
        peers_only: Run only the baselines, and cache their results.
    """
    on_cpu = call_in_subprocess(get_device_kind) == "cpu"
    tasks = select_by_name(get_cpu_tasks() if on_cpu else get_accelerator_tasks(), names)
    temporary_directory, speedups = tempfile.TemporaryDirectory(), dict[str, float]()
    results_directory = record or Path(temporary_directory.name)
    results_directory.mkdir(parents=True, exist_ok=True)
    score_columns = "random score", "baseline score", "rlx score", "at s", "target"
    time_columns = "baseline s", "rlx cold s", "rlx warm s", "speedup"
    print_header("task", "baseline", *score_columns, *time_columns)
    for name, task in tasks.items():
        task_seeds, prefix = range(seeds if task.counts_in_mean else 1), f"{name}-{seconds:g}s"
        curves = [
            load_or_compute(
                results_directory / f"{prefix}-peer-{seed}.json",
                partial(time_baseline, task, seed, seconds),
            )
            for seed in task_seeds
        ]
        if peers_only:
            continue
        baseline_scores = [curve[-1][1] for curve in curves]
        median_score = median(baseline_scores)
        target = median_score - (1 - TARGET_FRACTION) * abs(median_score)
        # A baseline seed that never reaches the target counts as reaching it at the time limit.
        baseline_times = [
            next((elapsed for elapsed, score in curve if score >= target), seconds)
            for curve in curves
        ]
        runs = [
            load_or_compute(
                results_directory / f"{prefix}-rlx-{seed}-to-{target:g}.json",
                partial(time_rlx, task, seed, target, seconds),
            )
            for seed in task_seeds
        ]
        results = {key: [run[key] for run in runs if run[key] is not None] for key in runs[0]}
        speedup = median(baseline_times) / median(results["cold"])
        digits = 2 if abs(median_score) < 20 else 1
        print_row(
            name,
            task.configs[task.best_index].library,
            f"{median(results['random']):,.{digits}f}",
            format_range(baseline_scores, digits),
            format_range(results["score"], digits),
            f"{median(results['at']):.0f}",
            f"{target:,.{digits}f}",
            *map(format_range, (baseline_times, results["cold"], results["warm"])),
            f"{speedup:.2f}",
        )
        if task.counts_in_mean:
            speedups[name] = speedup
    if speedups:
        mean = geometric_mean(speedups.values()) if all(speedups.values()) else 0
        print(f"\nThe geometric mean of the speedups on {', '.join(speedups)} is {mean:.2f}.")
