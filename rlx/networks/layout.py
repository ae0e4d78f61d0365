"""Parses or infers the layout of `Entities`: which arrays describe which item type."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from rlx.errors import make_name_error
from rlx.networks.readout import NO_ITEM_TYPE, get_axis_sizes
from rlx.spaces.heads import Categorical, Head

_ROLE_PATTERN = re.compile(r"([^\[\]>]+?)(?:\[([^\[\],]+(?:,[^\[\],]+)?)\])?(?:->([^\[\]]+))?")
_INDEX_NAME = re.compile(
    r"(.*[._])?(position|location|index|idx|current|last|previous|first|at)|current_.*"
)
_PADDING_NAME = re.compile(r"(.*[._])?(present|exists)")


class Role(NamedTuple):
    """One word of a layout: `name[type]`, `name[type,type]`, `name->type` or `name[type]->type`."""

    axis_types: tuple[str, ...]  # the item type of each leading axis of the array
    target_type: str | None  # the item type that its entries index


def parse_layout(layout: str, leaves: Mapping[str, object]) -> dict[str, Role]:
    """Return the role of each array of `leaves` that `layout` names.

    >>> parse_layout("x[city] at->city", {"x": 0, "at": 0})["at"]
    Role(axis_types=(), target_type='city')
    """
    roles = {}
    for word in re.sub(r",\s+", ",", layout).split():
        if not (match := _ROLE_PATTERN.fullmatch(word)) or not (match[2] or match[3]):
            raise ValueError(f"layout needs words such as name[type] or name->type, not {word!r}")
        if match[1] not in leaves:
            raise make_name_error("array of the observation", match[1], leaves)
        roles[match[1]] = Role(tuple(match[2].split(",")) if match[2] else (), match[3])
    return roles


def count_items(roles: Mapping[str, Role], leaves: Mapping[str, Array]) -> dict[str, int]:
    """Return the number of items of each type, from the batched arrays `leaves`."""
    counts: dict[str, int] = {}
    for name, role in roles.items():
        shape = leaves[name].shape[1:]
        for axis, item_type in enumerate(role.axis_types):
            if axis >= len(shape) or counts.setdefault(item_type, shape[axis]) != shape[axis]:
                raise ValueError(
                    f"layout requires axis {axis} of {name} to have one entry per {item_type!r}, "
                    f"but {name} has shape {shape}"
                )
    if unknown := {role.target_type for role in roles.values()} - {None, *counts}:
        raise make_name_error("item type", str(unknown.pop()), counts)
    return counts


def is_action_mask(name: str) -> bool:
    """Return whether the observation array `name` is a copy of the action mask."""
    return name.rpartition(".")[2] == "action_mask"


def infer_layout(leaves: Mapping[str, Array], heads: Sequence[Head]) -> str:
    """Return a layout for the batched arrays `leaves`.

    Each leading size of a matrix is an item type, as is each vector length that matches a head.
    """
    shapes = {name: leaf.shape[1:] for name, leaf in leaves.items()}
    matrix_sizes = {shape[0] for shape in shapes.values() if len(shape) > 1}
    head_sizes = [
        n for head in heads if isinstance(head, Categorical) for n in get_axis_sizes(head)
    ]
    types: dict[int, str] = {}  # by item count
    for name, shape in sorted(shapes.items(), key=lambda item: abs(len(item[1]) - 2)):
        # A copy of the action mask has a head's length whether or not the head selects items.
        if shape and shape[0] in {*matrix_sizes, *([] if is_action_mask(name) else head_sizes)}:
            types.setdefault(shape[0], name)
    if not types:
        raise ValueError(f"Entities needs an array with one row per item, but got shapes {shapes}")

    def is_pairwise(name: str) -> bool:
        first, second, *rest = shapes[name] + (0,) * (len(shapes[name]) < 2)
        # The only matrix of an item type contains its features, whatever its column count.
        others = [x for key, x in shapes.items() if key != name and x[:1] == (first,)]
        has_features = any(len(x) == 2 and x[1] not in types for x in others)
        is_adjacency = others and leaves[name].dtype == bool
        return second in types and bool(rest or has_features or is_adjacency)

    item_shapes = {name: shape for name, shape in shapes.items() if shape and shape[0] in types}
    pairwise = set(filter(is_pairwise, item_shapes))
    for count in types:
        names = [name for name, x in item_shapes.items() if x[0] == count and name not in pairwise]
        types[count] = min(
            names, key=lambda name: (len(shapes[name]) != 2, "mask" in name), default=types[count]
        )
        matrices = [name for name in names if len(shapes[name]) == 2]
        if len(matrices) > 1 and head_sizes.count(count) > 1:
            raise ValueError(
                f"the layout is ambiguous: {matrices[0]} and {matrices[1]} both have {count} rows, "
                "so they may describe one item type or two. Set actions and layout, such as "
                f"'{matrices[0]}[a] {matrices[1]}[b]'"
            )
    words = [
        f"{name}[{','.join(types[count] for count in shape[: 1 + (name in pairwise)])}]"
        for name, shape in item_shapes.items()
    ]
    target = types[next((count for count in head_sizes if count in types), next(iter(types)))]
    words += [
        f"{name}->{target}"
        for name, leaf in leaves.items()
        if not shapes[name]
        and jnp.issubdtype(leaf.dtype, jnp.integer)
        and _INDEX_NAME.fullmatch(name)
    ]
    return " ".join(words)


def infer_padding(roles: Mapping[str, Role]) -> str:
    """Return the per-item arrays of `roles` whose names end in "present" or "exists"."""
    return " ".join(
        name
        for name, role in roles.items()
        if len(role.axis_types) == 1 and _PADDING_NAME.fullmatch(name)
    )


def infer_actions(counts: Mapping[str, int], heads: Sequence[Head]) -> str:
    """Return for each axis of `heads` the item type whose count is its size, or its size − 1."""
    words = []
    for head in heads:
        for axis, size in enumerate(get_axis_sizes(head)):
            is_choice_axis = axis >= len(head.units)
            matches = [name for name, count in counts.items() if count == size]
            if not matches and is_choice_axis and not head.axes and size > 2:
                matches = [name for name, count in counts.items() if count == size - 1]
            if is_choice_axis and not isinstance(head, Categorical):
                matches = []
            if matches[1:]:
                raise ValueError(
                    f"an action axis of size {size} may index {' or '.join(matches)}: set actions"
                )
            words.append(matches[0] if matches else NO_ITEM_TYPE)
    for name, count in counts.items() if set(words) == {NO_ITEM_TYPE} else ():
        if count > 1 and any(isinstance(x, Categorical) and not x.size % count for x in heads):
            raise ValueError(
                f"the size of a head is a multiple of the {count} items of {name!r}, so it may or "
                f"may not index them: set actions to {name!r} or '-' for each axis"
            )
    return " ".join(words)
