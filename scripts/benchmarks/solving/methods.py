"""Compare the search methods of `rlx.solve` at equal time, without compilation."""

from pathlib import Path
from statistics import fmean
from typing import get_args

import jax
import tyro

import rlx
from experiments.tables import print_header, print_row
from rlx.solving.strategies import Method


def main(
    run: tyro.conf.Positional[Path],
    seconds: tuple[float, ...] = (0.3, 3.0),
    methods: tuple[Method, ...] = get_args(Method),
    instances: int = 6,
) -> None:
    """Print the number of feasible plans and their mean return, on instances from `env.reset`.

    Args:
        run: A run directory whose environment generates random instances.
        seconds: The time limits for each instance.
        methods: The methods to compare.
        instances: The number of instances.
    """
    loaded = rlx.runs.load(run)
    env, policy = loaded.env, loaded.policy()
    keys = [jax.random.key(2000 + index) for index in range(instances)]
    rlx.solve(env, policy, keys[0], 0)  # compiles the programs
    print_header("method", "seconds", "feasible", "return")
    cases: list[tuple[Method, float]] = [(x, limit) for limit in seconds for x in methods]
    for method, limit in [(methods[0], 0.0), *cases]:
        solutions = [rlx.solve(env, policy, key, limit, method=method) for key in keys]
        returns = [x.total_reward for x in solutions if x.feasible]
        mean = f"{fmean(returns):.5g}" if returns else "-"
        print_row(method if limit else "first batch", limit, f"{len(returns)} of {instances}", mean)
