"""The search space: numeric settings, which share a program, and variants, which need their own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlx.errors import make_name_error
from rlx.networks.protocol import get_network_properties
from rlx.ppo import PPO
from rlx.ppo.controllers import is_discrete
from rlx.runs.config import extensions
from rlx.runs.config.schema import (
    SETTINGS,
    SWEEPABLE_NAMES,
    Config,
    ConfigLayer,
    from_toml_value,
    merge_layers,
)
from rlx.runs.tuning.networks import list_network_points
from rlx.runs.tuning.ranges import Interval, NumberList, NumericRange, Scale

Point = dict[str, Any]
"""Values by key, as in a sweep: a setting, a component's name, or an argument `network.NAME`."""

_NAMES = ("network", *SWEEPABLE_NAMES)
_ARGUMENT_PREFIXES = ("network.", "optimizer.", "schedule.", "extension.")
_TASK_SETTINGS = ("total_steps", "validate")
_SLOWER_CHANGES = ("wider network", "more epochs", "smaller batch", "recurrent network")
_MAX_POTENTIALS = 4
_MAX_WIDTH = 512


def apply_point(config: Config, point: Mapping[str, Any]) -> Config:
    """Return `config` with the values of `point`. Another network drops the old one's arguments."""
    layer: ConfigLayer = {}
    for key, value in point.items():
        component, _, argument = key.partition(".")
        if argument:
            layer.setdefault(f"{component}_args", {})[argument] = value
        else:
            layer[key] = value
    return Config.from_layer(merge_layers(config.to_layer(), layer))


def get_value(config: Config, key: str) -> Any:
    """Return the value of the point key `key` in `config`, or None if it has none."""
    component, _, argument = key.partition(".")
    layer = config.to_layer()
    return layer[f"{component}_args"].get(argument) if argument else layer[key]


class SearchSpace:
    """The alternatives to the starting config `start`.

    Args:
        start: The starting config.
        fixed_keys: The point keys that keep their starting value, unless `ranges` has them.
        ranges: The user's ranges by key: a tuple `(low, high)`, or a list of choices.

    Attributes:
        root: The variant that the search starts from. It is empty unless `ranges` exclude `start`.
    """

    def __init__(self, start: Config, fixed_keys: set[str], ranges: Mapping[str, Any]) -> None:
        self.start, self.root = start, Point()
        self._numeric: dict[str, NumericRange] = {}
        self._choices: dict[str, list[Any]] = {}
        for key, values in ranges.items():
            self._add_range(_check_key(start, key), values)
        self._has_potential_flag = "potential" in fixed_keys
        self._excluded = (fixed_keys - {"potential"}) | self._numeric.keys() | self._choices.keys()
        if start.init_from or "network" in self._choices:
            self._excluded |= {"network", *(f"network.{name}" for name in start.network_args)}
        if any(key.startswith("network.") for key in self._excluded):
            self._excluded.add("network")

    def get_numeric_ranges(self, config: Config, ppo: PPO) -> dict[str, NumericRange]:
        """Return the ranges to sample from for the variant with `config` and the trainer `ppo`."""
        rate, scale = config.settings["learning_rate"], config.settings["shaping_scale"] or 1.0
        ranges: dict[str, NumericRange] = {
            "learning_rate": Interval(min(rate or 1, 3e-4), 5e-2, "log"),
            "gamma": Interval(0.8, 0.999, "horizon"),
            "gae_lambda": Interval(0.3, 0.99),
            "entropy_weight": Interval(3e-4, 0.5, "log"),
        }
        if ppo.kl_limit is not None:
            ranges["kl_limit"] = Interval(2e-3, 0.2, "log")
        if ppo.entropy_floor is not None and is_discrete(ppo.env.action_space):
            ranges["entropy_floor"] = Interval(0.0, 1.0)
        if not get_network_properties(ppo.network).separate_critic:
            ranges["value_weight"] = Interval(0.1, 8.0, "log")
        if ppo.env.num_players > 1:  # self-play may need entropy until the end
            ranges["entropy_decay"] = Interval(0.0, 1.0)
        if config.potential:
            ranges["shaping_scale"] = Interval(scale / 10, scale * 10, "log")
        return {k: x for k, x in ranges.items() if k not in self._excluded} | self._numeric

    def list_network_variants(self, ppo: PPO) -> list[Point]:
        """Return the variants with another network than `root`, whose trainer is `ppo`."""
        if "network" in self._choices:
            points = [{"network": name} for name in self._choices["network"]]
        elif "network" in self._excluded:
            points = []
        else:
            points = list_network_points(ppo.env)
            points += [{"network": "recurrent"}] * bool(ppo.env.hidden_information)
        current = self.root.get("network", self.start.network)
        return [self.root | point for point in points if point["network"] != current]

    def iterate_changes(
        self, variant: Point, ppo: PPO, allows_slower: bool = True
    ) -> Iterator[tuple[str, Point]]:
        """Yield a name and a variant for each change to `variant`, the most promising first.

        Without `allows_slower`, skip the default changes that take about twice as long to train.
        """
        config = apply_point(self.start, variant)
        potentials = [] if self._has_potential_flag else [*ppo.env.potentials][:_MAX_POTENTIALS]
        changes = {
            f"{key}={value}": {key: value}
            for key, values in self._choices.items()
            for value in values
            if key != "network"
        }
        for name, change in _list_default_changes(config, ppo, potentials).items():
            if self._excluded.isdisjoint(change) and (allows_slower or name not in _SLOWER_CHANGES):
                changes[name] = change
        for name, change in changes.items():
            if "network" in change:
                yield name, {k: x for k, x in variant.items() if "network" not in k} | change
            elif any(get_value(config, key) != value for key, value in change.items()):
                # Undoing a change gives the earlier variant, whose program exists.
                undone = {
                    k for k in change if "." not in k and change[k] == get_value(self.start, k)
                }
                yield name, {k: x for k, x in (variant | change).items() if k not in undone}

    def _add_range(self, key: str, values: object) -> None:
        is_numeric, start_value = _is_numeric(self.start, key), get_value(self.start, key)
        choices = _list_choices(key, values, is_numeric)
        for value in choices:
            apply_point(self.start, {key: value})  # validates its type
        if is_numeric and None not in choices and len(set(choices)) > 1:
            low, high = float(min(choices)), float(max(choices))
            scale: Scale = "log" if 0 < 10 * low <= high else "linear"
            self._numeric[key] = (
                Interval(low, high, "horizon" if key == "gamma" and high < 1 else scale)
                if isinstance(values, tuple)
                else NumberList(tuple(sorted(map(float, set(choices)))))
            )
            if start_value is None:  # a number in place of None changes the program
                self.root[key] = high
        else:
            self._choices[key] = choices
            if start_value not in choices:
                self.root[key] = choices[0]

    def list_untried_choices(self, variants: Sequence[Point]) -> list[str]:
        """Return the user's choices that none of `variants` has, as KEY=VALUE."""
        return [
            f"{key}={value}"
            for key, values in self._choices.items()
            for value in values
            if all(x.get(key, get_value(self.start, key)) != value for x in variants)
        ]

    def list_extreme_points(self) -> list[Point]:
        """Return points with every choice and both bounds of the user's ranges, for validation."""
        bounds = {key: [x.from_unit(0), x.from_unit(1)] for key, x in self._numeric.items()}
        values_by_key = bounds | self._choices
        return [self.root | {key: x} for key, values in values_by_key.items() for x in values]


def _list_default_changes(config: Config, ppo: PPO, potentials: list[str]) -> dict[str, Point]:
    changes: dict[str, Point] = {f"potential={x}": {"potential": x} for x in (*potentials, None)}
    # A recurrent network needs num_minibatches to divide num_envs.
    fewer_envs = ppo.num_minibatches * max(ppo.num_envs // (4 * ppo.num_minibatches), 1)
    fewer_envs = min(fewer_envs, ppo.num_envs)
    return changes | {
        "wider network": _widen_network(config),
        "more epochs": {"num_epochs": 2 * ppo.num_epochs},
        "smaller batch": {"num_envs": fewer_envs},
        "longer rollout": {"num_envs": fewer_envs, "rollout_length": 4 * ppo.rollout_length},
        "advantages": {"normalize_advantages": not ppo.normalize_advantages},
        "fewer epochs": {"num_epochs": math.ceil(ppo.num_epochs / 2)},
        "recurrent network": {"network": "recurrent"} if config.network == "mlp" else {},
    }


def _widen_network(config: Config) -> Point:
    """Return the arguments that make a built-in network wider, if there are any."""
    names = {"mlp": "hidden", "cnn": "hidden", "recurrent": "memory_size", "entities": "width"}
    names["board"] = "channels" if config.network_args.get("kernels") else "hidden"
    if (name := names.get(config.network)) is None:
        return {}
    defaults = {"hidden": 64, "memory_size": 64, "width": 32, "channels": 32}
    width = config.network_args.get(name, defaults[name])
    if isinstance(width, tuple):
        return {f"network.{name}": tuple(max(min(2 * x, _MAX_WIDTH), x) for x in width)}
    return {f"network.{name}": max(min(2 * width, _MAX_WIDTH), width)}


def _check_key(config: Config, key: str) -> str:
    """Return `key` with a qualified extension field. Raise ValueError if it cannot be searched."""
    if key in _TASK_SETTINGS or key.startswith("env."):
        raise ValueError(f"{key} cannot have a range, because trials must solve the same task")
    if key.startswith("extension."):
        classes = extensions.load_extension_classes(config.extensions)
        return f"extension.{extensions.qualify_field_name(key.partition('.')[2], classes)}"
    if key not in (*SETTINGS, *_NAMES) and not key.startswith(_ARGUMENT_PREFIXES):
        raise make_name_error("setting to tune", key, [*SETTINGS, *_NAMES], "or network.NAME")
    return key


def _is_numeric(config: Config, key: str) -> bool:
    """Return whether `key` is a number that can change without a compilation."""
    if key.startswith("extension."):
        fields = extensions.list_extension_fields(
            extensions.load_extension_classes(config.extensions)
        )
        field = fields[key.partition(".")[2]]
        is_number = type(get_value(config, key)) in (int, float)
        return is_number and field.metadata.get("pytree_node", True)
    return key in SETTINGS and SETTINGS[key].metadata["pytree_node"]


def _list_choices(key: str, values: object, is_numeric: bool) -> list[Any]:
    """Return the choices of a list, or the bounds of a numeric interval."""
    if isinstance(values, list) and values:
        choices = list(from_toml_value(values))
        is_optional = is_numeric or key in SWEEPABLE_NAMES
        return [None if is_optional and x == "none" else x for x in choices]
    if not (isinstance(values, tuple) and _is_interval(values)):
        raise ValueError(
            f"the range of {key} must be a list of choices, or an interval of two finite numbers "
            f"with low < high, not {values!r}"
        )
    if not is_numeric:
        raise ValueError(
            f"each value of {key} needs a compilation, so its range must be a list of choices, "
            f"not the interval {values[0]} to {values[1]}"
        )
    return list(values)


def _is_interval(values: Sequence[Any]) -> bool:
    is_finite = all(isinstance(x, int | float) and math.isfinite(x) for x in values)
    return is_finite and len(values) == 2 and values[0] < values[1]
