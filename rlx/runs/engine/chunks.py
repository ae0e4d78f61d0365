"""The host loop around one compiled program: dispatch chunks of updates, log and checkpoint."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

import numpy as np

from rlx.ppo.metrics import FEASIBLE_RATE
from rlx.runs.config.schema import Config
from rlx.runs.config.trials import TrialGroup, describe_failures
from rlx.runs.engine.compiled import MAX_CHUNK_UPDATES, ChunkReport, CompiledGroup
from rlx.runs.engine.devices import reduce_max_over_hosts
from rlx.runs.engine.interrupts import SignalMonitor
from rlx.runs.engine.validation import Validator
from rlx.runs.storage.arrays import Arrays
from rlx.runs.storage.metrics import MetricAccumulator, MetricRow, get_next_boundary

CHUNK_SECONDS = 0.5
"""Long enough to amortize host work and allocation, and short enough to respond to Ctrl-C."""

_ACCUMULATOR_PREFIX = "window."  # of the metric sums in a checkpoint

logger = logging.getLogger("rlx")


class ProgressEvent(NamedTuple):
    """The step count of each trial after a chunk, and the new rows of metrics."""

    steps: int
    rows: list[MetricRow]
    episode_return: float | None  # the mean over the episodes that ended in the chunk
    feasible_rate: float | None


class Snapshot(NamedTuple):
    """A checkpoint to write."""

    steps: int
    arrays: Arrays


class ChunkedTraining:
    """Trains `group` from its initial state, or from the checkpoint arrays `saved`.

    Wall time determines only the chunk boundaries and checkpoint times, never the results.
    """

    def __init__(
        self,
        compiled: CompiledGroup,
        group: TrialGroup,
        config: Config,
        saved: Arrays | None,
        warm_start: Arrays,
        validator: Validator | None,
    ) -> None:
        self._compiled, self._group, self._config, self._ppo = compiled, group, config, compiled.ppo
        self._state = compiled.init_state(saved, warm_start)
        saved, self._validator = saved or {}, validator
        if validator:
            validator.restore_schedule(saved)
        self._accumulator = MetricAccumulator(
            {
                name.removeprefix(_ACCUMULATOR_PREFIX): sums
                for name, sums in saved.items()
                if name.startswith(_ACCUMULATOR_PREFIX)
            }
        )
        self._update = int(saved["update"][0]) if saved else 0
        self._has_unsaved_imitation = not saved and bool(config.imitate)
        self.failures: dict[int, str] = {}

    def run_until(
        self, end_update: int, signals: SignalMonitor
    ) -> Iterator[ProgressEvent | Snapshot]:
        """Train until `end_update`, a signal or the failure of all trials, then take a snapshot."""
        if self._has_unsaved_imitation:
            yield self._take_snapshot()
        start_update = dispatched = self._update
        milestone_count = max(self._config.milestones, 1)
        start_time = last_save_time = time.monotonic()
        pending: deque[tuple[int, ChunkReport]] = deque()
        while dispatched < end_update:
            now = time.monotonic()
            chunk_size, should_save, signal_number = reduce_max_over_hosts(
                int(CHUNK_SECONDS * (self._update - start_update) / max(now - start_time, 1e-9)),
                now - last_save_time >= self._config.checkpoint_seconds,
                signals.received,
            )
            should_stop = signal_number or len(self.failures) == len(self._group)
            validation_update = (
                self._validator.get_next_update(dispatched) if self._validator else end_update + 1
            )
            if not should_stop:
                milestone = get_next_boundary(dispatched, self._ppo.num_updates, milestone_count)
                save_update = min(end_update, validation_update, milestone)
                count = min(max(chunk_size, 1), MAX_CHUNK_UPDATES, save_update - dispatched)
                self._state, report = self._compiled.start_updates(self._state, count)
                pending.append((count, report))
                dispatched += count
                should_save |= dispatched == save_update
            # One chunk stays in flight while the host reads the previous one, except for a save.
            while len(pending) > (0 if should_save or should_stop else 1):
                yield self._process_report(*pending.popleft(), validation_update)
            if (should_save or should_stop) and self._update > start_update:
                yield self._take_snapshot()
                last_save_time = time.monotonic()
            if should_stop:
                signals.received = signals.received or signal_number
                return

    def _process_report(
        self, count: int, report: ChunkReport, validation_update: int
    ) -> ProgressEvent:
        """Wait for a chunk of `count` updates, and convert its `report` to rows of metrics."""
        report, ppo, rows = self._compiled.copy_to_host(report), self._ppo, []
        start, end = self._update, self._update + count
        updates = start + 1 + np.arange(MAX_CHUNK_UPDATES)
        is_valid = (report.failure == 0)[:, None] | (updates < report.failure_update[:, None])
        metrics = {name: np.where(is_valid, values, 0) for name, values in report.metrics.items()}
        while self._update < end:
            boundary = get_next_boundary(self._update, ppo.num_updates, self._config.log_points)
            log_update = min(validation_update, boundary)
            columns = slice(self._update - start, min(log_update, end) - start)
            self._accumulator.add_metrics({name: x[:, columns] for name, x in metrics.items()})
            self._update = min(log_update, end)
            if self._update == log_update:
                rows += self._flush_metric_rows(is_valid[:, columns.stop - 1])
        if self._validator and end == validation_update:  # no later chunk has changed the state
            scores = self._validator.score_trials(self._compiled.copy_to_host(self._state))
            rows = [x | scores[x["lane"]] if x["update"] == end else x for x in rows]
        self._record_failures(report)
        ended = (episodes := metrics["episodes"]) > 0
        means = {
            name: float(np.average(metrics[name][ended], weights=episodes[ended]))
            for name in ("episode_return", FEASIBLE_RATE)
            if name in metrics and ended.any()
        }
        return ProgressEvent(
            end * ppo.batch_size, rows, means.get("episode_return"), means.get(FEASIBLE_RATE)
        )

    def _flush_metric_rows(self, is_valid: np.ndarray) -> list[MetricRow]:
        trial_rows = zip(self._group, self._accumulator.flush_rows(), strict=True)
        return [
            {"lane": trial.number, "seed": trial.seed}
            | ({"sweep": trial.point} if trial.point else {})
            | {"update": self._update, "steps": self._update * self._ppo.batch_size}
            | row
            for trial, row in compress(trial_rows, is_valid)
        ]

    def _record_failures(self, report: ChunkReport) -> None:
        failures = describe_failures(self._group, report.failure, report.failure_update)
        if len(failures) < len(self._group):
            for index in sorted(failures.keys() - self.failures.keys()):
                logger.warning(
                    "%s: this trial has stopped, and the others continue", failures[index]
                )
        self.failures = failures

    def _take_snapshot(self) -> Snapshot:
        arrays = (
            self._compiled.copy_to_host(self._state)
            | {_ACCUMULATOR_PREFIX + name: sums for name, sums in self._accumulator.sums.items()}
            | (self._validator.get_schedule_arrays() if self._validator else {})
        )
        # A failure freezes the parameters, so the step count is that of the last valid update.
        update = int(arrays["fault_update"].max()) - 1 if arrays["fault"].all() else self._update
        return Snapshot(update * self._ppo.batch_size, arrays)
