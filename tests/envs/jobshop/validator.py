"""A pure-Python reference implementation of the job shop, independent of the environment.

A shop is a list of jobs, each a list of (machine, duration). `starts[job][operation]` is a time.
"""

import csv
import itertools
import random
from functools import cache


def make_random_shop(seed, jobs, machines):
    rng = random.Random(seed)
    orders = [rng.sample(range(machines), machines) for _ in range(jobs)]
    return [[(machine, rng.randint(1, 99)) for machine in order] for order in orders]


def format_shop(shop):
    rows = [" ".join(f"{machine} {duration}" for machine, duration in job) for job in shop]
    return "\n".join([f"{len(shop)} {len(shop[0])}", *rows, ""])


def validate_schedule(shop, starts, makespan):
    """Assert job precedence, no overlap on a machine, and that `makespan` is correct."""
    intervals_by_machine = {}
    for job, times in zip(shop, starts, strict=True):
        job_end = 0
        for (machine, duration), start in zip(job, times, strict=True):
            assert start >= job_end, "order within a job"
            job_end = start + duration
            intervals_by_machine.setdefault(machine, []).append((start, job_end))
    for intervals in intervals_by_machine.values():
        for (_, end), (start, _) in itertools.pairwise(sorted(intervals)):
            assert start >= end, "overlap on a machine"
    assert makespan == max(
        end for intervals in intervals_by_machine.values() for _, end in intervals
    ), "makespan"


def validate_csv(shop, path, makespan):
    """Validate the schedule in the CSV file `path`, which must list each operation once."""
    with path.open(newline="") as file:
        rows = [{name: int(x) for name, x in row.items()} for row in csv.DictReader(file)]
    starts = [[None] * len(job) for job in shop]
    assert len(rows) == sum(map(len, shop))
    for row in rows:
        machine, duration = shop[row["job"]][row["operation"]]
        assert (row["machine"], row["duration"]) == (machine, duration)
        assert row["end"] == row["start"] + duration
        starts[row["job"]][row["operation"]] = row["start"]
    validate_schedule(shop, starts, makespan)


def find_optimal_makespan(shop):
    """Return the minimum makespan over all operation orders."""
    routes = [[{machine: duration} for machine, duration in job] for job in shop]
    return find_optimal_flexible_makespan(routes, len(shop[0]))


def find_optimal_flexible_makespan(shop, machines):
    """Return the minimum makespan if each operation is a dict from machine to duration."""

    def replace_item(values, index, value):
        return *values[:index], value, *values[index + 1 :]

    @cache
    def search_completions(progress, job_free, machine_free):
        makespans = []
        for j, job in enumerate(shop):
            for machine, duration in job[progress[j]].items() if progress[j] < len(job) else ():
                end = max(job_free[j], machine_free[machine]) + duration
                makespans.append(
                    search_completions(
                        replace_item(progress, j, progress[j] + 1),
                        replace_item(job_free, j, end),
                        replace_item(machine_free, machine, end),
                    )
                )
        return min(makespans, default=max(job_free))

    return search_completions((0,) * len(shop), (0,) * len(shop), (0,) * machines)


def compute_rule_makespan(shop, rule):
    """Return the makespan of the non-delay schedule of `rule`. Ties go to the lowest job index."""
    cost = {
        "SPT": lambda operations: operations[0][1],
        "MWKR": lambda operations: -sum(duration for _, duration in operations),
        "MOPNR": lambda operations: -len(operations),
    }[rule]
    remaining, job_free, machine_free = [list(job) for job in shop], [0] * len(shop), {}
    while any(remaining):
        start, _, j = min(
            (max(job_free[j], machine_free.get(operations[0][0], 0)), cost(operations), j)
            for j, operations in enumerate(remaining)
            if operations
        )
        machine, duration = remaining[j].pop(0)
        job_free[j] = machine_free[machine] = start + duration
    return max(job_free)
