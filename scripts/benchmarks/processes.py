"""Child processes, which isolate the start-up time, compilation and memory of a measurement."""

import multiprocessing
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

_RLX_EXECUTABLE = shutil.which("rlx", path=Path(sys.executable).parent) or "rlx"
_SCRIPTS_DIRECTORY = Path(__file__).parents[1]

TEXTBOOK_CONFIG = _SCRIPTS_DIRECTORY.parent / "configs/textbook.toml"


def create_executor() -> ProcessPoolExecutor:
    """Return an executor with one spawned worker process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def call_in_subprocess(function: Callable[..., Result], *args: object) -> Result:
    """Return `function(*args)`, computed in a new process."""
    with create_executor() as executor:
        return executor.submit(function, *args).result()


def get_device_kind() -> str:
    """Return the kind of JAX's default device. This initializes JAX in the calling process."""
    import jax

    return jax.devices()[0].device_kind


def get_checkpoint_times(run_directory: Path) -> dict[int, float]:
    """Return the time at which each checkpoint was written, by step count in ascending order."""
    paths = run_directory.glob("checkpoints/[0-9]*")
    return dict(sorted((int(path.name), path.stat().st_ctime) for path in paths))


def run_command(
    args: list[str], cache_directory: Path, timeout: float = 3600
) -> tuple[float, float]:
    """Run `rlx` with `args`, and return its duration in seconds and its peak memory in MB.

    The compilation cache is in `cache_directory`. After `timeout` seconds the process receives
    SIGTERM, on which it saves a checkpoint and exits.
    """
    variables = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    variables["XDG_CACHE_HOME"] = str(cache_directory)
    start = time.perf_counter()
    process = subprocess.Popen(
        [_RLX_EXECUTABLE, *args], env=variables, cwd=_SCRIPTS_DIRECTORY, stdout=subprocess.DEVNULL
    )
    timer = threading.Timer(timeout, process.terminate)
    timer.start()
    try:
        _, wait_status, usage = os.wait4(process.pid, 0)
    finally:
        timer.cancel()
    seconds = time.perf_counter() - start
    if wait_status and seconds < timeout:
        exit_code = os.waitstatus_to_exitcode(wait_status)
        raise SystemExit(f"`rlx {shlex.join(args)}` failed with exit code {exit_code}")
    return seconds, usage.ru_maxrss * 1024 / 1e6
