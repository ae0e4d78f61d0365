"""Handles run directories of format 1, which have no manifest and no digests of their outputs."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlx.runs.config.schema import Config
from rlx.runs.config.trials import Trial, group_trials, make_trials
from rlx.runs.storage.arrays import Arrays, check_trial_count, flatten_state, get_state_shapes
from rlx.runs.storage.config_compatibility import make_edit_error
from rlx.runs.storage.metrics import METRICS_FILE, MetricRow, read_metrics
from rlx.runs.storage.migration.configs import FORMAT
from rlx.runs.storage.run_directory import (
    CONFIG_FILE,
    CURVE_FILE,
    has_checkpoints,
    open_checkpoint_store,
    read_config,
    read_layer,
    write_config,
)


def upgrade_config_file(path: Path) -> None:
    """Rewrite an old config in the current format, so that old releases reject the run `path`."""
    if (stored_format := read_layer(path / CONFIG_FILE)[1]) != FORMAT:
        backup = path / f"{CONFIG_FILE}.format-{stored_format}"  # it may contain comments
        shutil.copyfile(path / CONFIG_FILE, backup)
        write_config(path, *read_config(path))


def list_format_1_outputs(path: Path) -> list[tuple[str, Path]]:
    """Return the command and name of each default output, if `path` is a run begun in format 1."""
    defaults = {"policy.jax": "export", "play.*": "play", "plot.png": "plot", CURVE_FILE: "plot"}
    with suppress(OSError, ValueError):  # `path` is not a run directory
        is_upgraded = (path / f"{CONFIG_FILE}.format-1").exists()
        if is_upgraded or read_layer(path / CONFIG_FILE)[1] == 1:
            return [(defaults[x], Path(file.name)) for x in defaults for file in path.glob(x)]
    return []


def infer_trial_groups(
    path: Path, config: Config, trials: list[Trial], has_overrides: bool
) -> list[list[int]]:
    """Return the trial numbers of each checkpoint group of the run `path`, without a manifest.

    Raise ValueError if its metrics or checkpoints contradict `config`. `has_overrides` says
    whether `trials` have other environment arguments than `config`.
    """
    groups = group_trials(make_trials(config) if has_overrides and config.sweep else trials)
    if has_checkpoints(path):
        rows = read_metrics(path) if (path / METRICS_FILE).exists() else []
        _check_row_labels(path / CONFIG_FILE, trials, rows)
        for index, group in enumerate(groups):
            store = open_checkpoint_store(path, index)
            try:
                _, saved = next(store.iterate_newest_first())
            except (StopIteration, ValueError):  # the other groups may still be readable
                continue
            check_trial_count(saved, len(group))
            _check_array_names(path / CONFIG_FILE, trials[group[0].number], saved)
            break  # an edit applies to all groups
    return [[trial.number for trial in group] for group in groups]


def _check_row_labels(file: Path, trials: Sequence[Trial], rows: Sequence[MetricRow]) -> None:
    """Raise ValueError if the seed, sweep point or batch size in `rows` contradicts `trials`."""
    for number, row in {row["lane"]: row for row in rows}.items():
        point = row.get("sweep", {})
        if number >= len(trials) or _normalize_point(point) != _normalize_point(
            trials[number].point
        ):
            raise make_edit_error(file, "seeds or sweep", f"when trial {number} had point {point}")
        if row["seed"] != trials[number].seed:
            raise make_edit_error(
                file, "seed or seeds", f"when trial {number} had seed {row['seed']}"
            )
        if row["steps"] != row["update"] * trials[number].ppo.batch_size:
            detail = f"when {row['update']} updates had {row['steps']} steps"
            raise make_edit_error(file, "num_envs or rollout_length", detail)


def _check_array_names(file: Path, trial: Trial, saved: Arrays) -> None:
    """Raise ValueError if the names of the `saved` arrays contradict the settings of `trial`."""
    expected = flatten_state(get_state_shapes(trial.ppo))
    if differing := [x for x in saved.keys() ^ expected.keys() if x.startswith("params.")]:
        raise make_edit_error(file, "network or network_args", f"in the array {min(differing)}")
    for prefix, key in {"obs_moments": "normalize_obs", "actors.potential": "potential"}.items():
        was_set, is_set = (any(x.startswith(prefix) for x in names) for names in (saved, expected))
        if was_set != is_set and not (key == "potential" and saved["fault"].all()):
            raise make_edit_error(file, key, f"when it was {'set' if was_set else 'unset'}")


def _normalize_point(point: dict[str, Any]) -> str:
    """Return `point` as JSON, without the directories of files, which may have moved."""
    values = {key: Path(x).name if isinstance(x, str) else x for key, x in point.items()}
    return json.dumps(json.loads(json.dumps(values), parse_int=float), sort_keys=True)
