"""The default action mask, and the detection of masks that have a nonstandard name."""

import inspect
import re
from collections.abc import Hashable, Iterator
from functools import cached_property, lru_cache
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from rlx.spaces import Box, Discrete, Heads, Space
from rlx.types import Mask, PyTree

_LEGAL = "((il)?legal|(in)?valid|(un)?avail(able)?|(dis)?allowed|(in)?feasible|possible|forbidden)"
_GETTER = "((get|compute|calc|calculate|current|make)_)*"
_ACTION = "(act|action|move)"
_EXPLICIT_NAME = re.compile(
    f"{_GETTER}({_LEGAL}_?{_ACTION}s|{_LEGAL}_?masks?|({_LEGAL}_?)?{_ACTION}s?_?masks?(_fn)?)"
)
_AMBIGUOUS_NAME = re.compile(f"{_GETTER}({_LEGAL}|masks?)")


def make_all_legal_mask(space: Space) -> Mask:
    """Return the mask that allows every action of a Box, Discrete or MultiDiscrete `space`."""
    if isinstance(space, Box):
        return Box.MASK
    heads = tuple(jnp.ones(size, bool) for size in cast(Heads, space).sizes)
    return heads[0] if isinstance(space, Discrete) else heads


def _to_snake_case(name: Hashable) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", str(name)).lower()


@lru_cache(maxsize=4096)
def is_mask_name(name: Hashable) -> bool:
    """Return whether `name` is a plausible public name for an action mask."""
    name = _to_snake_case(name)
    matches = "mask" in name or _EXPLICIT_NAME.fullmatch(name) or _AMBIGUOUS_NAME.fullmatch(name)
    return bool(matches) and not name.startswith("_")


def looks_like_mask(name: Hashable, value: PyTree, space: Space) -> bool:
    """Return whether `value`, a method or data called `name`, is probably an action mask.

    An explicit name such as `legal_actions` suffices. Data with an ambiguous name such as `mask`
    must also have one entry per action of `space`, which excludes most image and sequence masks.
    """
    if not space.is_maskable or not is_mask_name(name):
        return False
    name = _to_snake_case(name)
    if callable(value):
        return bool(_EXPLICIT_NAME.fullmatch(name) or _AMBIGUOUS_NAME.fullmatch(name))
    if _EXPLICIT_NAME.fullmatch(name):
        return isinstance(value, list | tuple | set | dict | range) or np.ndim(value) > 0
    return bool(sum(map(np.size, jax.tree.leaves(value))) == space.mask_size > 1)


def find_mask_attributes(env: object) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each attribute of `env` that satisfies `is_mask_name`."""
    for name in filter(is_mask_name, dir(env)):
        # Reading a cached property would cache its value too early.
        if not isinstance(inspect.getattr_static(env, name, None), cached_property):
            yield name, getattr(env, name, None)
