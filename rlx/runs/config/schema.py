"""The config of a run: its keys and types, and its serialization as config.toml."""

import dataclasses
import math
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import numpy as np
import tomli_w

from rlx.errors import make_name_error
from rlx.ppo.batch_shape import BATCH_SETTINGS, is_auto
from rlx.ppo.settings import Constraint, Settings, declare_setting

MAX_TRIALS = 100_000
MAX_FILE_BYTES = 2**20

COMPONENTS = ("env", "network", "optimizer", "schedule", "extension")
"""The components that take arguments, in the table `COMPONENT_args`."""
TABLES = (*(f"{component}_args" for component in COMPONENTS), "cost_limits", "sweep")
TABLE_PREFIXES = {name: f"{name.removesuffix('_args')}." for name in TABLES if name != "sweep"}
"""The prefix by which a sweep or a manifest names the entries of each table."""
SWEEPABLE_NAMES = ("potential", "optimizer", "schedule")
"""The keys besides the settings that a sweep may vary."""

ConfigLayer = dict[str, Any]
"""A subset of the keys of a config file, with their values."""

_TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}


def _make_lower_bound(minimum: float) -> Constraint:
    return (lambda x: x >= minimum), f"at least {minimum}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The components, logging, checkpoints and devices of a run."""

    network: str = declare_setting("mlp")
    """mlp, cnn, recurrent, entities, board, or a flax linen or NNX module as my_file.py:Class."""
    potential: str | None = declare_setting(None, "after_failure")
    """A name in the environment's potentials, or a function as my_module:function."""
    optimizer: str = declare_setting("adam", added=(0, "adam"))
    """An optax optimizer, such as adamw, lion or muon, or a factory as my_file.py:function."""
    schedule: str | None = declare_setting(None, added=(0, None))
    """An optax schedule, such as cosine or warmup_cosine. It replaces learning_rate_decay."""
    init_from: str | None = declare_setting(None, "allow")
    """A run, as DIR or DIR@STEPS, whose network and parameters initialize this run."""
    imitate: str | None = declare_setting(None, "allow")
    """An agent to imitate first: one of ENV's named players, a run, or my_file.py:function."""
    imitation_steps: int | None = declare_setting(None, "allow", _make_lower_bound(1))
    """Environment steps of imitation, in addition to total_steps. By default, about a tenth."""
    opponents: tuple[str, ...] = declare_setting(())
    """The training opponents in a game: self, past, and any agents. By default, only self."""
    opponent_weights: tuple[float, ...] = declare_setting((), "warn")
    """The relative sampling probability of each opponent. By default, uniform."""
    validation_episodes: int = declare_setting(64, "reject", _make_lower_bound(1))
    """With validate, the number of held-out episodes in each validation."""
    validation_instances: tuple[str, ...] = declare_setting(())
    """Files or directories of held-out instances, to validate on instead of seeded episodes."""
    validation_points: int | None = declare_setting(None, "allow", _make_lower_bound(1))
    """The number of validations. By default up to 20, limited by their cost."""
    workers: int = declare_setting(0, "allow", _make_lower_bound(0))
    """The number of worker processes that step a Python environment."""
    seed: int = declare_setting(0, "reject", _make_lower_bound(0))
    """The first seed."""
    seeds: int = declare_setting(1, "reject", _make_lower_bound(1))
    """The number of consecutive seeds to train."""
    log_points: int = declare_setting(100, "allow", _make_lower_bound(1))
    """The number of evenly spaced metric rows for each trial."""
    checkpoint_seconds: float = declare_setting(60.0, "allow", _make_lower_bound(0))
    """The interval between checkpoints. The newest two are kept."""
    milestones: int = declare_setting(4, "allow", _make_lower_bound(0))
    """The number of evenly spaced permanent checkpoints."""
    tensorboard: bool = declare_setting(False, "allow")
    """Also write the metrics for TensorBoard."""
    devices: int | None = declare_setting(None, "allow", _make_lower_bound(1))
    """The maximum number of devices. By default all; a CPU is split into one for each trial."""
    memory_limit: float | None = declare_setting(None, "allow", _make_lower_bound(1e-6))
    """The GiB to use on each device. By default, 90% of its memory."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Options):
    """The complete definition of a run: the fields of `Options`, and the following.

    Attributes:
        env: A name that `rlx.make` accepts.
        env_args: The keyword arguments of the environment.
        network_args: The fields of the network.
        optimizer_args: The arguments of the optimizer, except the learning rate.
        schedule_args: The arguments of the schedule.
        extensions: The extensions: "reference_kl", "group_baseline" or "my_file.py:Class".
        extension_args: Their fields, as `Name.FIELD`, or as `FIELD` if only one extension has it.
        cost_limits: The limit of each counter. None removes the limit that a preset sets.
        settings: The fields of `rlx.ppo.Settings`. In a file they are top-level keys.
        sweep: The values of each swept key: a setting, a name, or an argument such as `env.NAME`.
    """

    env: str
    env_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    network_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    optimizer_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    schedule_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    extensions: tuple[str, ...] = declare_setting((), added=(1, ()))
    extension_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    cost_limits: dict[str, Any] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    sweep: dict[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for option in dataclasses.fields(Options):
            value, (is_valid, expected) = getattr(self, option.name), option.metadata["constraint"]
            if isinstance(value, int | float) and not is_valid(value):
                raise ValueError(f"{option.name} must be {expected}, not {value}")
        if self.seed + self.seeds > 2**32:
            raise ValueError(
                f"seeds must stay below 2^32, but seed={self.seed}, seeds={self.seeds}"
            )
        if self.num_trials > MAX_TRIALS:
            raise ValueError(
                f"seeds and sweep may give at most {MAX_TRIALS:,} trials, not {self.num_trials:,}"
            )

    @classmethod
    def from_layer(cls, layer: ConfigLayer) -> "Config":
        """Return the config for `layer`, which must be a result of `merge_layers`."""
        if "env" not in layer:
            raise ValueError("env is required: `rlx list` shows the available environments")
        settings = {key: value for key, value in layer.items() if key in SETTINGS}
        return cls(settings=settings, **{key: layer[key] for key in layer.keys() - settings.keys()})

    @property
    def has_validation(self) -> bool:
        """Whether `validate` or `validation_instances` is set."""
        return bool(self.settings.get("validate") or self.validation_instances)

    @property
    def num_trials(self) -> int:
        """The number of seeds times the number of sweep points."""
        return self.seeds * math.prod(len(values) for values in self.sweep.values())

    def to_layer(self) -> ConfigLayer:
        """Return all keys of a config file. This is the inverse of `from_layer`."""
        fields = {key: value for key, value in vars(self).items() if key != "settings"}
        return {"env": self.env, **fields, **self.settings}

    def to_toml(self, made_with: Mapping[str, object]) -> str:
        """Return the contents of config.toml, with the version metadata `made_with`."""
        return tomli_w.dumps(to_toml_value(self.to_layer() | {"made_with": made_with}))


SETTINGS = {field.name: field for field in dataclasses.fields(Settings)}
FIELDS = {x.name: x for x in dataclasses.fields(Config) if x.name != "settings"} | SETTINGS
"""The dataclass field of each top-level key of a config file."""


def read_toml(path: str | os.PathLike[str]) -> ConfigLayer:
    """Return the contents of the TOML file at `path`."""
    if Path(path).stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} exceeds the size limit of 1 MiB for a config file")
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from None


def merge_layers(*layers: Mapping[str, Any]) -> ConfigLayer:
    """Validate the keys and types of `layers`, and merge them. Later layers take precedence."""
    merged: ConfigLayer = {name: {} for name in TABLES}
    for layer in map(_validate_layer, layers):
        for key in ("network", "optimizer", "schedule"):  # a replacement has other parameters
            if key in merged and layer.get(key, merged[key]) != merged[key]:
                merged[f"{key}_args"] = {}
        if layer.get("opponents", merged.get("opponents")) != merged.get("opponents"):
            merged["opponent_weights"] = ()
        fixed = {
            *layer,
            *(x + name for table, x in TABLE_PREFIXES.items() for name in layer.get(table, ())),
        }
        merged["sweep"] = {key: row for key, row in merged["sweep"].items() if key not in fixed}
        merged |= layer | {name: merged[name] | layer.get(name, {}) for name in TABLES}
    return merged


def _validate_layer(layer: Mapping[str, Any]) -> ConfigLayer:
    validated = {}
    for spelling, value in layer.items():
        if (key := spelling.replace("-", "_")) in validated:
            raise ValueError(f"{key} is set twice")
        if key in BATCH_SETTINGS and is_auto(value):
            validated[key] = value
        elif key in FIELDS:
            validated[key] = _convert_value(key, from_toml_value(value))
        elif key != "made_with":
            if isinstance(value, Mapping) and value.keys() & FIELDS.keys():
                raise ValueError(f"unknown table [{spelling}]: put its keys at the top of the file")
            raise make_name_error("setting", spelling, FIELDS)
    return validated


def _convert_value(key: str, value: Any) -> Any:
    """Return `value` converted to the type of `key`. `Settings` and `Config` check its range."""
    annotation = FIELDS[key].type
    members = get_args(annotation) or (annotation,)
    if key in TABLES:
        if not isinstance(value, dict):
            raise ValueError(f"{key} must be a table of names and values, not {value!r}")
        return _validate_sweep(value) if key == "sweep" else value
    if get_origin(annotation) is tuple:
        items, takes_strings = value if isinstance(value, tuple) else (value,), str in members
        if not all(isinstance(item, str if takes_strings else int | float) for item in items):
            expected = "paths or names" if takes_strings else "numbers"
            raise ValueError(f"{key} must be a list of {expected}, not {value!r}")
        return items
    if value in (None, "none") and {type(None), "none"} & set(members):
        return "none" if "none" in members else None  # the command line parses "none" as None
    target: Any = members[0] if members[0] in _TYPE_DESCRIPTIONS else str  # a Literal has strings
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    is_valid = {int: is_number and value % 1 == 0, float: is_number}
    if not is_valid.get(target, isinstance(value, target)):
        raise ValueError(f"{key} must be {_TYPE_DESCRIPTIONS[target]}, not {value!r}")
    return target(value)


def _validate_sweep(sweep: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
    validated = {}
    for key, values in flatten_table(sweep).items():
        if not (isinstance(values, tuple) and values):
            raise ValueError(f"the sweep over {key} needs a list of values, not {values!r}")
        if (key in SETTINGS and key != "validate") or key in SWEEPABLE_NAMES:
            values = tuple(_convert_value(key, value) for value in values)
        elif key in ("seed", "seeds"):
            raise ValueError("seeds are not swept: set seed to the first, and seeds to the count")
        elif not key.startswith(tuple(TABLE_PREFIXES.values())):
            known = [*SETTINGS, *SWEEPABLE_NAMES, f"env.{key}"]
            known += [key.replace("cost_limit.", "cost_limits.")] * key.startswith("cost_limit.")
            raise make_name_error("setting to sweep", key, known, "or env.NAME, cost_limits.NAME")
        if len(set(map(repr, values))) < len(values):
            raise ValueError(f"the sweep over {key} repeats a value: {values!r}")
        validated[key] = values
    return validated


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `table` with dotted keys. TOML parses an unquoted `env.slip` as a nested table."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        key = prefix + name.replace("-", "_")
        flat |= flatten_table(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return flat


def from_toml_value(value: object) -> Any:
    """Return `value` with hashable tuples for lists and arrays, and with None for "None"."""
    if isinstance(value, Mapping):
        return {key: from_toml_value(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        value = np.asarray(value).tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(from_toml_value, value))
    return None if value == "None" else value


def to_toml_value(value: object) -> Any:
    """Return `value` in TOML's types. Raise ValueError if TOML cannot represent it."""
    if isinstance(value, Mapping):
        return {key: to_toml_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_toml_value, value))
    if value is None or isinstance(value, str | int | float):
        return "None" if value is None else value
    raise ValueError(f"a config value must be a number, a string or a list of them, not {value!r}")
