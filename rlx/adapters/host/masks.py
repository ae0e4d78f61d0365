"""Finding, reading and validating the action mask of a Python environment."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import gymnasium
import numpy as np

from rlx.adapters.host import actions, api, observations
from rlx.adapters.masks import find_mask_attributes, is_mask_name, looks_like_mask
from rlx.spaces import Discrete, Heads, Space
from rlx.types import Mask, Observation

MaskFrom = str | Literal[False] | None
"""The name of the mask. None searches for the default names, and False disables the mask."""

_FORMAT_HINT = "use True or 1 for each legal action, and False or 0 for each illegal action"


class MaskSource(NamedTuple):
    """The name of a method or an attribute, or the key path of an entry in `info` or `obs`."""

    location: Literal["method", "attribute", "info", "obs"]
    path: tuple[Any, ...]

    def __str__(self) -> str:
        if self.location in ("info", "obs"):
            return observations.format_path(self.location, self.path)
        return f"{self.path[0]}()" if self.location == "method" else f"self.{self.path[0]}"

    def read_mask(self, env: gymnasium.Env, obs: Observation, info: api.Info) -> Mask:
        """Return the current mask of `env`, in the environment's format."""
        if self.location == "method":
            return env.get_wrapper_attr(self.path[0])()
        if self.location == "attribute":
            return env.get_wrapper_attr(self.path[0])
        value = info if self.location == "info" else obs
        try:
            for key in self.path:
                value = value[key]
        except KeyError:
            raise ValueError(
                f"the mask {self} is missing: reset and every step must return it"
            ) from None
        return value


# The conventions of MaskablePPO and Gymnasium take precedence over other sources.
_PREFERRED_SOURCES = (
    MaskSource("method", ("action_masks",)),
    MaskSource("info", ("action_mask",)),
    MaskSource("obs", ("action_mask",)),
)


def _iter_entries(
    location: Literal["info", "obs"], tree: object, name: str | None, path: tuple[Any, ...] = ()
) -> Iterator[tuple[MaskSource, object]]:
    """Yield each nested entry of `tree` whose key is `name` or suggests a mask."""
    if isinstance(tree, dict | tuple | Mapping):
        for key, value in enumerate(tree) if isinstance(tree, tuple) else tree.items():
            if key == name or is_mask_name(key):
                yield MaskSource(location, (*path, key)), value
            if isinstance(value, dict):
                yield from _iter_entries(location, value, name, (*path, key))


def _iter_candidates(
    env: gymnasium.Env, obs: Observation, info: api.Info, name: str | None = None
) -> Iterator[tuple[MaskSource, object]]:
    """Yield each attribute of `env` and each entry whose name is `name` or suggests a mask."""
    for layer in api.list_layers(env):
        named = [(name, getattr(layer, name))] if name and hasattr(layer, name) else []
        for attribute, value in [*named, *find_mask_attributes(layer)]:
            yield MaskSource("method" if callable(value) else "attribute", (attribute,)), value
    yield from _iter_entries("info", info, name)
    yield from _iter_entries("obs", obs, name)


def find_mask_source(
    env: gymnasium.Env, obs: Observation, info: api.Info, space: Space, mask_from: MaskFrom
) -> MaskSource | None:
    """Return the source that `mask_from` selects in `env`, whose reset gave `obs` and `info`."""
    if mask_from is False:
        return None
    names = (mask_from,) if mask_from else ("action_masks", "action_mask")
    sources = [
        source
        for source, value in _iter_candidates(env, obs, info, mask_from)
        if source.path[-1] in names and value is not None
    ]
    if mask_from and not sources:
        raise ValueError(
            f"mask_from must name a method or attribute of {api.get_env_name(env)}, or a key in "
            f"the info or the observation of its reset, not {mask_from!r}"
        )
    if sources and not space.is_maskable:
        raise ValueError(
            f"{api.get_env_name(env)} has the mask {sources[0]}, but continuous actions cannot be "
            "masked: pass the environment argument mask_from=False to train without it"
        )
    return next((source for source in (*_PREFERRED_SOURCES, *sources) if source in sources), None)


def reject_ignored_mask(
    env: gymnasium.Env, obs: Observation, info: api.Info, space: Space, info_only: bool
) -> None:
    """Raise ValueError if `env`, which has no mask source, has a value that looks like a mask."""
    for source, value in (
        _iter_entries("info", info, None) if info_only else _iter_candidates(env, obs, info)
    ):
        if looks_like_mask(source.path[-1], value, space):
            raise ValueError(
                f"{api.get_env_name(env)}'s {source} looks like an action mask, but would be "
                "ignored. If reset also provides it and True means legal, pass the environment "
                f"argument mask_from={source.path[-1]!r}. Otherwise define action_masks(), or pass "
                "mask_from=False to train without a mask"
            )


def is_per_head(mask: Mask, space: Heads) -> bool:
    """Return whether `mask` is a sequence with one array for each head of `space`."""
    has_length = isinstance(mask, tuple | list) and len(mask) == len(space.sizes)
    return has_length and all(np.ndim(head) for head in mask)


def is_flat(mask: Mask) -> bool:
    """Return whether `mask` is an array or a list of scalars."""
    return isinstance(mask, np.ndarray) or (isinstance(mask, list) and all(map(np.isscalar, mask)))


def flatten_mask(mask: Mask, codec: actions.ActionCodec, source: MaskSource) -> np.ndarray:
    """Return `mask`, in any supported format, as bool [codec.space.mask_size]."""
    if is_flat(mask) and codec.is_composite:
        return _flatten_part(mask, Discrete(codec.space.mask_size), source)
    parts = actions.iter_mask_parts(codec.native, codec.space, mask)
    return np.concatenate([_flatten_part(part, space, source) for part, space in parts])


def _flatten_part(mask: Mask, space: Heads, source: MaskSource) -> np.ndarray:
    if is_per_head(mask, space):
        if len(mask) > 1 and (sizes := tuple(map(np.size, mask))) != space.sizes:
            raise ValueError(
                f"the heads of the mask {source} must have sizes {space.sizes}, not {sizes}: "
                f"{_FORMAT_HINT}"
            )
        mask = np.concatenate(mask, axis=None)
    try:
        array = np.asarray(mask).ravel()
    except ValueError:  # a ragged list
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"the mask {source} must be an array or a list, not {mask!r}: {_FORMAT_HINT}"
        )
    if len(array) != space.num_logits:
        raise ValueError(
            f"the mask {source} must have {space.num_logits} entries, not {len(array)}: "
            f"{_FORMAT_HINT}, not a list of indices"
        )
    flags = array.astype(bool, copy=False)
    if array.dtype != bool and (flags != array).any():
        raise ValueError(
            f"the mask {source} must be binary, but contains {array[flags != array][0]}, like an "
            f"additive mask or a list of indices: {_FORMAT_HINT}"
        )
    return flags
