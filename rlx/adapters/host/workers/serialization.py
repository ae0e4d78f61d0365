"""Sending an environment to a new interpreter, with the process state that it may depend on."""

import _thread
import functools
import io
import multiprocessing
import os
import pickle
import sys
import threading
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle
import jax

from rlx.adapters.host.workers import modules

_JAX_OPTIONS = (
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_platforms",
    "jax_threefry_partitionable",
)
_REGISTRIES = (
    ("gymnasium", "registry"),
    ("pettingzoo", "aec_registry"),
    ("pettingzoo", "parallel_registry"),
)
_LOCK_FACTORIES = {type(x()): x for x in (_thread.allocate_lock, threading.RLock)}
_CACHED_FUNCTION = type(functools.cache(print))


class _ProcessState(NamedTuple):
    """The process state that a worker restores before it imports any user module."""

    directory: Path
    environ: dict[str, str]
    argv: list[str]
    path: list[str]
    start_method: str | None
    jax_options: dict[str, Any]
    user_modules: dict[str, modules.ModuleState]


def _create_cached_function(function: FunctionType, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Pickler(cloudpickle.Pickler):
    """Pickles the classes and functions of `__main__` by value, and records them by name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.main_definitions: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCK_FACTORIES:
            return _LOCK_FACTORIES[type(value)], ()
        is_definition = issubclass(type(value), (type, FunctionType, _CACHED_FUNCTION))
        name = value.__name__ if is_definition else None
        if name and vars(sys.modules["__main__"]).get(name) is value:
            self.main_definitions[name] = value
        if type(value) is _CACHED_FUNCTION and value.__module__ == "__main__":
            return _create_cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def serialize_with_context(value: object) -> bytes:
    """Return `value` and the state of this process as one payload."""
    state = _ProcessState(
        Path.cwd(),
        dict(os.environ),
        sys.argv,
        sys.path,
        multiprocessing.get_start_method(allow_none=True),
        {name: jax.config.values[name] for name in _JAX_OPTIONS},
        modules.capture_user_modules(),
    )
    pickle.dump(state, file := io.BytesIO())
    pickler = _Pickler(file)
    try:
        pickler.dump((value, _capture_registries()))
    except Exception as error:
        raise ValueError(
            f"the environment cannot be sent to worker processes ({error}): its arguments, and the "
            "globals that it reads from the main script or notebook, must be picklable. Create "
            "that object in the environment's constructor, or move the environment to a module"
        ) from None
    main_file = vars(sys.modules["__main__"]).get("__file__")
    pickler.dump(pickler.main_definitions | {"__file__": main_file})
    return file.getvalue()


def deserialize_with_context(payload: bytes) -> Any:
    """Restore the process state in `payload`, and return its value."""
    state: _ProcessState = pickle.load(file := io.BytesIO(payload))
    os.chdir(state.directory)
    os.environ.clear()
    # By default, each worker that calls JAX would allocate most of the GPU's memory.
    os.environ.update(state.environ, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    sys.argv[:], sys.path[:] = state.argv, state.path
    multiprocessing.set_start_method(state.start_method, force=True)
    for name, option in state.jax_options.items():
        jax.config.update(name, option)
    modules.restore_user_modules(state.user_modules)
    unpickler = pickle.Unpickler(file)
    value, registries = unpickler.load()
    # An environment that passes these definitions to a child process pickles them by name.
    vars(sys.modules["__main__"]).update(unpickler.load())
    for module, attribute, specs in registries:
        getattr(module, attribute).update({name: spec for name, (spec, _) in specs.items()})
    return value


def _capture_registries() -> list[tuple[Any, str, dict[str, Any]]]:
    """Return each suite's picklable specs, each with its entry point if that is in `__main__`."""
    registries = []
    for module_name, attribute in _REGISTRIES:
        if module := sys.modules.get(module_name):
            specs = {}
            for name, spec in getattr(module, attribute).items():
                entry_module, _, entry_name = str(spec.entry_point).partition(":")
                main = vars(sys.modules["__main__"]) if entry_module == "__main__" else {}
                entry = spec, main.get(entry_name)
                with suppress(Exception):  # an unrelated spec must not stop training
                    _Pickler(io.BytesIO()).dump(entry)
                    specs[name] = entry
            registries.append((module, attribute, specs))
    return registries
