"""Train on small constrained MDPs with two limits, and compare with the exact optimum."""

from typing import Any

import jax
import numpy as np

import rlx
from benchmarks.tasks.constrained_mdp import COSTS, ConstrainedMDP
from experiments.tables import format_range, print_header, print_row

# The fraction of the way from the cheapest policy's costs to the most rewarding policy's.
_LIMIT_FRACTIONS = {"tight": 0.15, "medium": 0.4, "slack": 1.5}


def main(seeds: int = 5, mdps: int = 2, total_steps: int = 1_000_000) -> None:
    """Print the exact return as a fraction of the optimum, and each cost as one of its limit.

    Args:
        seeds: The number of training seeds for each MDP and pair of limits.
        mdps: The number of MDPs with random termination, and of those with 6 steps.
        total_steps: The length of each run. Other settings are those of the default preset.
    """
    print_header("horizon", "MDP", "limits", "return", *COSTS)
    # The controller was developed on MDPs 0 and 1, and on some above 100.
    for horizon, index in (
        (horizon, index) for horizon in (None, 6) for index in range(2, 2 + mdps)
    ):
        env = ConstrainedMDP.from_seed(index, horizon)
        for label, fraction in _LIMIT_FRACTIONS.items():
            limits = env.choose_limits(fraction)
            cost_limits = dict(zip(COSTS, limits.tolist(), strict=True))
            settings: dict[str, Any] = {"total_steps": total_steps, "cost_limits": cost_limits}
            ppo = rlx.PPO(env, **env.preset | settings)
            states = (ppo.train(jax.random.key(seed))[0] for seed in range(seeds))
            totals = np.array([env.compute_totals(ppo.policy(state)) for state in states])
            ratios = totals / [env.solve_linear_program(limits)[0], *limits]
            print_row(
                horizon or "random", index, label, *(format_range(x, 3) for x in ratios.T.tolist())
            )
