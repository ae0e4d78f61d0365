"""manifest.json: the config and the input files that a run was trained with."""

import hashlib
import json
import logging
import os
import sys
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import jax

from rlx.adapters import SUITES
from rlx.runs.config.instances import list_instance_files
from rlx.runs.config.schema import SETTINGS, TABLE_PREFIXES, Config, to_toml_value
from rlx.runs.storage.files import open_atomic

MANIFEST_FILE = "manifest.json"

_UNHASHED_PREFIX = "folder "  # stored as the digest of a directory whose contents are not tracked

logger = logging.getLogger("rlx")


class Manifest(NamedTuple):
    """The contents of manifest.json, written when a group of trials starts or stops training."""

    config: dict[str, Any]  # the result of `flatten_config`
    files: dict[str, str]  # the result of `compute_file_digests`
    changed: list[str]  # the files that changed between a stop and a resume
    groups: list[list[int]]  # the trial numbers along the first axis of each group's checkpoints
    failed: list[int]  # the trials that a non-finite value or an empty action mask has stopped
    maskless: list[int]  # the trials whose environment has no action mask
    num_players: int

    def write_to(self, run_directory: Path) -> None:
        """Replace the manifest of `run_directory` atomically."""
        with open_atomic(run_directory / MANIFEST_FILE) as file:
            file.write(json.dumps(self._asdict()).encode())


def read_manifest(run_directory: Path) -> Manifest | None:
    """Return the manifest of `run_directory`, or None if it is missing or corrupt."""
    try:
        return Manifest(**json.loads((run_directory / MANIFEST_FILE).read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        path = run_directory / MANIFEST_FILE
        logger.warning("%s is corrupt, so some edits of the config cannot be detected", path)
        return None


def flatten_config(config: Config) -> dict[str, Any]:
    """Return the values of config.toml in one table, with arguments as `env.NAME` and so on."""
    defaults = to_toml_value({name: setting.default for name, setting in SETTINGS.items()})
    values = defaults | tomllib.loads(config.to_toml({}))
    del values["made_with"]
    for table, prefix in TABLE_PREFIXES.items():
        values |= {prefix + name: x for name, x in values.pop(table).items()}
    return values | {"sweep": list(map(list, values["sweep"].items()))}  # its order numbers trials


def compute_file_digests(values: dict[str, Any]) -> dict[str, str]:
    """Return a digest for each string in `values` that names a file, a directory or user code."""
    digests = {}
    for name in set(_list_strings(values)):
        if (path := locate_source(name)[0]) and path.is_file():
            digests[name] = _hash_file(path)
        elif path and name in values["validation_instances"]:  # file names affect no score
            file_digests = sorted(map(_hash_file, list_instance_files(path)[0]))
            digests[name] = hashlib.sha256("".join(file_digests).encode()).hexdigest()
        elif path:  # such as another run's directory, which any command may write to
            digests[name] = f"{_UNHASHED_PREFIX}{path.name}"
    return digests


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_changed_files(
    manifest: Manifest, values: dict[str, Any], digests: dict[str, str]
) -> list[str]:
    """Return the files named in `values` whose `digests` differ from those in `manifest`."""
    return sorted(
        {
            str(locate_source(new)[0])
            for key in values.keys() & manifest.config.keys()
            for old, new in zip(
                *map(_list_strings, (manifest.config[key], values[key])), strict=False
            )
            if old in manifest.files and new in digests and manifest.files[old] != digests[new]
            if not manifest.files[old].startswith(_UNHASHED_PREFIX)
        }
    )


def _list_strings(value: object) -> list[str]:
    return [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, str)]


def locate_source(name: str) -> tuple[Path | None, str]:
    """Return the existing file or directory that `name` refers to, and its ":attribute" suffix."""
    location, colon, attribute = name.rpartition(":")
    module = location.rpartition(":")[2]  # also for gymnasium:module:Name
    if location.endswith(".py"):
        file, suffix = location, colon + attribute
    elif module in sys.modules and module.partition(".")[0] not in ("rlx", "rlx_envs", *SUITES):
        file, suffix = getattr(sys.modules[module], "__file__", None) or "", colon + attribute
    else:
        file, suffix = name, ""
    path = os.path.expanduser(file)  # noqa: PTH111 (os.path accepts any string without raising)
    exists = os.path.isfile(path) or os.path.isdir(path)  # noqa: PTH112, PTH113
    return Path(path) if exists and ("." in file or os.sep in file) else None, suffix
