"""Reproduce the table and curves of Huang and Ontañón's masking paper (arXiv 2006.14171).

    python scripts/reproduce_masking.py --quick
    python scripts/reproduce_masking.py
    python scripts/reproduce_masking.py --preset paper --maps 4

After an interruption, the same command resumes. Each pair of map and masking regime has one run
directory, whose seeds and penalties share a compiled program.
"""

import json
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

import jax

import rlx
from papers import masking_published as published
from papers import masking_report as report
from papers.masking_measures import COUNTERS, compute_measures
from rlx.masking import Regime
from rlx_envs.mining import CellNetwork

REGIMES = {
    "masked": "masking",
    "naive": "naive masking",
    "none": "penalty",
    "off-policy": "off-policy",
}
# Overrides of Mining's preset. Half the epochs raise t_solve slightly and train much faster.
FAST_OVERRIDES: dict[str, Any] = {"num_epochs": 2, "network_args": {"max_units": 8}}
# Overrides of the paper's settings: a network that reads only the units, and a fifth of the epochs.
CELLS_OVERRIDES: dict[str, Any] = {
    "network": CellNetwork(),
    "normalize_obs": False,
    "num_envs": 16,
    "rollout_length": 64,
    "num_minibatches": 4,
    "num_epochs": 2,
    "learning_rate": 2e-3,
    "value_clip": None,
}
UNMASKED_LABELS = {"masked": "mask removed", "off-policy": "off-policy, mask removed"}


@dataclass(frozen=True)
class Study:
    """Train every strategy on every map, and print the results beside the published ones."""

    preset: Literal["cells", "fast", "paper"] = "cells"
    """The network: small with per-cell weights, Mining's with shared weights, or the paper's."""
    maps: tuple[Literal[4, 10, 16, 24], ...] = (4, 10, 16, 24)
    """The sizes of the maps."""
    regimes: tuple[Regime, ...] = get_args(Regime)
    """The masking regimes to train; "none" gives the four penalties."""
    seeds: int = 4
    """The number of seeds for each strategy."""
    steps: int = published.STEPS
    """The number of environment steps for each seed."""
    num_envs: int | None = None
    """The number of environments, at a constant batch size. A GPU is slow with only one."""
    quick: bool = False
    """Run for a few minutes: the two smallest maps, 2 seeds and 50,000 steps."""
    out: Path = Path("runs/masking")
    """The parent directory. Each combination of preset, seeds, steps and num_envs has its own."""

    @property
    def output_directory(self) -> Path:
        """The subdirectory of `out` for these options."""
        suffix = f"-{self.num_envs}-envs" if self.num_envs else ""
        return self.out / f"{self.preset}-{self.seeds}-seeds-{self.steps}-steps{suffix}"


def train_or_resume(study: Study, size: int, regime: str, path: Path) -> rlx.runs.Run:
    """Train a new run in `path`, or resume the run that `path` contains."""
    if (path / "config.toml").exists():
        return rlx.runs.resume(path)
    name = f"Mining-{size}x{size}"
    settings: Any = {
        "cells": published.get_settings(size) | CELLS_OVERRIDES,
        "fast": rlx.make(name, masks="paper").preset | FAST_OVERRIDES,
        "paper": published.get_settings(size),
    }[study.preset]
    settings["total_steps"] = study.steps
    if study.num_envs is not None:
        batch_size = settings["num_envs"] * settings["rollout_length"]
        if study.num_envs < 1 or batch_size % study.num_envs:
            raise ValueError(
                f"--num-envs must divide the batch size {batch_size}, got {study.num_envs}"
            )
        settings |= {"num_envs": study.num_envs, "rollout_length": batch_size // study.num_envs}
    return rlx.runs.train(
        name,
        path,
        env_args={"masks": "paper", "packed": study.preset != "paper"},
        masking=regime,
        sweep={"penalty": published.PENALTIES} if regime == "none" else {},
        seeds=study.seeds,
        log_points=500,
        milestones=0,
        **settings,
    )


def measure_strategies(run: rlx.runs.Run, regime: str) -> dict[str, report.SeedMeasures]:
    """Return the per-seed measures of each strategy that the finished `run` covers."""
    strategies: dict[str, report.SeedMeasures] = {}
    rows = run.metrics()
    for lane in run.lanes:
        name = REGIMES[regime] + (f" {0 - lane.point['penalty']:g}" if lane.point else "")
        strategies.setdefault(name, []).append(
            compute_measures([row for row in rows if row["lane"] == lane.number])
        )
    if regime in UNMASKED_LABELS:
        strategies[UNMASKED_LABELS[regime]] = [
            {"return": lane["mean_return"]}
            | {label: lane["counters"][name] for label, name in COUNTERS.items()}
            for lane in rlx.runs.evaluate(run, use_mask=False)["lanes"]
        ]
    return strategies


def load_or_compute_result(study: Study, size: int, regime: str) -> dict[str, Any]:
    """Return one run's measures and device kind, cached in a JSON file next to its directory."""
    path = study.output_directory / f"{size}x{size}-{regime}"
    result_path, temporary_path = path.with_suffix(".json"), path.with_suffix(".partial")
    if not result_path.exists():
        strategies = measure_strategies(train_or_resume(study, size, regime, path), regime)
        temporary_path.write_text(
            json.dumps({"strategies": strategies, "device": jax.devices()[0].device_kind})
        )
        temporary_path.replace(result_path)
    return json.loads(result_path.read_text())


def main(study: Study) -> None:
    """Train the unfinished runs of `study`, then write its table and curves."""
    start_time, maps = time.monotonic(), sorted(set(study.maps))
    if not (maps and study.regimes):
        raise ValueError("--maps and --regimes each need at least one value")
    if study.quick:
        study, maps = replace(study, seeds=2, steps=50_000), maps[:2]
    results: report.Results = {size: {} for size in maps}
    devices = set()
    for size in maps:
        for regime in study.regimes:
            result = load_or_compute_result(study, size, regime)
            results[size] |= result["strategies"]
            devices.add(result["device"])
    table = report.format_table(results)
    (study.output_directory / "table.md").write_text(table)
    report.draw_curves(results, study.output_directory / "curves.png")
    print(f"\n{table}\nMeans of {study.seeds} seeds, with the published values in parentheses.")
    print(f"The {study.preset} preset, trained on {' and '.join(sorted(devices))}.")
    print(f"This command took {time.monotonic() - start_time:.0f} s.")
    print(f"Wrote table.md and curves.png in {study.output_directory}")
