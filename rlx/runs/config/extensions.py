"""Converts between `rlx.Extension` instances and the keys `extensions` and `extension_args`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rlx.errors import check_arguments, make_name_error, replace_none_with_string
from rlx.ppo.extension import Extension
from rlx.registry import load_object
from rlx.runs.config.import_paths import EXTENSIONS, UNNAMED, get_object_spec, make_name_absolute
from rlx.runs.config.schema import ConfigLayer

ExtensionClasses = dict[str, type[Extension]]
"""Extension classes by short name: `reference_kl`, or `Class` for `my_file.py:Class`."""


def get_short_name(name: str) -> str:
    """Return the part of the extension `name` that qualifies its fields."""
    return name.rpartition(":")[2]


def load_extension_classes(names: Sequence[str]) -> ExtensionClasses:
    """Return the classes that `names` refer to."""
    classes: ExtensionClasses = {}
    for name in names:
        if ":" not in name and name not in EXTENSIONS:
            raise make_name_error("extension", name, EXTENSIONS, "or my_file.py:Class")
        loaded = EXTENSIONS.get(name) or load_object(name)
        # `name` may come from an untrusted config, so instantiate only extensions.
        if not (isinstance(loaded, type) and issubclass(loaded, Extension)):
            raise ValueError(f"the extension {name} is not a subclass of rlx.Extension")
        if get_short_name(name) in classes:
            raise ValueError(f"extensions must have distinct class names, but {name} repeats one")
        classes[get_short_name(name)] = loaded
    return classes


def list_extension_fields(classes: ExtensionClasses) -> dict[str, dataclasses.Field[Any]]:
    """Return the configurable fields of `classes`, by their qualified names `Name.FIELD`."""
    return {
        f"{name}.{field.name}": field
        for name, extension_class in classes.items()
        for field in dataclasses.fields(extension_class)
        if field.init and field.name != "_class"
    }


def match_field_names(key: str, classes: ExtensionClasses) -> list[str]:
    """Return the qualified names that `key`, which is `FIELD` or `Name.FIELD`, may refer to."""
    return [x for x in list_extension_fields(classes) if f".{x}".endswith(f".{key}")]


def qualify_field_name(key: str, classes: ExtensionClasses) -> str:
    """Return `key` as `Name.FIELD`. Raise ValueError if it is unknown or ambiguous."""
    if not (matches := match_field_names(key, classes)):
        known = [x if "." in key else x.rpartition(".")[2] for x in list_extension_fields(classes)]
        raise make_name_error("extension field", key, known)
    if matches[1:]:
        raise ValueError(f"the extension field {key} is ambiguous: write {' or '.join(matches)}")
    return matches[0]


def flatten_arguments(table: Mapping[str, Any], classes: ExtensionClasses) -> dict[str, Any]:
    """Return `table` with the key `Name.FIELD` for each entry of a nested table `Name`."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_nested = key in classes and isinstance(value, dict)
        flat |= {f"{key}.{x}": value[x] for x in value} if is_nested else {key: value}
    return {key.replace("-", "_"): value for key, value in flat.items()}


def build_extensions(names: Sequence[str], arguments: Mapping[str, Any]) -> tuple[Extension, ...]:
    """Return the instances for `names`. Of two `arguments` for one field, the later applies.

    `UNNAMED` is skipped: such a run cannot resume, and acting needs no extension.
    """
    classes = load_extension_classes([name for name in names if name != UNNAMED])
    fields: dict[str, dict[str, Any]] = {name: {} for name in classes}
    for key, value in flatten_arguments(arguments, classes).items():
        name, _, field = qualify_field_name(key, classes).rpartition(".")
        fields[name][field] = value
    for name, extension_class in classes.items():
        check_arguments(extension_class, fields[name])
    return tuple(cls(**replace_none_with_string(cls, fields[x])) for x, cls in classes.items())


def name_extensions(
    extensions: Sequence[object], fallback: str | None = None, explicit_only: bool = False
) -> ConfigLayer:
    """Return the keys `extensions` and `extension_args` for instances, classes or names.

    Args:
        extensions: The extensions.
        fallback: The name for an extension that a config cannot rebuild. If None, that raises.
        explicit_only: Whether to omit the fields that have their default values.
    """
    names: list[str] = []
    arguments: dict[str, Any] = {}
    for source in extensions:
        name, fields, explicit = (
            (source, {}, {}) if isinstance(source, str) else get_object_spec(source)
        )
        if fallback and name and get_short_name(name) in map(get_short_name, names):
            name = None  # qualified field names could not distinguish two instances of one class
        if not (stored_name := name or fallback):
            raise ValueError(
                f"a run directory stores each extension by name, but {type(source).__name__} has "
                "none: define its class at the top level of a file, and set its fields only to "
                "numbers and strings"
            )
        names.append(make_name_absolute(stored_name))
        if name:
            selected = explicit if explicit_only else fields
            arguments |= {f"{get_short_name(name)}.{x}": selected[x] for x in selected}
    return {"extensions": tuple(names), "extension_args": arguments}
