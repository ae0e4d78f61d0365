"""Solve a job shop with OR-Tools CP-SAT. This file runs alone, so it imports neither JAX nor rlx.

python cp_sat.py INSTANCE.json DEADLINE WORKERS

The file has the matrices `machine` and `duration`, and DEADLINE is a value of `time.time()`. The
output is the makespan, or inf if there is no schedule by the deadline.
"""

import json
import math
import sys
import time
from collections import defaultdict
from pathlib import Path


def minimize_makespan(
    machines: list[list[int]], durations: list[list[int]], deadline: float, worker_count: int
) -> float:
    """Return the best makespan of the standard model, with a no-overlap constraint per machine."""
    from ortools.sat.python import cp_model

    model, horizon = cp_model.CpModel(), sum(map(sum, durations))
    makespan, intervals = model.new_int_var(0, horizon, "makespan"), defaultdict(list)
    for route, times in zip(machines, durations, strict=True):
        previous_end = 0
        for machine, duration in zip(route, times, strict=True):
            start = model.new_int_var(0, horizon, "")
            intervals[machine].append(model.new_fixed_size_interval_var(start, duration, ""))
            model.add(start >= previous_end)
            previous_end = start + duration
        model.add(makespan >= previous_end)
    for machine_intervals in intervals.values():
        model.add_no_overlap(machine_intervals)
    model.minimize(makespan)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = worker_count
    solver.parameters.max_time_in_seconds = max(deadline - time.time(), 0)
    is_solved = solver.solve(model) in (cp_model.OPTIMAL, cp_model.FEASIBLE)
    return solver.objective_value if is_solved else math.inf


if __name__ == "__main__":
    shop = json.loads(Path(sys.argv[1]).read_bytes())
    print(
        minimize_makespan(shop["machine"], shop["duration"], float(sys.argv[2]), int(sys.argv[3]))
    )
