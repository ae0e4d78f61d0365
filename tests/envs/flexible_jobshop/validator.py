"""A pure-Python reference for flexible job shops, independent of the environment.

A shop is a list of jobs, each a list of operations, each a dict from machine to duration.
"""

import csv
import random

from tests.envs.jobshop.validator import validate_schedule


def make_random_shop(seed, jobs, machines, max_operations=3):
    rng = random.Random(seed)

    def sample_operation():
        return {m: rng.randint(0, 9) for m in rng.sample(range(machines), rng.randint(1, machines))}

    return [
        [sample_operation() for _ in range(rng.randint(1, max_operations) if j else max_operations)]
        for j in range(jobs)
    ]


def format_shop(shop, machines, base=1):
    def encode_operation(operation):
        return [len(operation), *(x for m, time in operation.items() for x in (m + base, time))]

    rows = [
        [len(job), *(x for operation in job for x in encode_operation(operation))] for job in shop
    ]
    return "\n".join(
        [f"{len(shop)} {machines} 1.5", *(" ".join(map(str, row)) for row in rows), ""]
    )


def validate_csv(shop, path, makespan):
    """Assert that the CSV file `path` is a feasible schedule of `shop` with this `makespan`."""
    with path.open(newline="") as file:
        rows = [{name: int(x) for name, x in row.items()} for row in csv.DictReader(file)]
    scheduled = {(row["job"], row["operation"]): row for row in rows}
    assert len(rows) == len(scheduled) == sum(map(len, shop))
    table = [[scheduled[j, o] for o in range(len(job))] for j, job in enumerate(shop)]
    for (job, operation), row in scheduled.items():
        assert shop[job][operation].get(row["machine"]) == row["end"] - row["start"], "machine"
    routes = [[(row["machine"], row["duration"]) for row in job] for job in table]
    validate_schedule(routes, [[row["start"] for row in job] for job in table], makespan)
