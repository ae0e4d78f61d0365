"""The base class and the validation that the gymnax and jumanji adapters share."""

from collections.abc import Callable, Mapping
from functools import cache
from numbers import Integral
from typing import Any

import jax
from flax import struct
from jax.tree_util import Partial

from rlx.adapters.env_factory import EnvFactory
from rlx.adapters.masks import find_mask_attributes, looks_like_mask
from rlx.adapters.presets import get_accelerator_preset, get_preset
from rlx.env import Env, Potential
from rlx.spaces import Space
from rlx.types import PyTree, State


def require_single_player(name: str, num_players: object) -> None:
    """Raise ValueError if `num_players` exceeds 1, for a suite that has no current player."""
    if isinstance(num_players, Integral) and int(num_players) > 1:
        raise ValueError(
            f"{name} has num_players = {num_players}, but its suite's API has no turns, so one "
            "player would make every move: write it as an rlx.Env or a pgx game for self-play, or "
            "set num_players = 1 if it moves the other players itself"
        )


def reject_ignored_mask(env: object, outputs: PyTree, space: Space, hint: str) -> None:
    """Raise ValueError if an attribute of `env` or a leaf of `outputs` looks like a mask."""
    candidates = [*find_mask_attributes(env)] + [
        (jax.tree_util.keystr(path, simple=True, separator="."), leaf)
        for path, leaf in jax.tree.leaves_with_path(outputs)
    ]
    for path, value in candidates:
        if any(looks_like_mask(name, value, space) for name in path.split(".")):
            raise ValueError(
                f"{type(env).__name__}'s {path} looks like an action mask, but would be ignored: "
                f"{hint}, with True for each legal action (or for all, to train without a mask)"
            )


@cache  # one function per name, so that equal trainers share their compiled programs
def _make_potential_lookup(name: str) -> Callable[[EnvFactory, State], Any]:
    return lambda factory, state: factory.build_env().potentials[name](state)


class SuiteEnv(Env):
    """An adapter that forwards the optional members of `rlx.Env` from the wrapped object."""

    factory: EnvFactory
    space: Space = struct.field(pytree_node=False)

    @property
    def action_space(self) -> Space:
        return self.space

    @property
    def potentials(self) -> Mapping[str, Potential]:
        potentials = getattr(self.factory.template, "potentials", {})
        if not self.factory.leaves:
            return potentials
        # The template has default values instead of the swept arguments.
        return {name: Partial(_make_potential_lookup(name), self.factory) for name in potentials}

    @property
    def named_players(self) -> Mapping[str, Callable[..., Any]]:
        return getattr(self.factory.build_env(), "named_players", {})

    @property
    def hidden_information(self) -> bool | None:
        return getattr(self.factory.template, "hidden_information", None)

    @property
    def preset(self) -> dict[str, Any]:
        return getattr(self.factory.template, "preset", None) or get_preset(*self._preset_key)

    @property
    def accelerator_preset(self) -> dict[str, Any]:
        template = self.factory.template
        default = {} if hasattr(template, "preset") else get_accelerator_preset(*self._preset_key)
        return getattr(template, "accelerator_preset", default)

    @property
    def _preset_key(self) -> tuple[str, str]:
        """The name of the suite, and the environment's name in that suite."""
        raise NotImplementedError
