"""Suggestions of a built-in network, from the shapes of an environment.

A hint is based on equal axis lengths, so it is given only where a coincidence is unlikely.
"""

from collections.abc import Mapping
from contextlib import suppress

import jax

from rlx.env import Env
from rlx.networks import MLP, Board, Entities
from rlx.networks.layers import get_named_leaves
from rlx.networks.layout import Role, is_action_mask, parse_layout
from rlx.networks.protocol import Network
from rlx.networks.readout import NO_ITEM_TYPE, get_axis_sizes
from rlx.policy.initialization import infer_network_fields
from rlx.policy.policy import get_policy_space

Shapes = Mapping[str, tuple[int, ...]]

MIN_ITEM_COUNT = 5  # of items or cells; four actions are usually directions


def suggest_network(env: Env) -> str | None:
    """Return a hint if the preset has an MLP, but the actions seem to select cells or items."""
    if not isinstance(env.preset.get("network", MLP()), MLP):
        return None
    grid_axes = ""
    with suppress(ValueError):
        grid_axes = _find_grid_axes(env, get_obs_shapes(env))
    layout = find_item_layout(env)
    # The rows of a table are more often items than those of a grid.
    if grid_axes and not (layout and grid_axes == "rows"):
        return f"The actions seem to select a grid's {grid_axes}: try --network board."
    if layout:
        return f"The actions seem to select items, as in {layout}: try --network entities."
    return None


def get_obs_shapes(env: Env) -> Shapes:
    """Return the shape of each array of the observation of `env`, by name."""
    obs = jax.eval_shape(lambda: env.reset(jax.random.key(0))[1].obs)
    return {name: x.shape for name, x in get_named_leaves(obs).items()}


def _get_action_axes(env: Env, network: Network) -> list[tuple[str, int]]:
    """Return the word of `network.actions` and the size for each axis of the action."""
    heads = get_policy_space(env, network, scale_actions=True).heads
    sizes = [size for head in heads for size in get_axis_sizes(head)]
    return list(zip(str(network.actions).split(), sizes, strict=True))


def _find_grid_axes(env: Env, shapes: Shapes) -> str:
    """Return the axes of the grid that the actions select from, or "" if there are none."""
    board = infer_network_fields(Board(), env)
    planes = [name for name in board.planes.split() if not is_action_mask(name)]
    axes = _get_action_axes(env, board)
    words = [word for word, _ in axes if word != NO_ITEM_TYPE]
    if not planes or not words:
        return ""
    rows, columns = shapes[planes[0]][:2]
    counts = {"rows": rows, "columns": columns, "cells": rows * columns}
    if [word for word, _ in axes] == ["rows", "columns"]:
        axes = [("cells", rows * columns)]
    # With several choices for each cell, the shapes do not tell which index varies fastest.
    matches = (
        counts[word] >= MIN_ITEM_COUNT and size - counts[word] in (0, 1)
        for word, size in axes
        if word != NO_ITEM_TYPE
    )
    return " ".join(words) if all(matches) else ""


def find_item_layout(env: Env) -> str:
    """Return the layout of `Entities` if the actions select items, or else ""."""
    shapes = get_obs_shapes(env)
    try:
        entities = infer_network_fields(Entities(), env)
        roles, axes = parse_layout(entities.layout, shapes), _get_action_axes(env, entities)
    except ValueError:
        return ""
    for entity_type, _ in axes:
        arrays = [name for name, role in roles.items() if role == Role((entity_type,), None)]
        features = [shapes[name] for name in arrays if not is_action_mask(name)]
        # Neither a square array, which is usually a grid, nor a single vector is evidence.
        has_table = any(len(shape) == 2 and shape[0] != shape[1] for shape in features)
        has_vectors = any(len(shape) == 1 for shape in features) and len(roles) > 1
        if (has_table or has_vectors) and features[0][0] >= MIN_ITEM_COUNT:
            return entities.layout
    return ""
