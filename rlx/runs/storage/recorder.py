"""Writes the metrics and the checkpoints of one group of trials."""

import importlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from rlx.runs.config.schema import Config
from rlx.runs.config.trials import TrialGroup
from rlx.runs.storage.arrays import Arrays
from rlx.runs.storage.checkpoints import CheckpointStore, make_checkpointer
from rlx.runs.storage.metrics import (
    MetricRow,
    MetricsWriter,
    RowCallback,
    find_best_validation,
    get_next_boundary,
    make_tensorboard_callback,
    read_metrics,
)


class Recorder(ExitStack):
    """Rolls the run back to `steps`, then appends rows and saves checkpoints in the background."""

    def __init__(
        self,
        run_directory: Path,
        checkpoints: CheckpointStore,
        config: Config,
        group: TrialGroup,
        steps: int,
        callback: RowCallback | None,
    ) -> None:
        super().__init__()
        self._checkpoints, self._ppo = checkpoints, group[0].ppo
        self._milestone_count = max(config.milestones, 1)  # the final checkpoint is permanent
        checkpoints.archive_later_checkpoints(steps)
        trial_numbers = {trial.number for trial in group}
        self._metrics = MetricsWriter(run_directory, trial_numbers, steps)
        self._best: dict[int, MetricRow] = {}  # each trial's best validation
        self._update_best([x for x in read_metrics(run_directory) if x["lane"] in trial_numbers])
        self._callbacks = [callback] if callback else []
        if config.tensorboard:
            self._callbacks.append(make_tensorboard_callback(run_directory, steps, self))
        self._executor = self.enter_context(ThreadPoolExecutor(1))
        self._pending: Future[None] = self._executor.submit(_import_slow_libraries)
        self._has_saved = False
        self.callback(lambda: self._pending.result())

    def write_rows(self, rows: Sequence[MetricRow]) -> None:
        """Log `rows`. If a background save has failed, raise its error."""
        if self._pending.done():
            self._pending.result()
        if rows:
            self._metrics.append_rows(rows)
            self._update_best(rows)
        for callback in self._callbacks:
            for row in rows:
                callback(row)

    def save_checkpoint(self, steps: int, arrays: Arrays) -> None:
        """Start to save `arrays`, after the previous save, so that at most one is queued."""
        if self._has_saved:
            self._pending.result()
        best_steps = {row["steps"] for row in self._best.values()}
        self._pending = self._executor.submit(self._write_checkpoint, steps, arrays, best_steps)
        self._has_saved = True

    def _update_best(self, rows: Sequence[MetricRow]) -> None:
        for row in rows:
            if best := find_best_validation([row, self._best.get(row["lane"], row)]):
                self._best[row["lane"]] = best

    def _write_checkpoint(self, steps: int, arrays: Arrays, best_steps: set[int]) -> None:
        existing = self._checkpoints.list_steps()
        # At step 0, save only a state that has not failed: the result of imitation.
        if steps > max(existing, default=-1) and (steps or not arrays["fault"].all()):
            self._metrics.sync_file()
            self._checkpoints.save_checkpoint(
                steps,
                arrays,
                keep=best_steps.union(filter(self._is_permanent, existing)),
                milestone=self._is_milestone(steps),
                total_steps=self._ppo.total_steps,
            )

    def _is_permanent(self, steps: int) -> bool:
        """Return whether checkpoint `steps` is or was a milestone, or does not record that."""
        with suppress(ValueError):
            record = self._checkpoints.read_record(steps)
            return self._is_milestone(steps) or record.get("milestone", True)
        return True

    def _is_milestone(self, steps: int) -> bool:
        update, num_updates = steps // self._ppo.batch_size, self._ppo.num_updates
        return 0 < update == get_next_boundary(update - 1, num_updates, self._milestone_count)


def _import_slow_libraries() -> None:
    """Import orbax and matplotlib, which takes a second, while the device trains."""
    make_checkpointer()
    importlib.import_module("matplotlib.figure")
