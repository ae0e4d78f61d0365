"""Training of a baseline. This module has few imports, because its import time is measured."""

import importlib
import math
import os
import time
from typing import Any

from benchmarks.time_to_score.configs import BaselineConfig, TrainingRun

Curve = list[tuple[float, float]]  # pairs of elapsed seconds and mean return

_SNAPSHOT_TIME_RATIO = 1.1  # between the times of consecutive snapshots


def start_training(env: str, config: BaselineConfig, seed: int, step_count: float) -> TrainingRun:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    module = importlib.import_module(f"benchmarks.trainers.with_{config.library}")
    return module.start_training(env, config, seed, int(step_count))


def record_curve(
    env: str, config: BaselineConfig, seed: int, start_time: float, seconds: float
) -> Curve:
    """Train until `seconds` after `start_time`, then evaluate geometrically spaced snapshots."""
    run = start_training(env, config, seed, config.steps_per_second * seconds)
    snapshots: dict[int, tuple[float, Any]] = {}
    for params in run.snapshots:
        elapsed = time.time() - start_time
        if elapsed > seconds and snapshots:
            break
        snapshots[int(math.log(elapsed / seconds, _SNAPSHOT_TIME_RATIO))] = elapsed, params
    return [(elapsed, run.compute_score(params)) for elapsed, params in snapshots.values()]


def run_trial(
    env: str, config: BaselineConfig, seed: int, seconds: float, core: int
) -> tuple[float, float, int]:
    """Train on `core`; return the scores at `seconds / 4` and `seconds`, and the update count."""
    os.sched_setaffinity(0, {core})
    one_core_rate = 0.7 * config.steps_per_second  # `steps_per_second` was measured on two cores
    run = start_training(env, config, seed, one_core_rate * seconds)
    early_params = params = next(run.snapshots)
    start_time, update_count = time.time(), 0
    while (elapsed := time.time() - start_time) < seconds:
        params, update_count = next(run.snapshots), update_count + 1
        if elapsed < seconds / 4:
            early_params = params
    return run.compute_score(early_params), run.compute_score(params), update_count
