"""Train on problems with hard constraints, and compare greedy play with heuristics."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import tyro

import rlx
from benchmarks.selection import select_by_name
from benchmarks.tasks.deadlines import Deadlines
from benchmarks.tasks.time_windows import TimeWindows, solve_by_cheapest_insertion
from experiments.tables import print_header, print_row

_TASKS: dict[str, Any] = {
    "deadlines": Deadlines(),
    "tight-deadlines": Deadlines(slack=0.15),
    "time-windows": TimeWindows(),
    "narrow-windows": TimeWindows(width=1.0, detour=100.0),
}
_EPISODES = 1000


def _get_costs(evaluation: Any) -> np.ndarray:
    return np.where(evaluation.feasible, -evaluation.returns, np.nan)


def _iterate_heuristic_costs(env: rlx.Env, key: jax.Array) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each heuristic's name and its cost on each instance, which is NaN if infeasible."""
    random_play = rlx.evaluate(env, "random", key, _EPISODES)
    yield "random", _get_costs(random_play)
    for name in env.named_players:
        yield name, _get_costs(rlx.evaluate(env, name, key, _EPISODES))
    if isinstance(env, TimeWindows):
        instances = list(zip(*jax.device_get(random_play.final_states[:2]), strict=True))
        for name, by_deadline in (("cheapest insertion", False), ("insertion by deadline", True)):
            yield (
                name,
                np.array([solve_by_cheapest_insertion(x, y, by_deadline) for x, y in instances]),
            )


def main(
    names: tyro.conf.Positional[tuple[str, ...]] = (),
    reward_scales: tuple[float, ...] = (1.0, 0.01, 100.0),
    total_steps: int = 2_000_000,
) -> None:
    """Print each agent's feasible rate, and its mean cost over its feasible instances.

    Args:
        names: The tasks. By default, all.
        reward_scales: The factor of the reward in each run. Each run has its own seed.
        total_steps: The length of each run. Other settings are those of the default preset.
    """

    def print_result(task: str, label: str, costs: np.ndarray) -> None:
        feasible = costs[np.isfinite(costs)]
        cost = f"{feasible.mean():.2f}" if len(feasible) else "-"
        print_row(task, label, f"{len(feasible) / len(costs):.1%}", cost)

    key = jax.random.key(1000)
    print_header("task", "agent", "feasible", "cost")
    for name, env in select_by_name(_TASKS, names).items():
        for label, costs in _iterate_heuristic_costs(env, key):
            print_result(name, label, costs)
        settings = env.preset | {"network": rlx.networks.Entities(), "total_steps": total_steps}
        for seed, scale in enumerate(reward_scales):
            ppo = rlx.PPO(env.replace(reward_scale=scale), **settings)
            policy = ppo.policy(ppo.train(jax.random.key(seed))[0])
            costs = _get_costs(rlx.evaluate(env, policy, key, _EPISODES, greedy=True))
            print_result(name, f"rlx, seed {seed}, reward × {scale:g}", costs)
