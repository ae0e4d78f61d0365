"""Compare the default preset, its ablations and the tuner at equal steps.

A score is the mean return of the final policy over sampled episodes. It is normalized from random
play (0) to the best mean over seeds of any recorded method (1).
"""

import json
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import jax
import tyro

import rlx
from benchmarks.processes import TEXTBOOK_CONFIG, run_command
from benchmarks.records import load_or_compute
from benchmarks.selection import select_by_name
from benchmarks.tasks.without_presets import FACTORY, LONG_TASKS, TASKS, Task
from benchmarks.time_to_score.configs import EVALUATION_EPISODES
from experiments.tables import print_table
from rlx.runs.config.schema import read_toml

Record = dict[str, Any]

CHANGES: dict[str, dict[str, Any]] = {
    "default": {},
    "textbook": {"config": TEXTBOOK_CONFIG},
    "no-kl-limit": {"kl_limit": 1e9},
    "no-entropy-floor": {"entropy_floor": 0.0},
    "no-centering": {"center_values": False},
    "no-weight-decay": {"optimizer": "muon"},
    "adam": {"optimizer": "adam"},
}
"""The changes to the default preset, by method. "textbook" has the defaults of `rlx.PPO`."""
METHODS = (*CHANGES, "textbook-equal-time", "preset", "tuned")


def compute_score(env: rlx.Env, agent: rlx.Policy | str) -> float:
    """Return the mean return of `agent`, on episodes that no trainer or tuner has seen."""
    return float(rlx.evaluate(env, agent, jax.random.key(1000), EVALUATION_EPISODES).returns.mean())


def get_options(task: Task) -> dict[str, Any]:
    """Return the config keys that a user would set for `task`."""
    network = {} if task.network == "mlp" else {"network": task.network}
    return {
        "env": FACTORY,
        "env_args": {"source": task.env},
        "total_steps": task.total_steps,
    } | network


def format_flags(options: Mapping[str, Any]) -> list[str]:
    """Return the arguments of `rlx train` or `rlx tune` for the config keys `options`."""
    flags = [options["env"], *(f"--env-arg={key}={x}" for key, x in options["env_args"].items())]
    for key in sorted(options.keys() - {"env", "env_args"}):
        name, value = key.replace("_", "-"), options[key]
        flags.append(
            f"--{'' if value else 'no-'}{name}" if type(value) is bool else f"--{name}={value}"
        )
    return flags


def _train_seeds(options: Mapping[str, Any], seeds: int) -> Record:
    with tempfile.TemporaryDirectory() as directory:
        run = rlx.runs.train(out=directory, seeds=seeds, milestones=0, quiet=True, **options)
        return {"scores": [compute_score(run.env, run.policy(index)) for index in range(seeds)]}


def _train_for_equal_time(task: Task, seeds: int) -> Record:
    """Train the textbook settings for the steps that fit in the cold time of the default preset."""
    textbook = get_options(task) | CHANGES["textbook"]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory)
        command = ["train", *format_flags(get_options(task)), f"--out={path / 'default'}"]
        seconds, _ = run_command(command, path / "cache")
        # Its settings are constant, so a run that is stopped equals a shorter run.
        flags = format_flags(textbook | {"total_steps": 10**9})
        run_command(["train", *flags, f"--out={path / 'textbook'}"], path / "empty", seconds)
        steps = max(rlx.runs.load(path / "textbook").checkpoints(0), default=task.total_steps)
    return _train_seeds(textbook | {"total_steps": steps}, seeds) | {"steps": steps}


def _tune_and_train(task: Task, seeds: int, seconds: float, directory: Path) -> Record:
    """Run `rlx tune` from a cold start in `directory`, and train further seeds with its result."""
    with tempfile.TemporaryDirectory() as cache:
        flags = *format_flags(get_options(task)), f"--seconds={seconds}", f"--out={directory}"
        elapsed, _ = run_command(["tune", *flags], Path(cache))
    run = rlx.runs.load(directory)
    scores = [compute_score(run.env, run.policy())]
    if seeds > 1:
        scores += _train_seeds({"config": directory / "config.toml", "seed": 1}, seeds - 1)[
            "scores"
        ]
    return {"scores": scores, "seconds": elapsed, "config": read_toml(directory / "config.toml")}


def _measure_method(task: Task, method: str, seeds: int, seconds: float, path: Path) -> Record:
    if method == "tuned":
        return _tune_and_train(task, seeds, seconds, path.with_suffix("").resolve())
    if method == "textbook-equal-time":
        return _train_for_equal_time(task, seeds)
    if method == "preset":
        return _train_seeds({"env": task.env, "total_steps": task.total_steps}, seeds)
    return _train_seeds(get_options(task) | CHANGES[method], seeds)


def _print_report(tasks: Mapping[str, Task], record: Path) -> None:
    results = {
        name: {x.stem: json.loads(x.read_text()) for x in (record / name).glob("*.json")}
        for name in tasks
    }
    methods = [x for x in METHODS if any(x in row for row in results.values())]
    rows, columns = [], dict[str, list[float]]()
    for name, row in results.items():
        means = {method: fmean(x["scores"]) for method, x in row.items()}
        low = means.pop("random")
        high = max(score for method, score in means.items() if "equal-time" not in method)
        normalized = {method: (score - low) / (high - low) for method, score in means.items()}
        cells = [f"{means[x]:.4g} ({normalized[x]:.2f})" if x in means else "" for x in methods]
        seconds = f"{row['tuned']['seconds']:.0f}" if "tuned" in row else ""
        rows.append([name, f"{low:.4g}", *cells, seconds])
        for method, score in normalized.items():
            columns.setdefault(method, []).append(score)
    means_row = [f"{fmean(columns[x]):.2f}" * (len(columns[x]) == len(tasks)) for x in methods]
    print_table(["task", "random", *methods, "tuning s"], [*rows, ["mean", "", *means_row, ""]])


def main(
    names: tyro.conf.Positional[tuple[str, ...]] = (),
    methods: tuple[str, ...] = ("textbook", "default"),
    seeds: int = 3,
    seconds: float = 300.0,
    record: Path = Path("runs/defaults"),
) -> None:
    """Measure `methods`, and print all recorded scores of the tasks.

    Args:
        names: The tasks. By default, the held-out ones.
        methods: Any of default, textbook, textbook-equal-time, tuned, preset, and the ablations
            no-kl-limit, no-entropy-floor, no-centering, no-weight-decay and adam.
        seeds: The number of seeds of each method.
        seconds: The time limit of `rlx tune`.
        record: A directory that caches each result. Cached measurements are not repeated.
    """
    held_out = [name for name, task in TASKS.items() if task.held_out]
    tasks = select_by_name(TASKS | LONG_TASKS, names or held_out)
    for name, task in tasks.items():
        load_or_compute(
            record / name / "random.json",
            lambda task=task: {"scores": [compute_score(rlx.make(task.env), "random")]},  # type: ignore[misc]
        )
        for method in select_by_name(dict.fromkeys(METHODS), methods):
            path = record / name / f"{method}.json"
            load_or_compute(path, partial(_measure_method, task, method, seeds, seconds, path))
    _print_report(tasks, record)
