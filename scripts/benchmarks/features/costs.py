"""Measure the cost or gain of many action heads, imitation, validation and worker processes."""

import resource
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import jax
import numpy as np
import tyro

import rlx
from benchmarks.processes import call_in_subprocess
from benchmarks.tasks.cells import Cells, PythonCells
from benchmarks.timing import time_call
from experiments.tables import print_header, print_row

Feature = Literal["heads", "imitation", "validation", "workers"]
FEATURES = get_args(Feature)


def _measure_compilation(space_name: str, cell_count: int) -> tuple[float, float]:
    """Return the CPU seconds and the peak memory in MB for compiling `ppo.train`."""
    jax.config.update("jax_enable_compilation_cache", False)
    if space_name == "Each":
        ppo = rlx.PPO(Cells(cell_count))
    else:
        ppo = rlx.PPO(rlx.adapters.adapt(PythonCells, cell_count=cell_count))
    start = time.process_time()
    jax.jit(ppo.train).lower(jax.random.key(0)).compile()
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def benchmark_heads() -> None:
    """Print the cost of tracing and compiling a run with default settings, in a new process."""
    print_header("action space", "cells", "CPU s", "peak MB")
    for space_name in ("Each", "Gymnasium's MultiDiscrete"):
        for cell_count in (4, 256):
            seconds, megabytes = call_in_subprocess(_measure_compilation, space_name, cell_count)
            print_row(space_name, cell_count, f"{seconds:.1f}", f"{megabytes:,.0f}")


def benchmark_imitation(
    seed_count: int = 5, rule: str = "MWKR", total_steps: int = 300_000
) -> None:
    """Compare training with and without cloning `rule` first, on 256 held-out 10x10 job shops."""
    env, evaluation_key = rlx.make("JobShop", jobs=10, machines=10), jax.random.key(2**31)
    ppo = rlx.PPO(env, **env.preset).replace(total_steps=total_steps)

    def compute_makespan(player: rlx.Policy | str) -> float:
        return -float(rlx.evaluate(env, player, evaluation_key, 256).returns.mean())

    rule_makespan = compute_makespan(rule)

    def compute_gap(state: rlx.TrainState) -> float:
        return compute_makespan(ppo.policy(state)) / rule_makespan - 1

    def record_gaps(state: rlx.TrainState, stop_early: bool) -> np.ndarray:
        gaps = [compute_gap(state)]
        while state.update < ppo.num_updates and not (stop_early and gaps[-1] < 0):
            state, _ = ppo.update(state)
            should_evaluate = min(gaps) >= 0 or state.update % 4 == 0
            gaps.append(compute_gap(state) if should_evaluate else gaps[-1])
        return np.array(gaps)

    def format_steps_to_rule(gaps: np.ndarray) -> str:
        return f"{(gaps < 0).argmax() * ppo.batch_size:,}" if gaps.min() < 0 else "never"

    print(f"{rule} has a mean makespan of {rule_makespan:.1f}. A gap is the relative excess.\n")
    print_header(
        "seed", "initial gap", "maximum", "final", "steps to beat the rule", "without cloning"
    )
    for seed in range(seed_count):
        key = jax.random.key(seed)
        cloned = record_gaps(ppo.init(key, ppo.imitate(key, rule)), stop_early=False)
        from_scratch = record_gaps(ppo.init(key), stop_early=True)
        cells = (f"{gap:+.1%}" for gap in (cloned[0], cloned.max(), cloned[-1]))
        print_row(seed, *cells, format_steps_to_rule(cloned), format_steps_to_rule(from_scratch))


def benchmark_validation(env: str = "jumanji:TSP-v1", total_steps: int = 2_000_000) -> None:
    """Time alternating runs with and without validation. The first two runs fill the cache."""
    print_header("validate", "seconds", "validations", "sum of the final parameters")
    with tempfile.TemporaryDirectory() as directory:
        jax.config.update("jax_compilation_cache_dir", directory)
        for index, validate in enumerate((True, False) * 5):
            start, run_directory = time.monotonic(), Path(directory, str(index))
            run = rlx.runs.train(
                env, run_directory, quiet=True, total_steps=total_steps, validate=validate
            )
            seconds = f"{time.monotonic() - start:.1f}" + (" (compiling)" if index < 2 else "")
            params = jax.tree.leaves(run.policy(0, run.checkpoints()[-1]).params)
            checksum = sum(np.sum(leaf, dtype=float) for leaf in params)
            validation_count = sum("validation_return" in row for row in run.metrics())
            print_row(validate, seconds, validation_count, f"{checksum:.10g}")


def benchmark_workers() -> None:
    """Print the throughput on an environment that sleeps 2 ms per step, excluding compilation."""
    print_header("workers", "steps per second")
    in_process_env, key = rlx.adapters.adapt(PythonCells, step_seconds=0.002), jax.random.key(0)
    for count in (0, 16):
        env = rlx.adapters.in_workers(in_process_env, count) if count else in_process_env
        ppo = rlx.PPO(env, total_steps=8192)
        seconds = time_call(partial(jax.jit(ppo.train).lower(key).compile(), key))
        print_row(count, f"{ppo.total_steps / seconds:,.0f}")


def main(parts: tyro.conf.Positional[tuple[Feature, ...]] = FEATURES) -> None:
    """Print a table for each feature.

    Args:
        parts: The features to measure.
    """
    benchmarks: dict[Feature, Callable[[], None]] = {
        "heads": benchmark_heads,
        "imitation": benchmark_imitation,
        "validation": benchmark_validation,
        "workers": benchmark_workers,
    }
    for feature in parts:
        benchmarks[feature]()
        print()
