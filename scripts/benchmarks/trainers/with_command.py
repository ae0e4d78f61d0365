"""The trainer for `rlx train`, timed between two checkpoints so that logging is included."""

import dataclasses
import tempfile
from pathlib import Path

import tomli_w

import rlx
from benchmarks.processes import get_checkpoint_times
from benchmarks.workloads import Trainer, Workload
from rlx import cli


def make_trainer(workload: Workload) -> Trainer:
    """Return a trainer that compiles in its first call, so that the command can configure JAX."""
    fields = dataclasses.fields(rlx.ppo.Settings)
    config = {
        # The defaults override the preset.
        **{field.name: "None" if field.default is None else field.default for field in fields},
        **workload.settings,
        **{name: getattr(workload, name) for name in ("env", "env_args", "seeds")},
        "network": "mlp",
        "network_args": {"hidden": workload.hidden, "activation": workload.activation},
        "optimizer": "adam",
        "total_steps": 3 * workload.total_steps,
        "milestones": 3,  # the last is excluded: it is written faster, on idle cores
    }

    def measure_rate(seed: int) -> float:
        with tempfile.TemporaryDirectory() as directory:
            config_path, run_directory = Path(directory, "config.toml"), Path(directory, "run")
            config_path.write_text(tomli_w.dumps(config | {"seed": seed}), encoding="utf-8")
            args = ["train", "--config", str(config_path), "--out", str(run_directory), "--quiet"]
            if exit_code := cli.main(args):
                raise RuntimeError(f"`rlx train {workload.env}` failed with exit code {exit_code}")
            first_time, second_time, _ = get_checkpoint_times(run_directory).values()
        return workload.seeds * workload.total_steps / (second_time - first_time)

    return measure_rate
