"""Measure the time from process start to a baseline's score, on tasks without a preset.

The baseline has either its own defaults, or Optuna with the tuning included in its time. The target
is 95% of its gain over random play at the end. rlx has its default preset. If that run ends below
the target, a longer one follows, and their times are added.
"""

import math
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Literal

import tyro

import rlx
from benchmarks.defaults.baseline_search import record_tuned_curve
from benchmarks.defaults.scores import compute_score, format_flags, get_options
from benchmarks.processes import call_in_subprocess, get_checkpoint_times, run_command
from benchmarks.records import load_or_compute
from benchmarks.selection import select_by_name
from benchmarks.tasks.without_presets import TASKS, Task
from benchmarks.time_to_score.baseline import Curve, record_curve
from benchmarks.time_to_score.configs import BaselineConfig
from benchmarks.time_to_score.score import CHECKPOINT_COUNT, TARGET_FRACTION
from experiments.tables import format_range, print_header, print_row

_STEP_FACTORS = (1, 8)  # of the default total_steps, in successive runs of rlx
_LIBRARIES = {
    "reacher": ("rejax", "jaxnasium"),
    "four-rooms": ("rejax", "jaxnasium"),
    "breakout": ("rejax", "jaxnasium"),
    "tardiness": ("jaxnasium",),  # rejax has no masks
    "mining": ("jaxnasium",),
    "packing": ("maskable_ppo",),
}
_ENV_ARGS = {"mining": {"masks": "paper"}}  # no baseline supports dependent heads


def _record_baseline(name: str, library: str, is_tuned: bool, seed: int, seconds: float) -> Curve:
    config = BaselineConfig(library, env_args=_ENV_ARGS.get(name, {}))
    record = record_tuned_curve if is_tuned else record_curve
    return call_in_subprocess(record, TASKS[name].env, config, seed, time.time(), seconds)


def _record_rlx(name: str, task: Task, factor: int, seed: int, seconds: float) -> Curve:
    """Run `rlx train` with an empty cache, and return the time and score of each checkpoint."""
    options = get_options(task)
    options.update(seed=seed, milestones=CHECKPOINT_COUNT)
    options["env_args"] |= _ENV_ARGS.get(name, {})
    options["total_steps"] = (
        factor * rlx.make(options["env"], **options["env_args"]).preset["total_steps"]
    )
    with tempfile.TemporaryDirectory() as directory:
        start_time, path = time.time(), Path(directory, "run")
        run_command(["train", *format_flags(options), f"--out={path}"], Path(directory), seconds)
        run, times = rlx.runs.load(path), get_checkpoint_times(path)
        return [
            (x - start_time, compute_score(run.env, run.policy(0, n))) for n, x in times.items()
        ]


def _iterate_rlx_scores(
    name: str, seed: int, seconds: float, record: Path
) -> Iterator[tuple[float, float]]:
    offset = 0.0
    for factor in _STEP_FACTORS:
        if offset < seconds:
            measure = partial(_record_rlx, name, TASKS[name], factor, seed, seconds - offset)
            curve = load_or_compute(record / name / f"rlx-{factor}x-{seed}.json", measure)
            yield from ((offset + elapsed, score) for elapsed, score in curve)
            offset += curve[-1][0]


def _find_time(
    curve: Iterator[tuple[float, float]] | Curve, target: float, default: float
) -> float:
    return next((elapsed for elapsed, score in curve if score >= target), default)


def main(
    names: tyro.conf.Positional[tuple[str, ...]] = (),
    baseline: Literal["defaults", "optuna"] = "defaults",
    seeds: int = 3,
    seconds: float = 120.0,
    libraries: tuple[str, ...] = (),
    record: Path = Path("runs/defaults-speed"),
) -> None:
    """Print the median and the range over seeds of each score and duration.

    Args:
        names: The tasks. By default, all held-out ones.
        baseline: Whether the baseline uses its own defaults, or is tuned with Optuna.
        seeds: The number of seeds, starting at 0.
        seconds: The time limit of each trainer.
        libraries: The baselines to run, by default all. The highest final score is reported.
        record: A directory that caches the result of each run. Cached runs are not repeated.
    """
    speedups = []
    print_header("task", "baseline", "its score", "target", "baseline s", "rlx s", "speedup")
    for name, suitable in select_by_name(_LIBRARIES, names).items():
        curves = {
            library: [
                load_or_compute(
                    record / name / f"{library}-{baseline}-{seconds:g}s-{seed}.json",
                    partial(_record_baseline, name, library, baseline == "optuna", seed, seconds),
                )
                for seed in range(seeds)
            ]
            for library in [x for x in suitable if x in libraries] or suitable
        }
        scores = {library: [curve[-1][1] for curve in row] for library, row in curves.items()}
        best = max(scores, key=lambda library: median(scores[library]))
        random_score = compute_score(rlx.make(TASKS[name].env, **_ENV_ARGS.get(name, {})), "random")
        target = random_score + TARGET_FRACTION * (median(scores[best]) - random_score)
        # A baseline seed that never reaches the target counts as reaching it at the time limit.
        baseline_times = [_find_time(curve, target, seconds) for curve in curves[best]]
        rlx_times = [
            _find_time(_iterate_rlx_scores(name, seed, seconds, record), target, math.inf)
            for seed in range(seeds)
        ]
        speedups.append(median(baseline_times) / median(rlx_times))
        times = map(format_range, (baseline_times, rlx_times))
        print_row(
            name,
            best,
            format_range(scores[best], 2),
            f"{target:.2f}",
            *times,
            f"{speedups[-1]:.2f}",
        )
    mean = geometric_mean(speedups) if all(speedups) else 0
    print(f"\nThe geometric mean of the speedups is {mean:.2f}.")
