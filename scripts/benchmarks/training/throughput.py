"""Compare the throughput of rlx and the baselines. Install these with `pip install --group peers`.

Each trainer runs in its own process. Their timings alternate, so that drift affects all equally.
"""

import importlib
import os
import time
from concurrent.futures import wait
from statistics import geometric_mean, median

import tyro

from benchmarks.processes import call_in_subprocess, create_executor, get_device_kind
from benchmarks.workloads import Trainer, Workload, select_workloads
from experiments.tables import print_header, print_row

RLX_LABELS = {"rlx": "`jax.jit(ppo.train)`", "command": "`rlx train`"}

_trainers: list[Trainer] = []  # holds the one trainer of a worker process


def _load_trainer(name: str, workload: Workload) -> None:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    module = importlib.import_module(f"benchmarks.trainers.with_{name}")
    _trainers.append(module.make_trainer(workload))
    _trainers[0](0)  # warm-up: the first run is slower


def _measure_rate(seed: int) -> float:
    time.sleep(0.1)  # idle threads of the previous trainer may still be spinning
    return _trainers[0](seed)


class Comparison:
    """One process for each trainer of a workload. Compilation starts on construction."""

    def __init__(self, workload: Workload, rlx_trainers: list[str]) -> None:
        self.baselines = ["jaxnasium"] if workload.is_masked else ["rejax", "jaxnasium"]
        self.executors = {name: create_executor() for name in (*rlx_trainers, *self.baselines)}
        self.compilations = [
            executor.submit(_load_trainer, name, workload)
            for name, executor in self.executors.items()
        ]

    def measure_rates(self, repeats: int) -> list[dict[str, float]]:
        """Return each trainer's steps per second in `repeats` rounds, and stop the processes."""
        for future in self.compilations:
            future.result()
        rounds = [
            {
                name: executor.submit(_measure_rate, seed).result()
                for name, executor in self.executors.items()
            }
            for seed in range(1, repeats + 1)
        ]
        for executor in self.executors.values():
            executor.shutdown()
        return rounds


def main(
    names: tyro.conf.Positional[tuple[str, ...]] = (),
    seed: int = 0,
    repeats: int = 7,
    command: bool = True,
    compile_together: bool = False,
) -> None:
    """Print steps per second, and the median and range of the speedup over the faster baseline.

    Args:
        names: The workloads to run; all of them by default.
        seed: The seed from which the sizes of the CPU workloads are sampled.
        repeats: The number of timed runs of each trainer.
        command: Also time `rlx train`.
        compile_together: Compile all workloads in parallel, which needs many cores and much memory.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the trainers share the accelerator
    # Otherwise the BLAS threads of a baseline's orthogonal initializer spin during its training.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    device_kind = call_in_subprocess(get_device_kind)
    workloads = select_workloads(device_kind, names, seed)
    rlx_trainers = list(RLX_LABELS) if command else ["rlx"]
    speedups: dict[str, list[float]] = {trainer: [] for trainer in rlx_trainers}
    precompiled = {}
    if compile_together:
        precompiled = {name: Comparison(workloads[name], rlx_trainers) for name in workloads}
        wait([future for comparison in precompiled.values() for future in comparison.compilations])

    print(f"On {device_kind}.\n")
    rlx_columns = (cell for trainer in rlx_trainers for cell in (RLX_LABELS[trainer], "speedup"))
    print_header("workload", "sizes", "faster baseline", "baseline steps/s", *rlx_columns)
    for name, workload in workloads.items():
        comparison = precompiled.get(name) or Comparison(workload, rlx_trainers)
        rounds = comparison.measure_rates(repeats)
        medians = {trainer: median(rates[trainer] for rates in rounds) for trainer in rounds[0]}
        baseline, cells = max(comparison.baselines, key=medians.__getitem__), []
        for trainer in rlx_trainers:
            ratios = [rates[trainer] / rates[baseline] for rates in rounds]
            speedups[trainer].append(median(ratios))
            cells += [
                f"{medians[trainer]:,.0f}",
                f"{median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})",
            ]
        print_row(name, workload, baseline, f"{medians[baseline]:,.0f}", *cells)
    for trainer, values in speedups.items():
        summary = f"geometric mean {geometric_mean(values):.2f}, minimum {min(values):.2f}"
        print(f"\n{RLX_LABELS[trainer]}: {summary}.")
