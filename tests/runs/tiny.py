"""Helpers for the tests of run directories."""

import os
import subprocess
import sys
from pathlib import Path

from rlx.registry import load_object
from rlx.runs.storage.checkpoints import CheckpointStore

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ROOT / "tests/runs/corridor.py"
ENV = f"{SOURCE}:Corridor"
BATCH_SIZE = 32  # steps in one update

Corridor, Linear, TRAP = (
    load_object(f"{SOURCE}:{name}") for name in ("Corridor", "Linear", "TRAP")
)


def read_final_arrays(run):
    """Return the arrays of the newest checkpoint of `run`."""
    return next(CheckpointStore(Path(run) / "checkpoints").iterate_newest_first())[1]


def assert_same_run(run, other):
    """Assert that `run` and `other` have bitwise identical final states and metrics."""
    arrays, expected = read_final_arrays(run), read_final_arrays(other)
    assert {k: x.tobytes() for k, x in arrays.items()} == {
        k: x.tobytes() for k, x in expected.items()
    }
    assert Path(run, "metrics.jsonl").read_bytes() == Path(other, "metrics.jsonl").read_bytes()


def run_python(*args, **options):
    """Run Python with `args` in a child process, in the repository root."""
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600, **options)


def edit_config(run, old, new):
    """Replace `old` by `new` in the config.toml of `run`."""
    config = Path(run, "config.toml")
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


def read_files(run):
    """Return the bytes of each file in the directory `run`, by relative path."""
    files = filter(Path.is_file, Path(run).rglob("*"))
    return {str(file.relative_to(run)): file.read_bytes() for file in files}


def make_child_env(device_count=None):
    """Return the environment variables for a child with `device_count` CPU devices, if given."""
    variables = {k: x for k, x in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    flags = [x for x in variables.get("XLA_FLAGS", "").split() if "device_count" not in x]
    count = {"JAX_NUM_CPU_DEVICES": str(device_count)} if device_count else {}
    return variables | {"XLA_FLAGS": " ".join(flags)} | count
