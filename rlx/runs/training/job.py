"""Compiling, training and recording each group of trials of a run."""

import importlib.util
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import jax
from jax.sharding import Mesh

from rlx.backend import get_backend
from rlx.errors import TRACER_LEAK, TrainingError
from rlx.runs.config.schema import Config
from rlx.runs.config.trials import TrialGroup, describe_failures, group_trials
from rlx.runs.engine import memory
from rlx.runs.engine.chunks import ChunkedTraining, Snapshot
from rlx.runs.engine.compiled import TracerLeakError
from rlx.runs.engine.devices import is_primary_host
from rlx.runs.engine.interrupts import Interrupted, SignalMonitor
from rlx.runs.engine.validation import (
    has_outdated_validation,
    make_validator,
    revalidate_checkpoints,
)
from rlx.runs.report.summary import print_group_header, write_summary
from rlx.runs.report.terminal import ProgressBar, make_console
from rlx.runs.run import Run
from rlx.runs.storage.arrays import Arrays, check_trial_count
from rlx.runs.storage.checkpoints import CheckpointStore
from rlx.runs.storage.manifest import (
    Manifest,
    compute_file_digests,
    find_changed_files,
    flatten_config,
    read_manifest,
)
from rlx.runs.storage.metrics import METRICS_FILE, RowCallback
from rlx.runs.storage.migration.directories import upgrade_config_file
from rlx.runs.storage.recorder import Recorder
from rlx.runs.storage.run_directory import has_checkpoints, open_checkpoint_store
from rlx.runs.training.sources import SourceLoader, attach_opponents, compute_warm_start_arrays

logger = logging.getLogger("rlx")


class TrainingJob:
    """The training of one run. The constructor does all checks that need no compilation."""

    def __init__(
        self,
        config: Config,
        groups: list[TrialGroup],
        stop_at: int | None,
        callback: RowCallback | None,
        quiet: bool,
        sources: SourceLoader,
    ) -> None:
        if stop_at is not None and stop_at < 1:
            raise ValueError(f"stop_at must be at least 1, not {stop_at}")
        if config.tensorboard and importlib.util.find_spec("tensorboardX") is None:
            raise ValueError("tensorboardX is not installed: pip install 'rlx[tensorboard]'")
        self.config, self.groups = config, attach_opponents(config, groups, sources)
        if any(len(group_trials(group)) > 1 for group in self.groups):
            raise ValueError(
                "trials that were saved together can no longer share a compiled program: "
                "undo the change that made a swept field static"
            )
        self._stop_at, self._callback, self._sources = stop_at, callback, sources
        self._console = make_console(quiet or not is_primary_host())
        # Hash the input files now: they have just been read, and may change during training.
        self._config_values = flatten_config(config)
        self._digests = compute_file_digests(self._config_values)
        self._meshes = [_plan_mesh(config, group) for group in self.groups]
        self._validators = [make_validator(config, group) for group in self.groups]
        self.has_started = False

    def train_groups(self, path: Path, is_new: bool) -> Run:
        """Train the groups sequentially in the run directory `path`, and write the summary."""
        start_time = time.monotonic()
        failures: list[str] = []
        if is_primary_host() and has_outdated_validation(path, self._config_values, self._digests):
            revalidate_checkpoints(path, self.groups, self._validators)
            self._write_manifest(path, [])  # records the new digests even if no group trains
        with SignalMonitor() as signals, get_backend().override_lowerings():
            for index in range(len(self.groups)):
                with _translate_jax_errors(self.config):
                    failures += self._train_group(path, index, is_new, signals).values()
                if signals.received:
                    outcome = "saved" if has_checkpoints(path) else "had no progress to save"
                    raise Interrupted(
                        signals.received, f"{outcome}; continue with `rlx resume {path}`"
                    )
        run = Run(path, self.config, self.groups)
        if is_primary_host():
            write_summary(run, self._console, time.monotonic() - start_time)
        if failures:
            suffix = f", and failures in {len(failures) - 1} more trials" if failures[1:] else ""
            raise TrainingError(f"training stopped: {failures[0]}{suffix}")
        return run

    def _train_group(
        self, path: Path, index: int, is_new: bool, signals: SignalMonitor
    ) -> dict[int, str]:
        """Train the group `index`, and return a message for each failed trial, by its index."""
        config, group, mesh = self.config, self.groups[index], self._meshes[index]
        ppo, store = group[0].ppo, open_checkpoint_store(path, index)
        steps, saved = (0, None) if is_new else _find_resumable_checkpoint(store, group)
        end_update = min(ppo.num_updates, -(-(self._stop_at or ppo.total_steps) // ppo.batch_size))
        if saved is not None and steps >= end_update * ppo.batch_size:
            return describe_failures(group, saved["fault"], saved["fault_update"])

        print_group_header(self._console, config, group, mesh, steps)
        if saved is None and config.imitate:
            self._console.print(f"Cloning {config.imitate} first")
        warm_start = {} if saved else compute_warm_start_arrays(config, group, self._sources)
        budget = memory.get_memory_budget(mesh, config.memory_limit)
        # With several trials, a resume compiles both programs so that it plans the same vmap size.
        needs_init = saved is None or ppo.env.on_host or len(group) > 1
        compiled = memory.compile_to_fit(
            group, mesh, budget, get_backend().max_trial_batch_size, needs_init
        )
        if compiled.batch_count > 1:
            self._console.print(f"Each device trains {compiled.vmap_size} trials at a time")
        training = ChunkedTraining(
            compiled, group, config, saved, warm_start, self._validators[index]
        )
        del saved  # frees the host copy of the state
        self.has_started = True
        events = training.run_until(end_update, signals)
        if not is_primary_host():
            for _ in events:  # only the primary host records them
                pass
            return training.failures

        manifest = self._write_manifest(path, group)
        with (
            Recorder(path, store, config, group, steps, self._callback) as recorder,
            ProgressBar(self._console, len(group), steps, ppo.num_updates * ppo.batch_size) as bar,
        ):
            # `HostEnv` cannot be imported here, because it needs the optional Gymnasium.
            profiler = cast(Any, ppo.env).start_profiler() if ppo.env.on_host else None
            for event in events:
                if isinstance(event, Snapshot):
                    recorder.save_checkpoint(*event)
                    continue
                recorder.write_rows(event.rows)
                bar.show_progress(event.steps, event.episode_return, event.feasible_rate)
                if profiler and (hint := profiler.get_worker_hint()):
                    logger.warning(hint)
        if training.failures:
            manifest._replace(failed=sorted([*manifest.failed, *training.failures])).write_to(path)
        return training.failures

    def _write_manifest(self, path: Path, group: TrialGroup) -> Manifest:
        """Upgrade the run directory `path` to the current format, and record `group`'s inputs."""
        upgrade_config_file(path)
        failed, changed = set(), set()
        if not has_checkpoints(path):
            (path / METRICS_FILE).unlink(missing_ok=True)  # its rows may be from another config
        elif previous := read_manifest(path):
            failed = set(previous.failed) - {trial.number for trial in group}
            changed = {
                *previous.changed,
                *find_changed_files(previous, self._config_values, self._digests),
            }
        trials = [trial for members in self.groups for trial in members]
        manifest = Manifest(
            config=self._config_values,
            files=self._digests,
            changed=sorted(changed),
            groups=[[trial.number for trial in members] for members in self.groups],
            failed=sorted(failed),
            maskless=[trial.number for trial in trials if trial.ppo.env.mask_source is None],
            num_players=max(trial.ppo.env.num_players for trial in trials),
        )
        manifest.write_to(path)
        return manifest


def _plan_mesh(config: Config, group: TrialGroup) -> Mesh:
    """Return the mesh for `group`. Raise ValueError if it cannot be traced or exceeds memory."""
    try:
        mesh = memory.choose_mesh_within_budget(config, group)
        memory.plan_vmap_size(group, mesh, memory.get_memory_budget(mesh, config.memory_limit))
    except TypeError as error:  # the user's code is traced here for the first time
        cause = str(error).partition("\n")[0].rstrip(".")
        hint = (
            "use jnp.where for branches, and rlx.static for fields that set a shape"
            if isinstance(error, jax.errors.JAXTypeError)
            else "check the network's arguments, or run `rlx check` on the environment"
        )
        message = f"the trainer cannot be built: {cause}; {hint}"
        raise ValueError(message).with_traceback(error.__traceback__) from error
    return mesh


@contextmanager
def _translate_jax_errors(config: Config) -> Iterator[None]:
    """Convert out-of-memory errors and tracer leaks to errors that name keys of `config`."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        hint = f"set memory_limit to the free memory, {memory.MEMORY_HINT}"
        raise MemoryError(f"the device ran out of memory: {hint}") from error
    except TracerLeakError as error:
        names = config.env, config.network, config.potential, config.optimizer
        user_code = [x for x in (*names, *config.opponents, *config.extensions) if x and ":" in x]
        raise ValueError(f"{' or '.join(user_code) or config.env} {TRACER_LEAK}") from error


def _find_resumable_checkpoint(
    store: CheckpointStore, group: TrialGroup
) -> tuple[int, Arrays | None]:
    """Return the newest checkpoint in which a trial has not failed, so that failures can retry."""
    for steps, arrays in store.iterate_newest_first():
        if not arrays["fault"].all():
            check_trial_count(arrays, len(group))
            if steps != int(arrays["update"][0]) * group[0].ppo.batch_size:
                raise ValueError("num_envs or rollout_length has changed since the run was saved")
            return steps, arrays
    return 0, None
