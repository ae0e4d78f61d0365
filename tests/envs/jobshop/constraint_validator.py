"""A pure-Python reference for release dates, downtime and fixed operations in both job shops.

A plan is a dict from (job, operation) to (machine, start).
"""

import csv
import itertools
import random
from typing import NamedTuple

MACHINES = 3


class Problem(NamedTuple):
    jobs: list  # each a list of operations, each a dict from machine to duration
    release: dict  # from (job, operation) to a time
    fixed: dict  # a partial plan
    downtime: list  # of (machine, start, end)
    now: int


def get_end(problem, plan, job, operation):
    machine, start = plan[job, operation]
    return start + problem.jobs[job][operation][machine]


def is_overlapping(first, second):
    return first[0] == second[0] and max(first[1], second[1]) < min(first[2], second[2])


def list_intervals(problem, plan):
    return [(*placement, get_end(problem, plan, *index)) for index, placement in plan.items()]


def validate_plan(problem, plan):
    """Assert that `plan` is complete and satisfies every constraint. Return its makespan."""
    indices = [(j, o) for j, job in enumerate(problem.jobs) for o in range(len(job))]
    assert sorted(plan) == indices, "completeness"
    for (job, operation), (machine, start) in sorted(plan.items()):
        assert machine in problem.jobs[job][operation], "eligibility"
        assert start >= problem.release.get((job, operation), 0), "release"
        assert not operation or start >= get_end(problem, plan, job, operation - 1), "order"
        if (job, operation) in problem.fixed:
            assert (machine, start) == problem.fixed[job, operation], "fixed"
        else:
            assert start >= problem.now, "now"
    intervals = list_intervals(problem, plan)
    assert not any(is_overlapping(*x) for x in itertools.combinations(intervals, 2)), "overlap"
    assert not any(is_overlapping(x, y) for x in intervals for y in problem.downtime), "downtime"
    return max(end for _, _, end in intervals)


def read_plan(path):
    with path.open(newline="") as file:
        rows = [{name: int(x) for name, x in row.items()} for row in csv.DictReader(file)]
    return {(row["job"], row["operation"]): (row["machine"], row["start"]) for row in rows}


def find_start(problem, plan, job, operation, machine, ready):
    """Return the first time from `ready` at which the operation conflicts with nothing."""
    blocked = [*problem.downtime, *list_intervals(problem, plan)]
    duration = problem.jobs[job][operation][machine]
    ready = max(ready, problem.release.get((job, operation), 0))
    ready = max(ready, get_end(problem, plan, job, operation - 1) if operation else 0)
    return next(
        start
        for start in itertools.count(ready)
        if not any(is_overlapping((machine, start, start + duration), x) for x in blocked)
    )


def find_optimal_makespan(problem):
    """Return the minimum makespan over all operation orders. Durations must be positive."""
    plans = {frozenset(problem.fixed.items())}
    for _ in range(sum(map(len, problem.jobs)) - len(problem.fixed)):
        plans = {
            frozenset(
                {*plan.items(), ((j, o), (m, find_start(problem, plan, j, o, m, problem.now)))}
            )
            for plan in map(dict, plans)
            for j, job in enumerate(problem.jobs)
            if (o := sum(index[0] == j for index in plan)) < len(job)
            for m in job[o]
        }
    return min(validate_plan(problem, dict(plan)) for plan in plans)


def make_random_problem(seed, flexible, min_duration=1):
    """Return a feasible problem with 3 jobs and at least 3 operations that are not fixed."""
    rng = random.Random(seed)

    def sample_operation(machine):
        machines = {machine, rng.randrange(MACHINES)} if flexible else {machine}
        is_instant = rng.randint(min_duration, 4) == 0
        return {m: 0 if is_instant else rng.randint(1, 9) for m in machines}

    lengths = (3, 2, 2) if flexible else (3, 3, 3)
    jobs = [list(map(sample_operation, rng.sample(range(MACHINES), n))) for n in lengths]
    release = {(j, rng.randrange(n)): rng.randrange(20) for j, n in enumerate(lengths)}
    starts = [rng.randrange(30) for _ in range(rng.randrange(6))]
    downtime = [(rng.randrange(MACHINES), start, start + rng.randint(1, 9)) for start in starts]
    problem = Problem(jobs, release, {}, downtime, rng.randrange(10))
    for job, operations in enumerate(jobs):
        for operation in range(rng.randrange(len(operations))):
            machine, ready = rng.choice(list(operations[operation])), rng.randrange(15)
            start = find_start(problem, problem.fixed, job, operation, machine, ready)
            problem.fixed[job, operation] = machine, start
    return problem


def format_table(problem):
    """Return `problem` as CSV text."""
    lines = ["job,operation,machine,duration,release,fixed_start,down_from,down_until,now"]
    for j, job in enumerate(problem.jobs):
        for o, durations in enumerate(job):
            fixed_machine, start = problem.fixed.get((j, o), (None, None))
            for machine, duration in durations.items():
                cells = problem.release.get((j, o), ""), start if machine == fixed_machine else ""
                lines.append(f"{j},{o},{machine},{duration},{cells[0]},{cells[1]},,,")
    lines += [f",,{machine},,,,{start},{end}," for machine, start, end in problem.downtime]
    return "\n".join([*lines, f",,,,,,,,{problem.now}", ""])
