"""Builds the environment of a run once for each instance in a fixed set of problems."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rlx.adapters.npz import read_npz
from rlx.env import Env
from rlx.registry import make
from rlx.runs.config.schema import Config
from rlx.runs.config.trials import apply_sweep_point

_SYSTEM_FILE = re.compile(
    r"\..*|~\$.*|(eh)?thumbs\.db|desktop\.ini|icon\r|__macosx|__pycache__|\$recycle\.bin"
    r"|.*:zone\.identifier",
    re.IGNORECASE,
)
# README_en.txt and LICENSE-MIT match; licensed_orders.txt and license_01 do not.
_DOCUMENTATION_FILE = re.compile(
    r"readme([-_ .].*)?|licen[cs]e([-_ ](mit|apache|bsd|l?gpl|mpl|cc)\b.*|\..*)?", re.IGNORECASE
)
_RESULTS_HEADER = re.compile(r'"?instance"?[,;]"?policy\b')  # written by `rlx eval --csv`

Instances = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
"""A file, a directory, a dict of arrays with a leading instance axis, or a list of instances."""

logger = logging.getLogger("rlx")


def make_instance_envs(
    config: Config,
    point: Mapping[str, Any],
    instances: Instances,
    env_args: Mapping[str, Any] | None = None,
) -> list[tuple[str, Env]]:
    """Return each instance's name and environment. Raise ValueError if any is invalid."""
    arguments = apply_sweep_point(config, point).env_args | dict(env_args or {})
    named_envs: list[tuple[str, Env]] = []
    logged: dict[str, logging.LogRecord] = {}
    for name, instance in list(_iterate_instances(instances)):
        previous: Any = named_envs[-1][1] if named_envs else None
        try:
            with _suppress_repeated_logs(logged, name):
                # Much faster than `make`, and safe because no user-defined factory is involved.
                if config.env.startswith("jumanji:") and previous and previous.instance is not None:
                    env = previous.with_instance(instance)
                else:
                    env = make(config.env, **arguments | {"instance": instance})
        except ValueError as error:
            if not str(error).startswith(name):
                error.args = (f"{name}: {error}",)  # keeps the traceback into the user's code
            raise
        named_envs.append((name, env))
    if not named_envs:
        raise ValueError("instances is empty: there are no instances to evaluate")
    return named_envs


def enable_strict_instance(config: Config, env_args: Mapping[str, Any]) -> dict[str, Any]:
    """Return `env_args` for new instances. A stored `strict_instance` does not apply to them."""
    return {key: True for key in config.env_args if key == "strict_instance"} | dict(env_args)


def list_instance_files(directory: Path) -> tuple[list[Path], list[str]]:
    """Return the instance files of `directory`, sorted, and a warning for each skipped entry.

    System, hidden, README and license files are skipped without a warning.
    """
    files, warnings = [], []
    for path in sorted(directory.iterdir()):
        if _SYSTEM_FILE.fullmatch(path.name) or _DOCUMENTATION_FILE.fullmatch(path.name):
            continue
        if path.is_dir():
            warnings.append(f"skipping the subdirectory {path}: pass its path to include it")
        elif not path.is_file():
            warnings.append(f"skipping {path}: it is a broken link or a special file")
        elif _is_results_file(path):
            warnings.append(f"skipping {path}: it contains the results of `rlx eval --csv`")
        else:
            files.append(path)
    return files, warnings


def _is_results_file(path: Path) -> bool:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return bool(_RESULTS_HEADER.match(file.read(32)))


@contextmanager
def _suppress_repeated_logs(
    logged: dict[str, logging.LogRecord], instance_name: str
) -> Iterator[None]:
    """Log one record per message, so that a warning is not repeated for every instance."""

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage().replace(instance_name, "")
        return logged.setdefault(message, record) is record

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def _iterate_instances(instances: Instances) -> Iterator[tuple[str, Any]]:
    if isinstance(instances, Mapping):
        yield from _split_arrays("instance", instances)
        return
    entries = [instances] if isinstance(instances, str | os.PathLike) else instances
    for index, instance in enumerate(entries):
        if not isinstance(instance, str | os.PathLike):
            yield f"instance {index}", instance
        elif (path := Path(instance)).is_dir():
            files, warnings = list_instance_files(path)
            for warning in warnings:
                logger.warning("%s", warning)
            if not files:
                raise ValueError(f"there are no instances in the directory {path}")
            yield from _iterate_instances(files)
        elif path.suffix.lower() == ".npz":
            yield from _split_arrays(str(path), read_npz(path))
        else:
            yield str(path), str(path)


def _split_arrays(name: str, table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield one instance for each index of the arrays' leading axis."""
    arrays = {key: np.asarray(x) for key, x in table.items()}
    if len(counts := {x.shape[:1] for x in arrays.values()}) != 1 or counts == {()}:
        shapes = {key: x.shape for key, x in arrays.items()}
        raise ValueError(
            f"the arrays of {name} need one leading axis, with an entry for each instance, "
            f"but have the shapes {shapes}"
        )
    for index in range(*counts.pop()):
        yield f"{name} {index}", {key: x[index] for key, x in arrays.items()}
