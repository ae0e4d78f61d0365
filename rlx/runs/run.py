"""Reading a run directory: its trials, metrics, checkpoints and policies."""

import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, reduce
from itertools import groupby
from pathlib import Path
from typing import Any

import jax

from rlx.env import Env
from rlx.errors import require_integer
from rlx.policy.policy import Policy
from rlx.runs.config.instances import enable_strict_instance
from rlx.runs.config.schema import Config, from_toml_value
from rlx.runs.config.trials import Trial, TrialGroup, describe_failures, make_trials
from rlx.runs.scoring.head_to_head import is_stronger
from rlx.runs.storage import run_directory
from rlx.runs.storage.arrays import Arrays, check_trial_count, restore_policy
from rlx.runs.storage.checkpoints import CheckpointRecord
from rlx.runs.storage.config_compatibility import check_config_edits
from rlx.runs.storage.manifest import read_manifest
from rlx.runs.storage.metrics import (
    METRICS_FILE,
    VALIDATION_RETURN,
    MetricRow,
    find_best_validation,
    get_sort_key,
    group_by_trial,
    read_metrics,
)
from rlx.runs.storage.migration.directories import infer_trial_groups

_NO_CHECKPOINT, _FAILED, _VALID = range(3)  # the status of a trial, in increasing preference

logger = logging.getLogger("rlx")


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The result of `train`, `resume` and `load`. A `lane` argument is a trial's index, from 0.

    Attributes:
        path: The run directory.
        config: The resolved config.
        groups: The trials, grouped by the compiled program that trains them.
        env_args: The arguments of the environment that `load` has overridden.
    """

    path: Path
    config: Config
    groups: list[TrialGroup]
    env_args: dict[str, Any] = field(default_factory=dict)
    _rows_cache: dict[Any, dict[int, list[MetricRow]]] = field(default_factory=dict, init=False)
    _winner_cache: dict[Any, int] = field(default_factory=dict, init=False)
    _checkpoint_cache: dict[Any, tuple[Arrays, CheckpointRecord]] = field(
        default_factory=dict, init=False
    )

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Run of {self.config.env} in {self.path}>"

    @cached_property
    def lanes(self) -> list[Trial]:
        """All trials, each with its `number`, `seed`, swept values `point` and trainer `ppo`."""
        return sorted((trial for group in self.groups for trial in group), key=lambda x: x.number)

    @property
    def env(self) -> Env:
        """The environment of the first trial."""
        return self.groups[0][0].ppo.env

    def find(self, seed: int | None = None, point: Mapping[str, Any] | None = None) -> list[int]:
        """Return the indices of the matching trials, or raise ValueError if there are none.

        Args:
            seed: The seed. By default, any.
            point: Swept values by key, such as `{"gamma": 0.9}`. Other keys may have any value.
        """
        expected = from_toml_value(point or {})
        indices = [
            trial.number
            for trial in self.lanes
            if seed in (None, trial.seed)
            and all(key in trial.point and trial.point[key] == expected[key] for key in expected)
        ]
        if not indices:
            seeds = f"{self.config.seed} to {self.config.seed + self.config.seeds - 1}"
            sweep = f" and the sweep {self.config.sweep}" if self.config.sweep else ""
            raise ValueError(f"no trial matches: the run has seeds {seeds}{sweep}")
        return indices

    def best(self, lanes: Sequence[int] | None = None) -> int:
        """Return the index of the best trial.

        Trials are ranked by validation return, or else by final training return, or in a game by
        head-to-head matches. Failed trials rank below the others, and those without a checkpoint
        rank last.

        Args:
            lanes: The indices of the candidates. By default, all trials.
        """
        return self.find_best_trials([lanes or range(self.config.num_trials)])[0]

    def find_best_trials(self, candidate_sets: Sequence[Collection[int]]) -> list[int]:
        """Return `best(candidates)` for each of `candidate_sets`, and read the metrics once."""
        rows, manifest = self._read_trial_rows(), read_manifest(self.path)
        failed = set(manifest.failed if manifest else ())

        @cache
        def get_status(index: int) -> int:
            group, position = self._locate_trial(index)
            try:
                error_code = self._read_checkpoint(group, None)[0]["fault"][position]
            except (FileNotFoundError, ValueError):
                return _NO_CHECKPOINT
            return _FAILED if error_code or index in failed else _VALID

        def select_winner(indices: Sequence[int], sort_key: Callable[[int], Any]) -> int:
            if len(indices) == 1:
                return indices[0]
            status = max(map(get_status, indices))
            candidates = [index for index in indices if get_status(index) == status]
            if status != _NO_CHECKPOINT and self.env.num_players > 1:
                return reduce(self._select_stronger, candidates)
            return max(candidates, key=sort_key)

        def select_best(indices: Collection[int]) -> int:
            for index in indices:
                self._locate_trial(index)  # validates the index
            # Select within each sweep point first, so that the winner is in the summary table.
            points = groupby(sorted(indices), lambda index: index // self.config.seeds)
            winners = [
                select_winner(list(seeds), lambda index: get_sort_key(rows.get(index, [])))
                for _, seeds in points
            ]
            return select_winner(winners, lambda index: get_sort_key(rows.get(index, []))[1:])

        return list(map(select_best, candidate_sets))

    def metrics(self) -> list[MetricRow]:
        """Return the rows of metrics.jsonl."""
        return read_metrics(self.path)

    def checkpoints(self, lane: int | None = None) -> list[int]:
        """Return the step counts of a trial's checkpoints, in increasing order.

        Args:
            lane: The index of the trial. By default, `best()`.
        """
        if lane is None:
            lane = self.best() if self.groups[1:] else 0  # a group's trials are saved together
        return run_directory.open_checkpoint_store(
            self.path, self._locate_trial(lane)[0]
        ).list_steps()

    def policy(self, lane: int | None = None, checkpoint: int | None = None) -> Policy:
        """Return the policy of a trial.

        Args:
            lane: The index of the trial. By default, `best()`.
            checkpoint: The step count of a checkpoint. By default the best one in validation, or
                else the newest valid one.
        """
        group, position = self._locate_trial(lane := self.best() if lane is None else lane)
        if checkpoint is None and (validated := self.validated(lane)):
            checkpoint = validated[1]
        trial = self.groups[group][position]
        arrays, record = self._read_checkpoint(group, checkpoint)
        failure = arrays["fault"][[position]], arrays["fault_update"][[position]]
        for message in describe_failures([trial], *failure).values():
            logger.warning("%s: using its last valid parameters", message)
        # The shaping schedule depends on `total_steps`, which may have been raised since.
        ppo = trial.ppo.replace(total_steps=record.get("total_steps", trial.ppo.total_steps))
        return restore_policy(ppo, arrays, position)

    def validated(self, lane: int) -> tuple[float, int] | None:
        """Return the return and the step count of trial `lane`'s best validation, or None."""
        if not self.config.has_validation:
            return None
        row = find_best_validation(self._read_trial_rows().get(lane, []), self.checkpoints(lane))
        return None if row is None else (row[VALIDATION_RETURN], row["steps"])

    def get_default_checkpoint(self, lane: int) -> int:
        """Return the step count of trial `lane`'s best checkpoint in validation, or its newest."""
        return int((self.validated(lane) or self.checkpoints(lane))[-1])

    def _read_trial_rows(self) -> dict[int, list[MetricRow]]:
        """Return the metrics of each trial, cached until metrics.jsonl changes."""
        file = self.path / METRICS_FILE
        version = file.exists() and (file.stat().st_mtime_ns, file.stat().st_size)
        if version not in self._rows_cache:
            self._rows_cache.clear()
            self._rows_cache[version] = group_by_trial(self.metrics() if version else [])
        return self._rows_cache[version]

    def _select_stronger(self, first: int, second: int) -> int:
        """Return the index of the trial that wins a match, or `first` after a tie."""
        key = tuple((index, self.checkpoints(index)[-1]) for index in (first, second))
        if key not in self._winner_cache:
            run = self._run_without_overrides
            agents = [(run.lanes[index], run.policy(index)) for index in (first, second)]
            self._winner_cache[key] = second if is_stronger(*reversed(agents)) else first
        return self._winner_cache[key]

    @cached_property
    def _run_without_overrides(self) -> "Run":
        """This run without `env_args`, which must not change which trial is best."""
        if not self.env_args:
            return self
        trials = make_trials(self.config)
        groups = [[trials[trial.number] for trial in group] for group in self.groups]
        return Run(self.path, self.config, groups)

    def _locate_trial(self, index: int) -> tuple[int, int]:
        """Return the group of trial `index`, and its position in that group."""
        return self._trial_locations[require_integer("lane", index, 0, self.config.num_trials - 1)]

    @cached_property
    def _trial_locations(self) -> dict[int, tuple[int, int]]:
        return {
            trial.number: (group, position)
            for group, trials in enumerate(self.groups)
            for position, trial in enumerate(trials)
        }

    def _read_checkpoint(self, group: int, steps: int | None) -> tuple[Arrays, CheckpointRecord]:
        """Return the checkpoint of `group` at `steps`, or the newest valid one for None."""
        store = run_directory.open_checkpoint_store(self.path, group)
        if not (saved_steps := store.list_steps()):
            raise FileNotFoundError(f"{store.path} holds no checkpoint yet")
        if steps is not None and steps not in saved_steps:
            raise ValueError(f"there is no checkpoint at {steps} steps; choose from {saved_steps}")
        key = group, steps, saved_steps[-1]
        if key not in self._checkpoint_cache:
            steps, arrays = (
                next(store.iterate_newest_first())
                if steps is None
                else (steps, store.read_arrays(steps))
            )
            check_trial_count(arrays, len(self.groups[group]))
            self._checkpoint_cache.clear()
            self._checkpoint_cache[key] = arrays, store.read_record(steps)
        return self._checkpoint_cache[key]


def load(path: str | os.PathLike[str], /, **env_args: Any) -> Run:
    """Open a run directory. Code that the config names is imported, unless it is inside `path`.

    Args:
        path: The run directory, or a `Run`.
        **env_args: Overrides for the arguments of the environment in which the policies are
            evaluated, played or exported.

    Returns:
        The run, which reads its metrics and checkpoints on demand.
    """
    if isinstance(path, Run) and not env_args:
        return path
    overrides, instance = from_toml_value(env_args), env_args.get("instance")
    if any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(instance)):
        overrides["instance"] = instance  # arrays stay arrays, as in `rlx.make` and `compare`
    return open_run(Path(path), run_directory.read_config(Path(path))[0], overrides)


def open_run(
    path: Path, config: Config, env_args: dict[str, Any], is_resuming: bool = False
) -> Run:
    """Return the run in `path`. Raise ValueError if its checkpoints conflict with `config`."""
    env_args = enable_strict_instance(config, env_args) if "instance" in env_args else env_args
    trials = make_trials(config, env_args)
    if manifest := read_manifest(path) if run_directory.has_checkpoints(path) else None:
        check_config_edits(
            path / run_directory.CONFIG_FILE, config, manifest, env_args, is_resuming
        )
    indices = (
        manifest.groups if manifest else infer_trial_groups(path, config, trials, bool(env_args))
    )
    return Run(path, config, [[trials[index] for index in group] for group in indices], env_args)
