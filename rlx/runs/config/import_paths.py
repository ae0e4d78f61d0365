"""Import paths for user code. A run directory stores these, and never the code itself."""

import dataclasses
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
from flax import linen

from rlx import networks
from rlx.adapters import SUITES
from rlx.adapters.networks import AroundHead, PerItem
from rlx.env import Env
from rlx.extensions import GroupBaseline, ReferenceKL
from rlx.networks.nnx import NNXNetwork
from rlx.ppo.extension import Extension
from rlx.ppo.optimizers import OPTAX_OPTIMIZERS, FactorySpec
from rlx.registry import get_make_arguments
from rlx.registry.scripts import get_running_script
from rlx.runs.config.schema import Config, from_toml_value, to_toml_value

PRESET = "preset"
"""The stored name of a preset's network or potential that has no import path."""
UNNAMED = "unnamed"
"""The stored name of any other component without an import path, from `rlx.runs.save`."""

NETWORKS = {
    "mlp": networks.MLP,
    "cnn": networks.CNN,
    "recurrent": networks.Recurrent,
    "entities": networks.Entities,
    "board": networks.Board,
    "per-item": PerItem,
    "around-head": AroundHead,
}
"""The built-in networks, by their stored names."""
EXTENSIONS = {"reference_kl": ReferenceKL, "group_baseline": GroupBaseline}
"""The built-in extensions, by their stored names."""


def get_import_path(source: object) -> str | None:
    """Return the stored name or import path of a class or function, or None if it has neither."""
    for name, built_in in (NETWORKS | EXTENSIONS | OPTAX_OPTIMIZERS).items():
        if source is built_in:
            return name
    if not (inspect.isclass(source) or inspect.isfunction(source)) or "<" in source.__qualname__:
        return None
    module = sys.modules[source.__module__]
    name, file = module.__name__, getattr(module, "__file__", None)
    package = ".".join(name.split(".")[:2])
    exported = getattr(sys.modules.get(package), source.__name__, None)
    if name.startswith("rlx_envs.") and exported == source:
        name = package  # the public path is stable across releases
    if name == "__main__":  # a later process has a different __main__
        file, spec = get_running_script(), module.__spec__
        name = spec.name if file and spec else name
    # A module outside any package is importable only from its directory, so store its file path.
    is_standalone = "." not in name and not hasattr(module, "__path__")
    return f"{file if file and is_standalone else name}:{source.__qualname__}"


def parse_run_reference(reference: str) -> tuple[str, int | None] | None:
    """Return the directory and steps of `DIR` or `DIR@STEPS`, or None if DIR does not exist."""
    # Unlike pathlib, os.path accepts any string without raising.
    if os.path.isdir(reference):  # noqa: PTH112
        return reference, None
    path, _, steps = reference.rpartition("@")
    return (path, int(steps)) if steps.isdecimal() and os.path.isdir(path) else None  # noqa: PTH112


def get_object_spec(source: object) -> tuple[str | None, dict[str, Any], dict[str, Any]]:
    """Return the name that rebuilds `source`, all its arguments, and its non-default arguments."""
    if call := get_make_arguments(source):
        with suppress(ValueError):  # its fields may be storable although its arguments are not
            return _make_call_spec(*call)
    if isinstance(source, FactorySpec):
        name = source.source if isinstance(source.source, str) else get_import_path(source.source)
        return name, dict(source.arguments), dict(source.arguments)
    if isinstance(source, NNXNetwork):
        return _make_call_spec(get_import_path(source.module_class), source.arguments)
    if isinstance(source, partial):
        positional = inspect.signature(source.func).bind_partial(*source.args).arguments
        return _make_call_spec(get_import_path(source.func), positional | source.keywords)
    if not isinstance(source, Env | Extension | linen.Module):
        return get_import_path(source), {}, {}
    fields, is_complete = get_storable_fields(source)
    defaults = {field.name: field.default for field in dataclasses.fields(source)}
    explicit = {name: x for name, x in fields.items() if x != from_toml_value(defaults[name])}
    return get_import_path(type(source)) if is_complete else None, fields, explicit


def _make_call_spec(
    name: str | None, arguments: Mapping[str, Any]
) -> tuple[str | None, dict[str, Any], dict[str, Any]]:
    storable = from_toml_value(to_toml_value(from_toml_value(arguments)))
    return name, storable, storable


def get_storable_fields(instance: Env | Extension | linen.Module) -> tuple[dict[str, Any], bool]:
    """Return the fields of `instance` that TOML can represent, and whether the rest are default."""
    storable, is_complete = {}, True
    for field in dataclasses.fields(instance):
        is_flax_field = isinstance(instance, linen.Module) and field.name in ("parent", "name")
        if field.init and not is_flax_field:
            try:
                storable[field.name] = from_toml_value(to_toml_value(getattr(instance, field.name)))
            except ValueError:
                is_complete &= getattr(instance, field.name) is field.default
    return storable, is_complete


def make_name_absolute(name: str) -> str:
    """Return the import path `name` in a form that is independent of the working directory."""
    location, _, attribute = name.rpartition(":")
    if location.endswith(".py"):
        return f"{Path(location).expanduser().resolve()}:{attribute}"
    local_file = Path(f"{location}.py").resolve()
    if location.isidentifier() and location not in (*SUITES, "__main__") and local_file.is_file():
        installed = importlib.util.find_spec(location)
        if installed is None or installed.origin == str(local_file):
            return f"{local_file}:{attribute}"
    return name


def make_paths_absolute(value: object, include_bare_names: bool = False) -> Any:
    """Return `value` with the paths of existing files made absolute.

    A string without a dot or a separator counts as a path only if `include_bare_names` is set.
    """
    if isinstance(value, Mapping):
        return {key: make_paths_absolute(item, include_bare_names) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(make_paths_absolute(item, include_bare_names) for item in value)
    is_path = isinstance(value, str) and (include_bare_names or "." in value or os.sep in value)
    return os.path.realpath(str(value)) if is_path and os.path.isfile(str(value)) else value  # noqa: PTH113


def check_no_code_inside(run_directory: Path, config: Config) -> None:
    """Raise ValueError if a name in `config` would import a file inside `run_directory`."""
    agents = config.imitate, *config.opponents
    runs = map(parse_run_reference, filter(None, (config.init_from, *agents)))
    sources = [(run[0], Path(run[0])) for run in runs if run]  # their configs name code too
    names = config.env, config.network, config.potential, config.optimizer, *config.extensions
    # A factory may pass an argument to `gymnasium.make` or `rlx.make`, which import by name.
    arguments = jax.tree.leaves([list(config.env_args.values()), list(config.sweep.values())])
    for name in (x for x in (*names, *agents, *arguments) if isinstance(x, str)):
        # Gymnasium imports the module in `gymnasium:module:Name`, so check every segment.
        for location in {name.rpartition(":")[0], *name.split(":")[:-1]} - {""}:
            sources += [(name, file) for file in _list_source_files(location)]
    for name, path in sources:
        if path.resolve().is_relative_to(run_directory.resolve()):
            raise ValueError(
                f"{name} is inside the run directory {run_directory}, and code stored in a run "
                "is never executed: move it outside that directory"
            )


def _list_source_files(location: str) -> list[Path]:
    """Return every file that importing `location` might execute, except the running script."""
    parts = location.split(".")
    candidates = (
        f"{Path(base, *parts[:depth], *init)}{suffix}"
        for base in (".", *sys.path)
        for depth in range(1, len(parts) + 1)
        for init in ((), ("__init__",))
        for suffix in importlib.machinery.all_suffixes()
    )
    files = [location] if location.endswith(".py") else filter(os.path.isfile, candidates)
    paths = [Path(file).expanduser() for file in files]
    return [path for path in paths if path.resolve() != get_running_script()]
