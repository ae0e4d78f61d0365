"""Imports user code from a module name or a file path."""

import hashlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from rlx.adapters import SUITES
from rlx.errors import make_name_error
from rlx.registry.scripts import get_running_script, has_definition, require_main_guard


def load_object(spec: str) -> Any:
    """Return the object that `spec`, `my_module:name` or `path/to/file.py:name`, refers to.

    The working directory is searched for a module too. A file is executed once per process.

    >>> load_object("math:pi")
    3.141592653589793
    """
    location, _, attribute = spec.rpartition(":")
    if not location or not attribute:
        raise ValueError(f"expected my_module:name or my_file.py:name, but got {spec!r}")
    owner: Any = _import_file(location) if location.endswith(".py") else _import_module(location)
    for name in attribute.split("."):
        if hasattr(owner, name):
            owner = getattr(owner, name)
        elif location == "__main__":
            raise ValueError(
                f"{name} was defined in a notebook or a script that is not running: put it in "
                f"a file, and write my_file.py:{attribute} for {spec} in the run's config.toml"
            )
        elif inspect.ismodule(owner) and has_definition(getattr(owner, "__file__", None), name):
            raise ValueError(
                f"{location} does not define {name} when it is imported: move it to the "
                "top level, outside any function or `if`"
            )
        else:
            public_names = [x for x in dir(owner) if not x.startswith("_")]
            raise make_name_error(f"name in {location}", name, public_names)
    return owner


def _append_search_path(directory: Path) -> None:
    """Add `directory` to the end of `sys.path`, so that it shadows no installed package."""
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    importlib.invalidate_caches()


def _import_module(name: str) -> ModuleType:
    if not all(segment.isidentifier() for segment in name.split(".")):
        raise ValueError(f"{name!r} is neither a module name nor a path that ends in .py")
    if name == getattr(sys.modules["__main__"].__spec__, "name", None):  # python -m name
        return sys.modules["__main__"]
    package = name.partition(".")[0]
    if package not in sys.modules and importlib.util.find_spec(package) is None:
        _append_search_path(Path.cwd())
    try:
        spec = None if name in sys.modules else importlib.util.find_spec(name)
        if spec and spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file():
            require_main_guard(Path(spec.origin))
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its imports failed.
        local_modules = [path.stem for path in Path.cwd().glob("*.py")]
        raise make_name_error("suite or module", name, [*SUITES, *local_modules]) from None


def _import_file(location: str) -> ModuleType:
    path = Path(location).expanduser().resolve()
    if not path.is_file():
        siblings = [str(Path(location).with_name(x.name)) for x in path.parent.glob("*.py")]
        raise make_name_error("file", location, siblings)
    if path == get_running_script():
        return sys.modules["__main__"]
    _append_search_path(path.parent)
    # Under its module name, a file shares its classes with other code that imports it.
    spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if spec and spec.origin == str(path):
        return _import_module(path.stem)
    name = f"_rlx_file_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        require_main_guard(path)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
