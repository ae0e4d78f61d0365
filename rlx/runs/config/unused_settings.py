"""Rejects an explicit setting that has no effect given the other settings."""

import itertools
from collections.abc import Mapping
from typing import Any

from rlx.multiplayer.opponents import PAST
from rlx.ppo.optimizer_checks import find_decay_conflict
from rlx.runs.config.schema import FIELDS, Config, merge_layers
from rlx.runs.config.trials import apply_sweep_point

# Each setting that may have no effect, with the keys that decide whether it has one.
_CONTROLLING_KEYS = {
    "learning_rate_decay": ("schedule", "optimizer"),
    "penalty": ("masking",),
    "legality_weight": ("masking",),
    "normalize_integers": ("normalize_obs",),
    "entropy_span": ("entropy_floor",),
    "imitation_steps": ("imitate",),
    **dict.fromkeys(("shaping_scale", "shaping_decay", "shaping_span"), ("potential",)),
    **dict.fromkeys(("pool_size", "pool_span"), ("opponents",)),
    **dict.fromkeys(
        ("validation_episodes", "validation_points"), ("validate", "validation_instances")
    ),
}


def _find_conflict(name: str, config: Config, num_players: int) -> str | None:
    """Return why `name` has no effect at one point of a sweep, or None if it has one."""
    masking = config.settings.get("masking")
    match name:
        case "learning_rate_decay":
            return find_decay_conflict(config.optimizer, config.schedule is not None)
        case "penalty" if masking != "none":
            return 'unless masking is "none"'
        case "legality_weight" if masking != "off-policy":
            return 'unless masking is "off-policy"'
        case "normalize_integers" if not config.settings.get("normalize_obs"):
            return "without normalize_obs"
        case "entropy_span" if config.settings.get("entropy_floor") is None:
            return "without entropy_floor"
        case "imitation_steps" if not config.imitate:
            return "without imitate"
        case "shaping_scale" | "shaping_decay" | "shaping_span" if not config.potential:
            return "without a potential"
        case "pool_size" | "pool_span" if PAST not in config.opponents:
            return f'without the opponent "{PAST}"'
        case "validation_episodes" if config.validation_instances:
            return "with validation_instances, each of which is evaluated once"
        # In a game, these also control how the win rate against random play is measured.
        case "validation_episodes" | "validation_points" if num_players == 1:
            return None if config.has_validation else "without validate"
    return None


def require_effect(name: str, config: Config, num_players: int) -> None:
    """Raise ValueError if `name` differs from its default, but affects no point of the sweep."""
    if name not in _CONTROLLING_KEYS:
        return
    default = FIELDS[name].default
    values = config.sweep.get(name, [(vars(config) | config.settings).get(name, default)])
    sweep = {key: config.sweep[key] for key in _CONTROLLING_KEYS[name] if key in config.sweep}
    conflicts = [
        _find_conflict(
            name, apply_sweep_point(config, dict(zip(sweep, row, strict=True))), num_players
        )
        for row in itertools.product(*sweep.values())
    ]
    if all(conflicts) and any(value != default for value in values):
        raise ValueError(f"{name} has no effect {conflicts[0]}")


def check_unused_settings(
    config: Config, file: Mapping[str, Any], options: Mapping[str, Any], num_players: int
) -> None:
    """Apply `require_effect` to the settings in `options` and in the config `file`.

    A setting in `file` is exempt if it is not swept and `options` override a key that controls it.
    A file that a run wrote is exempt entirely, because it also lists the values of the preset.
    """
    file_keys, option_keys = map(_list_keys, ({} if "made_with" in file else file, options))
    for name, controlling_keys in _CONTROLLING_KEYS.items():
        is_overridden = name not in config.sweep and not option_keys.isdisjoint(controlling_keys)
        if name in option_keys or (name in file_keys and not is_overridden):
            require_effect(name, config, num_players)


def _list_keys(layer: Mapping[str, Any]) -> set[str]:
    swept_keys = merge_layers({"sweep": layer.get("sweep", {})})["sweep"]
    return {key.replace("-", "_") for key in layer} | swept_keys.keys()
