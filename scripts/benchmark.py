"""Run a benchmark. `python scripts/benchmark.py [NAME] --help` lists its arguments."""

import importlib
import sys

import tyro

# Only the selected module is imported, because several benchmarks need optional dependencies.
MODULES = {
    "throughput": "training.throughput",
    "phases": "training.phases",
    "ablations": "training.ablations",
    "resets": "training.resets",
    "options": "training.options",
    "presets": "training.presets",
    "score": "time_to_score.score",
    "tuning": "time_to_score.tuning",
    "defaults": "defaults.scores",
    "defaults-speed": "defaults.speed",
    "feasibility": "constraints.feasibility",
    "cost-limits": "constraints.cost_limits",
    "inventory": "constraints.inventory",
    "solve": "solving.shops",
    "solve-methods": "solving.methods",
    "replanning": "solving.replanning",
    "commands": "features.commands",
    "walk": "features.round_trip",
    "bridge": "features.host_adapter",
    "adapters": "features.adapters",
    "features": "features.costs",
    "scaling": "features.scaling",
    "accelerator": "accelerator",
}

if __name__ == "__main__":
    args = sys.argv[1:]
    name = args.pop(0) if args and args[0] in MODULES else "throughput"
    tyro.cli(importlib.import_module(f"benchmarks.{MODULES[name]}").main, args=args)
