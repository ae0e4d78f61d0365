"""The layout, the lock and the config file of a run directory."""

import itertools
import platform
import re
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
import jax

from rlx.runs.config.import_paths import check_no_code_inside
from rlx.runs.config.schema import Config, ConfigLayer, merge_layers, read_toml
from rlx.runs.storage.checkpoints import CheckpointStore
from rlx.runs.storage.files import open_atomic
from rlx.runs.storage.manifest import MANIFEST_FILE
from rlx.runs.storage.metrics import METRICS_FILE, TENSORBOARD_DIRECTORY
from rlx.runs.storage.migration.configs import FORMAT, REVISION, upgrade_config

CONFIG_FILE = "config.toml"
CHECKPOINT_DIRECTORY = "checkpoints"
CURVE_FILE = "curve.png"
SUMMARY_FILE = "summary.csv"
TUNING_DIRECTORY = "tuning"
HISTORY_FILE, BEST_CONFIG_FILE = "history.json", "best.toml"  # in TUNING_DIRECTORY


def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries, and the PRNG, that affect results."""
    libraries = "rlx", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy"
    return {
        "python": platform.python_version(),
        **{name: version(name) for name in libraries},
        "prng": str(jax.config.values["jax_default_prng_impl"]),
    }


def create_run_directory(env: str) -> Path:
    """Create and return a new directory under runs/, named after the environment `env`."""
    name = re.sub(r"[^\w-]+", "-", env.rpartition(":")[2])
    Path("runs").mkdir(exist_ok=True)
    paths = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
    while True:
        with suppress(FileExistsError):
            (path := next(paths)).mkdir()
            return path


def require_local_path(path: Path) -> None:
    """Raise ValueError if `path` is a URL, which would name a local directory such as `gs:`."""
    if url := re.match(r"([a-z][a-z\d+.-]+):[/\\]+(.*)", str(path), re.IGNORECASE):
        raise ValueError(
            f"{url[1]}://{url[2]} is a URL, but rlx reads and writes local files: mount the "
            "storage and pass its path, or use a local directory and copy it"
        )


def require_unused_directory(path: Path) -> None:
    """Raise FileExistsError if training in `path` would overwrite a file."""
    require_no_unfinished_search(path)
    records = CONFIG_FILE, MANIFEST_FILE, METRICS_FILE, CHECKPOINT_DIRECTORY
    for name in (*records, TENSORBOARD_DIRECTORY, CURVE_FILE, SUMMARY_FILE):
        if (path / name).exists():
            raise FileExistsError(
                f"{path} already contains a run ({name}): choose another directory, "
                f"or continue with `rlx resume {path}`"
            )


def require_no_unfinished_search(path: Path) -> None:
    """Raise FileExistsError if `rlx tune` was stopped in `path` before it chose the settings."""
    directory = path / TUNING_DIRECTORY
    if (directory / HISTORY_FILE).exists() and not (directory / BEST_CONFIG_FILE).exists():
        raise FileExistsError(
            f"{path} contains an unfinished search: repeat its `rlx tune` command with --out {path}"
        )


def lock_directory(path: Path) -> AbstractContextManager[object]:
    """Acquire the write lock of `path`, and return a context that releases it."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise BlockingIOError(
            f"another process is training in {path}; if none is, {error.lock_file} is a stale "
            "lock on a file system without flock: remove that file"
        ) from None


def write_config(
    path: Path, config: Config, made_with: dict[str, Any] | None = None, name: str = CONFIG_FILE
) -> None:
    """Write the file `name` in the directory `path` atomically. config.toml makes it resumable."""
    metadata = {"format": FORMAT, "revision": REVISION, **(made_with or get_versions())}
    with open_atomic(path / name) as file:
        file.write(config.to_toml(metadata).encode())


def read_layer(file: Path) -> tuple[ConfigLayer, int | None]:
    """Return the config `file` in the current format, and its stored format if a run wrote it."""
    document = read_toml(file)
    made_with = document.get("made_with")
    stored_format = made_with.pop("format", None) if isinstance(made_with, dict) else None
    if stored_format not in (None, 1, FORMAT):
        raise ValueError(f"{file} has run format {stored_format}, expected {FORMAT}: upgrade rlx")
    return upgrade_config(document, stored_format) if stored_format else document, stored_format


def read_template(file: Path, overridden: Collection[str]) -> ConfigLayer:
    """Return the config `file` for a new run. If it belongs to a run, reject code from that run.

    The keys in `overridden` are not checked, because their values are not used.
    """
    document, stored_format = read_layer(file)
    used = {key: value for key, value in document.items() if key not in overridden}
    for path in {file, file.resolve()}:
        is_trained = all((path.parent / x).exists() for x in (METRICS_FILE, CHECKPOINT_DIRECTORY))
        is_tuned = path.parent.name == TUNING_DIRECTORY and path.name == BEST_CONFIG_FILE
        if is_trained or is_tuned or (stored_format and path.name == CONFIG_FILE):
            directory = path.parent.parent if is_tuned else path.parent
            check_no_code_inside(directory, Config.from_layer(merge_layers({"env": ""}, used)))
    return document


def read_config(path: Path) -> tuple[Config, dict[str, Any]]:
    """Return the config of the run directory `path`, and its version metadata."""
    if not (path / CONFIG_FILE).is_file():
        require_local_path(path)
        require_no_unfinished_search(path)
        raise FileNotFoundError(f"{path} is not a run directory: it has no {CONFIG_FILE}")
    document, stored_format = read_layer(path / CONFIG_FILE)
    if stored_format is None:
        raise ValueError(
            f"{path / CONFIG_FILE} has no made_with.format, so no run wrote it: "
            "start a run from it with `rlx train --config`"
        )
    config = Config.from_layer(merge_layers(document))
    check_no_code_inside(path, config)
    return config, document["made_with"]


def has_checkpoints(path: Path) -> bool:
    """Return whether the run in `path` has a checkpoint. Until then, any edit is allowed."""
    directories = (path / CHECKPOINT_DIRECTORY, *(path / CHECKPOINT_DIRECTORY).glob("group-*"))
    return any(CheckpointStore(directory).list_steps() for directory in directories)


def open_checkpoint_store(path: Path, group: int) -> CheckpointStore:
    """Return the checkpoints of a group of trials of the run `path`. Most have only group 0."""
    return CheckpointStore(path / CHECKPOINT_DIRECTORY / (f"group-{group}" if group else ""))
