"""JAX's persistent compilation cache, which keeps compiled programs between commands."""

import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

_READ_ERROR = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def enable_compilation_cache() -> None:
    """Set the environment variables of the cache, which JAX reads when it is imported.

    JAX writes entries non-atomically and never replaces them, so this also repairs the corruption
    that a killed process or a full disk leaves.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rlx", "jax")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.expanduser(default)  # noqa: PTH111
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    if directory := os.environ["JAX_COMPILATION_CACHE_DIR"]:
        warnings.showwarning = partial(_handle_warning, Path(directory), warnings.showwarning)
        if "JAX_COMPILATION_CACHE_MAX_SIZE" in os.environ:
            _create_missing_access_times(Path(directory))


def _create_missing_access_times(directory: Path) -> None:
    """Give each entry an access-time file: if one is missing, jax 0.10 adds no further entries."""
    with suppress(OSError):
        names = {path.name for path in directory.iterdir()}
        for name in {re.sub("-cache$", "-atime", name) for name in names} - names:
            (directory / name).touch()


def _handle_warning(
    directory: Path, show_warning: Callable[..., None], message: Warning | str, *args: object
) -> None:
    """Delete the corrupt entry that `message` reports, or pass the warning to `show_warning`.

    JAX warns just before it compiles the function and stores the result. The warning does not
    identify the entry, so all entries of that function are deleted.
    """
    if match := _READ_ERROR.match(str(message)):
        with suppress(OSError):
            for entry in directory.glob(f"{match[1]}-*-cache"):
                entry.unlink()
            return
    show_warning(message, *args)
