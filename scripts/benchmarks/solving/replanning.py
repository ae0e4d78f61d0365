"""Re-plan random job shops after a machine breaks down, and compare with dispatch rules."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

import rlx
from experiments.tables import print_header, print_row
from rlx_envs.jobshop import DISPATCH_RULES, follow_rule, sample_instance


def sample_breakdown(seed: int, jobs: int, machines: int) -> dict[str, Any]:
    """Return a shop in which a machine fails during a schedule, for a fifth of its length."""
    rng, shop = np.random.default_rng(seed), sample_instance(jax.random.key(seed), jobs, machines)
    start = np.asarray(follow_rule(shop, "MWKR").start)
    machine, duration = np.asarray(shop.machine), np.asarray(shop.duration)
    makespan = (start + duration).max()
    now, broken = int(rng.uniform(0.1, 0.5) * makespan), int(rng.integers(machines))
    is_aborted = (machine == broken) & (start + duration > now)
    return {
        "machine": machine,
        "duration": duration,
        "fixed_start": np.where((start < now) & ~is_aborted, start, -1),
        "downtime": [[broken, now, now + makespan // 5]],
        "now": now,
    }


def main(
    run: tyro.conf.Positional[Path],
    cases: int = 20,
    seconds: float = 2.0,
    jobs: int = 15,
    machines: int = 15,
) -> None:
    """Print each case's makespans, and whether the plan keeps the fixed operations.

    Args:
        run: A run directory with a general policy, as from `rlx train JobShop`.
        cases: The number of random breakdowns.
        seconds: The time limit of each search, after compilation.
        jobs: The number of jobs.
        machines: The number of machines.
    """
    policy, key, win_count = rlx.runs.load(run).policy(), jax.random.key(0), 0
    print_header("case", "best rule", "rlx", "keeps fixed operations")
    for index in range(cases):
        shop = sample_breakdown(3000 + index, jobs, machines)
        env: Any = rlx.make("JobShop", instance=shop).pad_instance()
        rlx.solve(env, policy, key, 0)  # compiles the programs
        solution = rlx.solve(env, policy, key, seconds)
        baseline = min(int(follow_rule(env.instance, rule).makespan) for rule in DISPATCH_RULES)
        start, fixed = solution.final_state.start[:jobs, :machines], shop["fixed_start"]
        is_kept = np.where(fixed < 0, start >= shop["now"], start == fixed).all()
        win_count += bool(is_kept and -solution.total_reward < baseline)
        print_row(index, baseline, f"{-solution.total_reward:g}", is_kept)
    print(f"\nrlx is valid and better in {win_count} of {cases} cases.")
