"""Train every baseline configuration, to choose each task's `best_index` in configs.py."""

import os
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import tyro

from benchmarks.processes import call_in_subprocess
from benchmarks.selection import select_by_name
from benchmarks.time_to_score.baseline import run_trial
from benchmarks.time_to_score.configs import get_cpu_tasks
from experiments.tables import print_header, print_row

TUNING_SEED = 100  # differs from the seeds of the benchmark itself


def main(names: tyro.conf.Positional[tuple[str, ...]] = (), seconds: float = 40.0) -> None:
    """Train each configuration on one core, and print its scores.

    Args:
        names: The tasks to tune; by default all that are not held out.
        seconds: The training time of each configuration, excluding compilation.
    """
    tunable_tasks = {name: task for name, task in get_cpu_tasks().items() if not task.held_out}
    tasks = select_by_name(tunable_tasks, names)
    cores, idle_cores = os.sched_getaffinity(0), SimpleQueue[int]()
    for core in cores:
        idle_cores.put(core)

    def report_trial(name: str, index: int) -> None:
        config, core = tasks[name].configs[index], idle_cores.get()
        try:
            *scores, update_count = call_in_subprocess(
                run_trial, tasks[name].env, config, TUNING_SEED, seconds, core
            )
        finally:
            idle_cores.put(core)
        print_row(name, index, config.library, *(f"{score:,.2f}" for score in scores), update_count)

    print_header("task", "configuration", "baseline", "score at 25%", "final score", "updates")
    trials = [(name, index) for name, task in tasks.items() for index in range(len(task.configs))]
    with ThreadPoolExecutor(len(cores)) as executor:
        list(executor.map(report_trial, *zip(*trials, strict=True)))
