"""Resolves options, a config file, the preset and the defaults into one complete config."""

import contextlib
import dataclasses
import math
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlx.backend import get_backend
from rlx.env import Env
from rlx.multiplayer.opponents import PAST, SELF
from rlx.networks.protocol import is_recurrent
from rlx.policy.initialization import infer_network_fields
from rlx.ppo.batch_shape import AUTO, BATCH_SETTINGS, choose_batch_shape
from rlx.registry import make
from rlx.registry.scripts import check_not_importing
from rlx.runs.config import extensions
from rlx.runs.config.accelerator import choose_accelerator_settings
from rlx.runs.config.building import build_network
from rlx.runs.config.import_paths import (
    PRESET,
    get_import_path,
    get_object_spec,
    get_storable_fields,
    make_name_absolute,
    make_paths_absolute,
    parse_run_reference,
)
from rlx.runs.config.schema import SETTINGS, SWEEPABLE_NAMES, Config, ConfigLayer, merge_layers


def resolve_config(
    file: Mapping[str, Any], *options: Mapping[str, Any], inherited: ConfigLayer | None = None
) -> Config:
    """Return a config in which every value is explicit and every path is absolute.

    In increasing precedence, values come from the defaults, the environment's preset,
    `inherited`, `file` and `options`.
    """
    check_not_importing()
    overrides = {key: value for layer in options for key, value in layer.items()}
    swept_keys = merge_layers({"sweep": file.get("sweep", {})})["sweep"]
    file_fields, file = _replace_objects(file)
    override_fields, overrides = _replace_objects(overrides, swept_keys)
    # The default fields of an instance override the preset, but not the file.
    layers: Sequence[ConfigLayer] = file_fields, override_fields, file, overrides
    explicit = Config.from_layer(merge_layers(*layers))
    swept_env_args = {k[4:]: row[0] for k, row in explicit.sweep.items() if k.startswith("env.")}
    env = make(explicit.env, **(explicit.env_args | swept_env_args))
    preset = dict(env.preset)
    if get_backend().prefers_large_batches:
        preset |= choose_accelerator_settings(env, explicit)
    if "optimizer" in explicit.sweep:  # its arguments may not suit the swept optimizers
        preset.pop("optimizer", None)
    defaults = {name: setting.default for name, setting in SETTINGS.items()} | {"network": "mlp"}
    layers = defaults, *_replace_objects(preset, fallback=PRESET), inherited or {}, *layers
    config = _resolve_extensions(Config.from_layer(merge_layers(*layers)), layers)
    sweep = make_paths_absolute(config.sweep)
    for key in sweep.keys() & SWEEPABLE_NAMES:
        sweep[key] = tuple(name and make_name_absolute(name) for name in sweep[key])
    network = infer_network_fields(build_network(config, env), env)
    is_nnx = hasattr(network, "module_class")
    return dataclasses.replace(
        config,
        env=make_name_absolute(config.env),
        env_args=_make_env_args_absolute(config, swept_env_args),
        network=make_name_absolute(config.network),
        network_args=config.network_args if is_nnx else get_storable_fields(network)[0],
        optimizer=make_name_absolute(config.optimizer),
        potential=config.potential and make_name_absolute(config.potential),
        init_from=config.init_from and _resolve_path(config.init_from),
        imitate=config.imitate and _make_agent_absolute(env, config.imitate),
        opponents=tuple(_make_agent_absolute(env, name) for name in config.opponents),
        validation_instances=tuple(map(_resolve_path, config.validation_instances)),
        settings=config.settings | _resolve_batch_shape(config, is_recurrent(network)),
        sweep=sweep,
    )


def _resolve_batch_shape(config: Config, is_recurrent: bool) -> dict[str, int]:
    """Return values for the settings that are "auto", which suit every point of the sweep."""
    if not (automatic := [name for name in BATCH_SETTINGS if config.settings[name] == AUTO]):
        return {}
    instances = extensions.build_extensions(config.extensions, config.extension_args)
    group_size = math.lcm(*(x.reset_group_size for x in instances))
    settings = dict(config.settings)
    settings |= {name: min(config.sweep[name]) for name in config.sweep.keys() & {"total_steps"}}
    swept = {name: config.sweep[name] for name in BATCH_SETTINGS if name in config.sweep}
    # The minibatch count must divide each batch of the sweep, and each size must be its multiple.
    if "num_minibatches" in swept:
        settings["num_minibatches"] = math.lcm(*swept.pop("num_minibatches"))
    largest = {name: max(row) for name, row in swept.items()}
    shape = choose_batch_shape(settings | largest, is_recurrent, group_size)
    divisors = settings | shape | {name: math.gcd(*row) for name, row in swept.items()}
    shape["num_minibatches"] = choose_batch_shape(
        divisors | {"num_minibatches": AUTO}, is_recurrent
    )["num_minibatches"]
    return {name: shape[name] for name in automatic}


def _resolve_extensions(config: Config, layers: Sequence[ConfigLayer]) -> Config:
    """Return `config` with every field of its extensions as an argument `Name.FIELD`.

    `merge_layers` cannot do this, because only the classes show which keys name the same field.
    """
    classes = extensions.load_extension_classes(config.extensions)
    arguments, swept_keys = {}, {}  # both by qualified name
    for layer in map(merge_layers, layers):
        listed = set(map(extensions.get_short_name, layer.get("extensions") or classes))
        owners = {name: classes[name] for name in classes if name in listed}
        swept = {
            k.removeprefix("extension."): k for k in layer["sweep"] if k.startswith("extension.")
        }
        fixed = extensions.flatten_arguments(layer["extension_args"], owners)
        has_removed_extension = not listed.issubset(classes)
        for key in (*fixed, *swept):
            if has_removed_extension and not extensions.match_field_names(key, owners):
                continue
            name = extensions.qualify_field_name(key, owners if has_removed_extension else classes)
            swept_keys[name] = swept.get(key)
            arguments[name] = layer["sweep"][swept[key]][0] if key in swept else fixed[key]
    arguments = make_paths_absolute(arguments)
    instances = extensions.build_extensions(config.extensions, arguments)
    return dataclasses.replace(
        config,
        extensions=tuple(map(make_name_absolute, config.extensions)),
        extension_args={
            f"{name}.{field}": value
            for name, instance in zip(classes, instances, strict=True)
            for field, value in get_storable_fields(instance)[0].items()
        }
        | arguments,
        sweep={
            key: values
            for key, values in config.sweep.items()
            if not key.startswith("extension.") or key in swept_keys.values()
        },
    )


def _make_agent_absolute(env: Env, name: str) -> str:
    if name in (SELF, PAST, "random", *env.named_players):
        return name
    return _resolve_path(name) if parse_run_reference(name) else make_name_absolute(name)


def _resolve_path(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def _make_env_args_absolute(config: Config, swept_env_args: dict[str, Any]) -> dict[str, Any]:
    """Return `config.env_args` with absolute paths.

    A bare name that matches a file counts as a path if the environment fails without that file.
    """
    strict, inclusive = (make_paths_absolute(config.env_args, flag) for flag in (False, True))
    if strict != inclusive:
        name, swept = make_name_absolute(config.env), make_paths_absolute(swept_env_args, True)
        with tempfile.TemporaryDirectory() as empty_directory, contextlib.chdir(empty_directory):
            try:
                make(name, **(strict | swept))
            except (OSError, ValueError):
                return inclusive
    return strict


def _replace_objects(
    layer: Mapping[str, Any], swept_keys: Collection[str] = (), fallback: str | None = None
) -> tuple[ConfigLayer, ConfigLayer]:
    """Return two layers in which names and arguments replace the objects in `layer`.

    The first has all arguments of the objects. The second is `layer` with only their non-default
    arguments that are not in `swept_keys`. `fallback` names an object without an import path.
    """
    all_fields: ConfigLayer = {}
    named = dict(layer)

    def add_arguments(component: str, explicit: Mapping[str, Any]) -> None:
        table = f"{component}_args"
        named[table] = {
            key: value
            for key, value in explicit.items()
            if not {f"{component}.{x}" for x in (key, key.rpartition(".")[2])} & {*swept_keys}
        } | merge_layers({table: layer.get(table, {})})[table]

    for key in ("env", "network", "potential", "optimizer", "imitate"):
        if (source := layer.get(key)) is None or isinstance(source, str | os.PathLike):
            continue
        has_arguments = key not in ("potential", "imitate")
        name, fields, explicit = (
            get_object_spec(source) if has_arguments else (get_import_path(source), {}, {})
        )
        named[key] = _require_name(key, name or fallback)
        if fields:
            all_fields |= {key: named[key], f"{key}_args": fields}
            add_arguments(key, explicit)
    if (opponents := layer.get("opponents")) is not None:
        named["opponents"] = tuple(
            x
            if isinstance(x, str | os.PathLike)
            else _require_name("opponents", get_import_path(x))
            for x in _convert_to_list(opponents)
        )
    if (sources := layer.get("extensions")) is not None:
        all_fields |= extensions.name_extensions(_convert_to_list(sources))
        explicit = extensions.name_extensions(_convert_to_list(sources), explicit_only=True)
        named["extensions"] = explicit["extensions"]
        add_arguments("extension", explicit["extension_args"])
    return all_fields, named


def _convert_to_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _require_name(key: str, name: str | None) -> str:
    if not name:
        raise ValueError(
            f"a run directory stores the {key} by name, so pass a name, or define the object with "
            "class or def (a lambda has no name) at the top level of a file, with numbers and "
            "strings as its arguments"
        )
    return name
