"""`tune`: validating the arguments, running or continuing the search, and the final run."""

import importlib.util
import json
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from rlx.backend import get_backend
from rlx.env import Env
from rlx.runs.config.building import build_trainer
from rlx.runs.config.import_paths import check_no_code_inside
from rlx.runs.config.schema import COMPONENTS, Config
from rlx.runs.engine.interrupts import SignalMonitor
from rlx.runs.report.terminal import make_console
from rlx.runs.run import Run, load
from rlx.runs.storage import run_directory
from rlx.runs.storage.run_directory import BEST_CONFIG_FILE, HISTORY_FILE
from rlx.runs.training.launch import prepare_run, resume, train
from rlx.runs.training.sources import SOURCES_TABLE, SourceLoader
from rlx.runs.tuning.budget import Budget
from rlx.runs.tuning.history import History
from rlx.runs.tuning.space import SearchSpace, apply_point

_RESOURCE_KEYS = ("devices", "memory_limit", "workers")  # may change when a search continues


def tune(
    env: str | Env | Callable[..., Env] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    seconds: float = 300.0,
    ranges: Mapping[str, tuple[float, float] | list[Any]] | None = None,
    config: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    start_time: float | None = None,
    **options: Any,
) -> Run:
    """Search for the best settings, then train a run of `total_steps` with them on a new seed.

    The search starts from the preset and `config`. If `out` holds an unfinished search with the
    same arguments, it continues.

    Args:
        env: A name that `rlx.make` accepts, or an environment class, factory or instance.
        out: The run directory. By default, a new one under runs/.
        seconds: The time limit, including compilation and the final run.
        ranges: The values to search, by key as in a sweep, or for "network". A tuple `(low, high)`
            is an interval, and a list holds choices. Other settings get default ranges.
        config: A TOML file with the starting settings.
        quiet: Print no progress and no summary.
        start_time: The `time.monotonic()` from which `seconds` count. By default, now.
        **options: As for `train`. These settings stay fixed, but `potential` is also compared
            with no shaping.

    Returns:
        The final run. Its subdirectory tuning/ has best.toml, trials.csv and trials.png.

    Raises:
        Interrupted: On Ctrl-C or SIGTERM. The finished trials are saved.
        rlx.TrainingError: If all of the first trials fail, or if the final run does.
    """
    start_time = time.monotonic() if start_time is None else start_time
    _check_prerequisites(seconds)
    if out is not None:
        run_directory.require_local_path(Path(out))
    start, _, sources = prepare_run(env, out, config, options)
    if start.sweep:
        raise ValueError(f"tuning cannot have a sweep: give {', '.join(start.sweep)} a range")
    space = SearchSpace(start, _list_fixed_keys(start, options), ranges or {})
    for point in space.list_extreme_points():
        extreme = apply_point(start, point)
        if out is not None:
            check_no_code_inside(Path(out), extreme)
        build_trainer(extreme)  # rejects an invalid range before any training
    arguments = start.to_layer() | {"ranges": repr(sorted((ranges or {}).items()))}
    path = run_directory.create_run_directory(start.env) if out is None else Path(out)
    directory = path / run_directory.TUNING_DIRECTORY
    with run_directory.lock_directory(path):
        history = _open_history(path, json.loads(json.dumps(arguments)))
        if not (directory / BEST_CONFIG_FILE).exists():
            used_seconds = history.records[-1].seconds if history.records else 0
            budget = Budget(seconds, start_time - used_seconds)
            _run_search(space, history, directory, sources, budget, quiet)
    if not (path / run_directory.CONFIG_FILE).exists():
        resources = _get_resources(start)
        return train(out=path, config=directory / BEST_CONFIG_FILE, quiet=quiet, **resources)
    if (path / run_directory.SUMMARY_FILE).exists() and _is_finished(load(path)):
        raise FileExistsError(f"{path} already contains a tuned run: choose another directory")
    return resume(path, quiet=quiet, devices=start.devices, memory_limit=start.memory_limit)


def _check_prerequisites(seconds: float) -> None:
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ValueError(f"seconds must be a finite number above 0, not {seconds!r}")
    if importlib.util.find_spec("optuna") is None:
        raise ValueError("optuna is not installed: pip install 'rlx[tune]'")
    if jax.process_count() > 1:
        raise ValueError(
            f"tuning runs on one host, but jax.process_count() is {jax.process_count()}"
        )


def _get_resources(config: Config) -> dict[str, Any]:
    """Return the values of `_RESOURCE_KEYS` for the final run."""
    resources = {key: getattr(config, key) for key in _RESOURCE_KEYS}
    limit = get_backend().max_tuned_run_devices
    if jax.device_count() > limit and config.seeds == 1:
        resources["devices"] = config.devices or limit
    return resources


def _list_fixed_keys(start: Config, options: Mapping[str, Any]) -> set[str]:
    """Return the point keys that `options` set."""
    keys = {key.replace("-", "_") for key in options}
    keys |= {f"{x}.{name}" for x in COMPONENTS for name in options.get(f"{x}_args", ())}
    if not isinstance(options.get("network", ""), str):  # an instance fixes its arguments too
        keys |= {f"network.{name}" for name in start.network_args}
    return keys


def _open_history(path: Path, arguments: dict[str, Any]) -> History:
    """Return the history in the run directory `path` if its `arguments` match, or a new one."""
    directory = path / run_directory.TUNING_DIRECTORY
    if not (directory / HISTORY_FILE).exists():
        run_directory.require_unused_directory(path)
        if directory.exists() and any(directory.glob("[!.]*")):
            raise FileExistsError(f"{directory} already has files: choose another directory")
        return History(arguments)
    history = History.from_directory(directory)
    for key, value in arguments.items():
        if key not in _RESOURCE_KEYS and history.arguments.get(key, value) != value:
            raise FileExistsError(
                f"{path} already contains a search with {key}={history.arguments[key]}, not "
                f"{value}: repeat its arguments to continue it, or choose another directory"
            )
    return history


def _run_search(
    space: SearchSpace,
    history: History,
    directory: Path,
    sources: SourceLoader,
    budget: Budget,
    quiet: bool,
) -> None:
    """Finish the search, and write its report and best.toml in `directory`."""
    # These modules import Optuna, which is optional.
    from rlx.runs.tuning.report import ProgressPrinter, write_report
    from rlx.runs.tuning.rounds import RoundRunner
    from rlx.runs.tuning.search import Search

    printer = ProgressPrinter(make_console(quiet), history, budget)
    verb = f"continuing after {len(history.records)} trials on" if history.records else "tuning"
    printer.print_status(f"{verb} {space.start.env} in {directory.parent}")
    directory.mkdir(exist_ok=True)
    with SignalMonitor() as signals, get_backend().override_lowerings():
        runner = RoundRunner(
            space, history, directory, sources, budget, signals, printer.print_status
        )
        search = Search(space, history, runner, budget, printer)
        winner = search.find_best_candidate()
        runner.check_signals()
    history.write_to(directory)
    write_report(directory, history, space.start)
    made_with = run_directory.get_versions() | {SOURCES_TABLE: sources.records}
    best = apply_point(space.start, winner.point)
    run_directory.write_config(directory, best, made_with, BEST_CONFIG_FILE)
    printer.print_result(winner)


def _is_finished(run: Run) -> bool:
    return max(run.checkpoints(0), default=0) >= run.lanes[0].ppo.total_steps
