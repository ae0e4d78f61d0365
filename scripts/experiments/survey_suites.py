"""Produce the tables of docs/results/suites.md.

    python scripts/survey_suites.py survey --jobs 4    # check and briefly train every environment
    python scripts/survey_suites.py learn              # compare trained presets with random play

Both commands append each result to a file, and skip the environments that it already has.
"""

import json
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any, cast

import jax

import rlx
from experiments.tables import print_table

Row = dict[str, Any]

SKIP_REASONS = {
    "gymnax:MNISTBandit-bsuite": "downloads MNIST",
    "jumanji:Sokoban-v0": "its default generator downloads levels",
}
SMOKE_TEST_SETTINGS: dict[str, Any] = {
    "network": rlx.networks.MLP((16,)),
    "num_envs": 8,
    "rollout_length": 32,
    "num_epochs": 1,
    "num_minibatches": 2,
    "total_steps": 3 * 8 * 32,
}
TRAINED_ENVS = ("jumanji:Snake-v1",)


def _collect_rows(
    compute_row: Callable[[str], Row], names: Sequence[str], results_path: Path, jobs: int
) -> list[Row]:
    """Return the row for each of `names`, computing those that `results_path` lacks."""
    lines = results_path.read_text().splitlines() if results_path.exists() else []
    rows = {row["name"]: row for row in map(json.loads, lines)}
    results_path.parent.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as executor:
        pending = {executor.submit(compute_row, name): name for name in names if name not in rows}
        for future in as_completed(pending):
            name = pending[future]
            rows[name] = {"name": name, **future.result()}
            with results_path.open("a") as file:
                print(json.dumps(rows[name]), file=file)
    return [rows[name] for name in names]


def _describe_action_space(env: rlx.Env) -> str:
    space = env.action_space
    if isinstance(space, rlx.spaces.Box):
        return f"Box {'×'.join(map(str, space.shape))}"
    sizes = cast(rlx.spaces.Heads, space).sizes
    if len(sizes) > 2 and len(set(sizes)) == 1 and isinstance(space, rlx.spaces.MultiDiscrete):
        return f"MultiDiscrete, {len(sizes)} heads of {sizes[0]}"
    return f"{type(space).__name__} {'×'.join(map(str, sizes))}"


def _run_smoke_test(name: str) -> Row:
    if name in SKIP_REASONS:
        return {"result": f"skipped: {SKIP_REASONS[name]}"}
    jax.clear_caches()
    try:
        env = rlx.make(name)
    except ValueError as error:
        return {"result": f"rejected: {error}"}
    row = {
        "actions": _describe_action_space(env)
        + f", {env.num_players} players" * (env.num_players > 1)
    }
    try:
        try:
            report = rlx.check(env, episodes=8)
        except rlx.CheckError as check_error:
            report = check_error.report
        findings: list[str] = [finding.kind for finding in report.errors]
        findings += [f"warns of {finding.kind}" for finding in report.warnings]
        row["check"] = ", ".join(findings) or "passes"
        _, metrics = rlx.PPO(env, **env.preset | SMOKE_TEST_SETTINGS).train(jax.random.key(0))
    except Exception as error:  # A failure in one environment must not stop the survey.
        return row | {"result": f"fails: {type(error).__name__}: {str(error).splitlines()[0]}"}
    return row | {"result": f"trains, {int(metrics['illegal_actions'].sum())} illegal"}


def survey_environments(
    names: tuple[str, ...] = (), out: Path = Path("runs/survey.jsonl"), jobs: int = 1
) -> None:
    """Run the checker and three small updates on every environment of the three JAX suites.

    Args:
        names: The environments; all of them by default.
        out: The JSON Lines file that caches the results.
        jobs: The number of worker processes.
    """
    # Compilation dominates the run time, and these flags halve it in the worker processes.
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    )
    suites = ("gymnax", "pgx", "jumanji")
    env_names = names or [name for suite in suites for name in rlx.adapters.suite_names(suite)]
    rows = [
        [f"`{row['name']}`", row.get("actions", ""), row.get("check", ""), row["result"]]
        for row in _collect_rows(_run_smoke_test, env_names, out, jobs)
    ]
    print_table(["environment", "actions", "`rlx check`", "three updates"], rows)


def _train_preset(seeds: int, episodes: int, name: str) -> Row:
    env = rlx.make(name)
    ppo = rlx.PPO(env, **env.preset)

    def compute_mean_return(player: rlx.Policy | rlx.RandomPolicy) -> float:
        return float(rlx.evaluate(env, player, jax.random.key(1000), episodes).returns.mean())

    runs = [ppo.train(jax.random.key(seed)) for seed in range(seeds)]
    return {
        "steps": ppo.total_steps,
        "random": compute_mean_return(rlx.RandomPolicy(env.action_space)),
        "trained": [compute_mean_return(ppo.policy(state)) for state, _ in runs],
        "illegal": sum(int(metrics["illegal_actions"].sum()) for _, metrics in runs),
    }


def train_presets(
    names: tuple[str, ...] = TRAINED_ENVS,
    seeds: int = 1,
    episodes: int = 500,
    out: Path = Path("runs/learn.jsonl"),
    jobs: int = 1,
) -> None:
    """Train with each environment's preset, and compare the sampling policy with random play.

    Args:
        names: The environments.
        seeds: The number of runs for each environment, starting at seed 0.
        episodes: The number of evaluation episodes.
        out: The JSON Lines file that caches the results.
        jobs: The number of worker processes.
    """
    rows = [
        [
            f"`{row['name']}`",
            f"{row['steps']:,}",
            f"{row['random']:,.5g}",
            " / ".join(f"{score:,.5g}" for score in row["trained"]),
            row["illegal"],
        ]
        for row in _collect_rows(partial(_train_preset, seeds, episodes), names, out, jobs)
    ]
    print_table(["environment", "steps", "random legal", "trained", "illegal"], rows)
