"""`train` and `resume`: resolving and validating the config, and locking the run directory."""

import dataclasses
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rlx.env import Env
from rlx.ppo.optimizer_checks import check_schedule
from rlx.runs.config.import_paths import UNNAMED, check_no_code_inside
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.schema import TABLES, Config, merge_layers
from rlx.runs.config.trials import TrialGroup, group_trials, make_trials
from rlx.runs.config.unused_settings import check_unused_settings
from rlx.runs.engine.devices import is_primary_host
from rlx.runs.run import Run, open_run
from rlx.runs.storage import run_directory
from rlx.runs.storage.manifest import (
    compute_file_digests,
    find_changed_files,
    flatten_config,
    read_manifest,
)
from rlx.runs.storage.metrics import RowCallback
from rlx.runs.training.job import TrainingJob
from rlx.runs.training.sources import (
    SOURCES_TABLE,
    SourceLoader,
    read_inherited_config,
    read_source_records,
)

logger = logging.getLogger("rlx")


def train(
    env: str | Env | Callable[..., Env] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    stop_at: int | None = None,
    callback: RowCallback | None = None,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Train in a new run directory. `options` override `config`, which overrides the preset.

    Args:
        env: A name that `rlx.make` accepts, or an environment class, factory or instance.
        out: The run directory. By default, a new one under runs/.
        config: A TOML file, which may be another run's config.toml.
        stop_at: Save and return after this many steps. `resume` continues the run.
        callback: Called with each row of metrics.jsonl, as a dictionary.
        quiet: Print no progress and no summary.
        **options: Keys of a config file: the fields of `rlx.ppo.Settings` and of `Config`.
            `extensions` is a list of `rlx.Extension` instances or names.

    Returns:
        The trained run.

    Raises:
        Interrupted: On Ctrl-C or SIGTERM, after a checkpoint is saved.
        rlx.TrainingError: If a trial had a non-finite number or an empty action mask. The other
            trials finish first.
    """
    if out is not None:
        run_directory.require_local_path(Path(out))
        if is_primary_host():
            run_directory.require_unused_directory(Path(out))
    resolved, groups, sources = prepare_run(env, out, config, options)
    job = TrainingJob(resolved, groups, stop_at, callback, quiet, sources)
    if config and Path(config).name == run_directory.CONFIG_FILE:
        _warn_about_changed_files(Path(config).parent, resolved)
    if not is_primary_host():
        return job.train_groups(Path(out or ""), is_new=True)
    path = run_directory.create_run_directory(resolved.env) if out is None else Path(out)
    with run_directory.lock_directory(path):
        run_directory.require_unused_directory(path)  # again under the lock, to prevent a race
        made_with = run_directory.get_versions() | {SOURCES_TABLE: sources.records}
        run_directory.write_config(path, resolved, made_with)
        try:
            return job.train_groups(path, is_new=True)
        except Exception:
            if not job.has_started:  # nothing was trained, so the directory can be used again
                (path / run_directory.CONFIG_FILE).unlink()
            raise


def prepare_run(
    env: str | Env | Callable[..., Env] | None,
    out: str | os.PathLike[str] | None,
    config: str | os.PathLike[str] | None,
    options: dict[str, Any],
) -> tuple[Config, list[TrialGroup], SourceLoader]:
    """Resolve and validate the arguments of `train`, without compiling or writing anything."""
    env_layer = {"env": env} if env else {}
    overridden_keys = [key for key in options | env_layer if key not in TABLES]
    file_layer = run_directory.read_template(Path(config), overridden_keys) if config else {}
    init_from = options.get("init_from", file_layer.get("init_from", file_layer.get("init-from")))
    resolved = resolve_config(
        file_layer, options, env_layer, inherited=read_inherited_config(init_from)
    )
    if out is not None:
        check_no_code_inside(Path(out), resolved)
    groups = group_trials(make_trials(resolved))
    num_players = max(group[0].ppo.env.num_players for group in groups)
    check_unused_settings(resolved, file_layer, options, num_players)
    for group in groups:
        check_schedule(group[0].ppo)
    sources = SourceLoader(read_source_records(file_layer, overridden_keys))
    sources.load_warm_start(resolved, groups[0][0].ppo.env)  # now, so that the config records it
    return resolved, groups, sources


def resume(
    path: str | os.PathLike[str],
    *,
    stop_at: int | None = None,
    callback: RowCallback | None = None,
    quiet: bool = False,
    devices: int | None = None,
    memory_limit: float | None = None,
) -> Run:
    """Resume a run from its newest valid checkpoint, with the results of an uninterrupted run.

    Args:
        path: A `Run`, or its directory.
        stop_at: Save and return at this step count.
        callback: Called with each new row of metrics.jsonl, as a dictionary.
        quiet: Print no progress and no summary.
        devices: The maximum number of devices, which overrides the config.
        memory_limit: The GiB to use on each device, which overrides the config.

    Returns:
        The trained run. It raises the same exceptions as `train`.
    """
    path = Path(path)
    config, made_with = run_directory.read_config(path)
    components = config.potential, config.optimizer, config.schedule
    if UNNAMED in (*components, *config.opponents, *config.extensions):
        raise ValueError(
            "this run's potential, optimizer, schedule, opponent or extension has no import path, "
            "so resume it in Python: build the trainer again, and pass it to rlx.runs.restore"
        )
    limits = {"devices": devices, "memory_limit": memory_limit}
    overrides = merge_layers({name: value for name, value in limits.items() if value is not None})
    config = dataclasses.replace(config, **{k: overrides[k] for k in limits.keys() & overrides})
    with run_directory.lock_directory(path) if is_primary_host() else nullcontext():
        versions = run_directory.get_versions()
        if changed := [f"{k} {x}" for k, x in made_with.items() if versions.get(k, x) != x]:
            logger.warning(
                "this run started with %s, so it may not resume exactly", ", ".join(changed)
            )
        groups = open_run(path, config, {}, is_resuming=True).groups
        sources = SourceLoader(made_with.get(SOURCES_TABLE, {}))
        job = TrainingJob(config, groups, stop_at, callback, quiet, sources)
        return job.train_groups(path, is_new=False)


def _warn_about_changed_files(path: Path, config: Config) -> None:
    """Log each input file that has changed since the run in `path` trained, if there is one."""
    if manifest := read_manifest(path):
        values = flatten_config(config)
        unchanged_values = {key: x for key, x in values.items() if manifest.config.get(key) == x}
        for name in find_changed_files(manifest, unchanged_values, compute_file_digests(values)):
            logger.warning("%s has changed since %s was trained with it", name, path)
