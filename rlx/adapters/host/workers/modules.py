"""Importing the user's modules in a worker, with the data that they have in the trainer.

A script may assign `my_env.LEVEL = 3` after the import. Importing again would lose that value.
"""

import argparse
import dataclasses
import dis
import enum
import importlib.machinery
import importlib.util
import io
import logging
import operator
import pickle
import re
import sys
import sysconfig
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import numpy as np

_LIBRARY_DIRECTORIES = Path(__file__).parents[3], Path(sysconfig.get_path("stdlib"))
_DATA_CLASSES = (
    *(np.ndarray, np.generic, np.dtype, pickle.PickleBuffer, enum.Enum, PurePath, range, tuple),
    *(argparse.Namespace, SimpleNamespace, OrderedDict, defaultdict, deque, re.Pattern, jax.Array),
)


class ModuleState(NamedTuple):
    """The source location of a module, and its pickled data by `(class name or None, name)`."""

    file: str | None  # None for a namespace package
    search_path: list[str] | None
    data: dict[tuple[str | None, str], bytes | str]  # for any other object, the name of its type


class _DataPickler(pickle.Pickler):
    """Pickles only plain data. Other objects may hold a resource, or be compared by identity."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            is_data = value.__module__ != "__main__"
        else:
            file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
            is_data = isinstance(value, _DATA_CLASSES) or dataclasses.is_dataclass(value)
            is_data = is_data or _is_user_file(file)  # its attributes are checked recursively
        if not is_data:
            raise pickle.PicklingError(f"{type(value).__name__} is not plain data")
        return NotImplemented


def _capture_data(module: ModuleType) -> dict[tuple[str | None, str], bytes | str]:
    owners: dict[str | None, object] = {None: module} | {
        name: value
        for name, value in list(vars(module).items())
        if issubclass(type(value), type) and value.__module__ == module.__name__
    }
    data: dict[tuple[str | None, str], bytes | str] = {}
    for owner_name, owner in owners.items():
        for name, value in list(vars(owner).items()):
            if not (name.startswith("__") or callable(value)):
                try:
                    _DataPickler(file := io.BytesIO()).dump(value)
                    data[owner_name, name] = file.getvalue()
                except Exception:
                    data[owner_name, name] = type(value).__name__
    return data


def _restore_data(module: ModuleType, state: ModuleState) -> None:
    imported = _capture_data(module)
    for (owner_name, name), pickled in state.data.items():
        owner = module if owner_name is None else vars(module).get(owner_name)
        if owner is None or imported.get((owner_name, name)) == pickled:
            continue
        if isinstance(pickled, str):
            if (owner_name, name) in imported and not _is_initialization_flag(module, name):
                message = "workers keep the imported value of %s.%s: its %s is not plain data"
                logging.getLogger("rlx").warning(message, module.__name__, name, pickled)
        else:
            value = pickle.loads(pickled)
            if not (isinstance(value, bool) and _is_initialization_flag(module, name)):
                setattr(owner, name, value)


def _is_initialization_flag(module: ModuleType, name: str) -> bool:
    """Return whether one function of `module` both reads and assigns `name`.

    After `if not ready: connect(); ready = True`, the flag describes only the trainer process.
    """
    codes = [vars(module)["__spec__"].loader.get_code(module.__name__)]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        operations = {x.opname for x in dis.get_instructions(code) if x.argval == name}
        if any({f"LOAD_{scope}", f"STORE_{scope}"} <= operations for scope in ("GLOBAL", "ATTR")):
            return True
    return False


def _is_user_file(file: object) -> bool:
    if not (isinstance(file, str) and file.endswith(".py")) or "-packages/" in file:
        return False
    return not any(map(Path(file).is_relative_to, _LIBRARY_DIRECTORIES))


def capture_user_modules() -> dict[str, ModuleState]:
    """Return by name the state of each imported module that is not rlx or an installed library."""
    states: dict[str, ModuleState] = {}
    for name, module in sys.modules.copy().items():
        namespace = vars(module) if type(module) is ModuleType else {}
        is_main = namespace.get("__name__") in ("__main__", "__mp_main__")
        if not is_main and _is_user_file(file := namespace.get("__file__")):
            search_path = list(namespace["__path__"]) if "__path__" in namespace else None
            states[name] = ModuleState(file, search_path, _capture_data(module))
    for name in list(states):
        while name := name.rpartition(".")[0]:
            if not getattr(package := sys.modules.get(name), "__file__", None):
                states[name] = ModuleState(None, list(getattr(package, "__path__", ())), {})
    return states


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        finder.run_import(lambda: super(_Loader, self).exec_module(module))
        if state := finder.states.get(self.name):
            _restore_data(module, state)


class _Finder:
    """Finds modules by file, because a module that was loaded from a path has no importable name.

    Attributes:
        states: The user modules of the trainer, by name.
        run_import: A hook that receives a function which executes a module, and must call it.
    """

    def __init__(self) -> None:
        self.states: dict[str, ModuleState] = {}
        self.run_import: Callable[[Callable[[], None]], None] = operator.call

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if (state := self.states.get(name)) is None:
            return None
        if state.file is None:
            spec = importlib.machinery.ModuleSpec(name, None)
            spec.submodule_search_locations = state.search_path
            return spec
        return importlib.util.spec_from_file_location(
            name,
            state.file,
            loader=_Loader(name, state.file),
            submodule_search_locations=state.search_path,
        )


finder = _Finder()


def restore_user_modules(states: dict[str, ModuleState]) -> None:
    """Restore the data in `states`: now for an imported module, and otherwise on its import."""
    finder.states = states
    if finder not in sys.meta_path:
        sys.meta_path.insert(0, finder)
    for name in states.keys() & sys.modules.keys():
        _restore_data(sys.modules[name], states[name])
