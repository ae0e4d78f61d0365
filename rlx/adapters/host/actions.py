"""Converting Gymnasium action spaces to rlx's, and actions and masks to and from flat arrays."""

import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces as gym_spaces

from rlx import spaces
from rlx.env import Categories
from rlx.spaces.discrete import MAX_SEPARATE_HEADS
from rlx.types import Action, Mask


def get_categories(space: gym_spaces.Space) -> Categories | None:
    """Return the categories of a Discrete or MultiDiscrete `space`, and None for other spaces."""
    if not isinstance(space, gym_spaces.Discrete | gym_spaces.MultiDiscrete):
        return None
    sizes = space.n if isinstance(space, gym_spaces.Discrete) else space.nvec
    sizes, start = (tuple(np.ravel(x).tolist()) for x in (sizes, space.start))
    return Categories(sizes, start, space.shape)


def convert_space(space: gym_spaces.Space) -> spaces.Space:
    """Return the rlx space for `space`. A long Tuple of equal parts becomes a `MultiDiscrete`."""
    if isinstance(space, gym_spaces.Discrete):
        return spaces.Discrete(int(space.n), int(space.start))
    if categories := get_categories(space):
        return spaces.MultiDiscrete(*categories)
    if isinstance(space, gym_spaces.MultiBinary):
        return spaces.MultiDiscrete((2,) * math.prod(space.shape), shape=space.shape)
    if isinstance(space, gym_spaces.Box) and np.issubdtype(space.dtype, np.floating):
        return spaces.Box(space.low, space.high, space.shape)
    if isinstance(space, gym_spaces.Dict):
        return spaces.Dict({name: convert_space(part) for name, part in space.items()})
    if isinstance(space, gym_spaces.Tuple):
        parts, count = list(map(convert_space, space)), len(space)
        if (
            count > MAX_SEPARATE_HEADS
            and len(set(parts)) == 1
            and isinstance(part := parts[0], spaces.Heads)
        ):
            return spaces.MultiDiscrete(
                part.sizes * count, part.start * count, (count, *part.shape)
            )
        return spaces.Tuple(parts)
    raise ValueError(
        "action_space must be Discrete, MultiDiscrete, MultiBinary, a float Box, or a Tuple or "
        f"Dict of those, not {space}"
    )


class ActionCodec:
    """The conversions of actions and masks for the Gymnasium action space `native`.

    A flat mask concatenates the flags of the discrete parts, in Gymnasium's order of the parts.
    """

    def __init__(self, native: gym_spaces.Space) -> None:
        self.native, self.space = native, convert_space(native)
        self.is_composite = isinstance(native, gym_spaces.Dict | gym_spaces.Tuple)
        self._shapes, counter = jax.eval_shape(lambda: self.space.no_action), itertools.count()
        # For each leaf of an action, the indices of its elements in the encoded vector.
        self._indices = jax.tree.map(
            lambda leaf: np.fromiter(counter, int, leaf.size).reshape(leaf.shape), self._shapes
        )
        self._dtypes: dict[tuple[type, np.dtype], np.dtype] = {}

    def encode_action(self, action: Action) -> jax.Array:
        """Return `action` as an int32 vector, in which each float is stored as its bit pattern."""
        action = jax.tree.map(lambda leaf, x: jnp.asarray(x, leaf.dtype), self._shapes, action)
        return jnp.concatenate([x.ravel().view(jnp.int32) for x in jax.tree.leaves(action)])

    def decode_actions(self, encoded: np.ndarray) -> Action:
        """Return the B actions in `encoded`, int32 [B, size], in the format of the native space."""
        arrays = jax.tree.map(lambda indices: encoded.take(indices, axis=1), self._indices)
        return self._to_native(self.native, self.space, arrays)

    def _to_native(self, native: gym_spaces.Space, space: spaces.Space, arrays: Action) -> Action:
        if isinstance(space, spaces.Dict):
            parts = (self._to_native(native[k], space[k], arrays[k]) for k in get_keys(native))
            rows, is_dict = zip(*parts, strict=True), isinstance(native, gym_spaces.Dict)
            return [dict(zip(native, row, strict=True)) if is_dict else row for row in rows]
        if isinstance(native, gym_spaces.Tuple):
            return [tuple(self._to_native(native[0], space, row)) for row in arrays]
        if isinstance(space, spaces.Box):
            # Clip in the native dtype, because there may be no float32 between the two bounds.
            return arrays.view(np.float32).astype(native.dtype).clip(native.low, native.high)
        if (key := (type(native), native.dtype)) not in self._dtypes:
            # MaskablePPO passes int64, so use that dtype unless the space rejects it.
            sample = np.zeros(native.shape, np.int64) + np.int64(getattr(native, "start", 0))
            self._dtypes[key] = sample.dtype if native.contains(sample) else native.dtype
        return arrays.astype(self._dtypes[key])


def nest_mask(native: gym_spaces.Space, space: spaces.Space, flags: jax.Array) -> Mask:
    """Return the flat mask `flags` in the structure of `space`, the conversion of `native`."""
    if not space.is_maskable:
        return spaces.Box.MASK
    if isinstance(space, spaces.Dict):
        keys = get_keys(native)
        splits = jnp.split(flags, np.cumsum([space[key].mask_size for key in keys[:-1]], dtype=int))
        parts = {k: nest_mask(native[k], space[k], x) for k, x in zip(keys, splits, strict=True)}
        return parts if isinstance(native, gym_spaces.Dict) else tuple(parts.values())
    has_few_heads = (
        isinstance(space, spaces.MultiDiscrete) and len(space.sizes) <= MAX_SEPARATE_HEADS
    )
    return tuple(space.split_logits(flags)) if has_few_heads else flags


def iter_mask_parts(
    native: gym_spaces.Space, space: spaces.Space, mask: Mask
) -> Iterator[tuple[Mask, spaces.Heads]]:
    """Yield the mask and the space of each discrete part, from a `mask` nested like `native`."""
    if isinstance(space, spaces.Heads):
        has_rows = (
            isinstance(native, gym_spaces.Tuple) and space.shape[1:] and isinstance(mask, tuple)
        )
        yield np.concatenate(jax.tree.leaves(mask), None) if has_rows else mask, space
    elif isinstance(space, spaces.Dict):
        for key in get_keys(native):
            try:
                part = mask[key] if space[key].is_maskable else None
            except (LookupError, TypeError):
                raise ValueError(
                    f"the mask must have an entry for the action key {key!r}, but is {mask!r}"
                ) from None
            yield from iter_mask_parts(native[key], space[key], part)


def get_keys(native: gym_spaces.Dict | gym_spaces.Tuple) -> list[str | int]:
    """Return the keys of a Dict space, or the indices of a Tuple space."""
    return list(native) if isinstance(native, gym_spaces.Dict) else list(range(len(native)))
