"""The options with which `eval`, `play` and `export` select a run and its trials."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

import rlx
from rlx.cli.arguments import KeyValuePairs, parse_pairs


@dataclass
class PolicySelection:
    """The run, and which of its policies to use."""

    dir: Positional[Path]
    """The run directory."""
    lane: int | None = None
    """The index of a trial, as in the run's summary table and metrics."""
    where: KeyValuePairs = ()
    """Select the trials with this seed or swept value, such as seed=3 or gamma=0.9."""
    checkpoint: int | None = None
    """The step count of a checkpoint. By default the best in validation, or else the newest."""
    env_arg: KeyValuePairs = ()
    """An argument of the environment, which overrides the value used in training."""

    def load_trials(self) -> tuple["rlx.runs.Run", list[int]]:
        """Return the run and the indices of the selected trials."""
        run = rlx.runs.load(self.dir, **parse_pairs(self.env_arg))
        point: dict[str, Any] = {  # "none" can be a string value, as in masking=none
            key: "none" if value is None and "none" in run.config.sweep.get(key, ()) else value
            for key, value in parse_pairs(self.where).items()
        }
        indices = run.find(point.pop("seed", None), point)
        if self.lane is not None and self.lane not in indices:
            raise ValueError(f"--lane {self.lane} is not among the selected trials {indices[:20]}")
        return run, indices if self.lane is None else [self.lane]

    def load_best_trial(self, quiet: bool = False) -> tuple["rlx.runs.Run", int]:
        """Return the run and the index of the best selected trial, as `Run.best` defines it."""
        run, indices = self.load_trials()
        best_index = run.best(indices) if len(indices) > 1 else indices[0]
        if len(indices) > 1 and not quiet:
            print(f"Using trial {best_index} ({run.lanes[best_index]}), the best of {len(indices)}")
        return run, best_index
