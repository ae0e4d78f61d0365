"""The built-in networks that fit an environment, as points of the search space."""

import math
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from rlx.checks.network_hints import MIN_ITEM_COUNT, find_item_layout, get_obs_shapes
from rlx.env import Env
from rlx.networks import Board
from rlx.networks.layers import get_named_leaves
from rlx.networks.layout import is_action_mask
from rlx.networks.readout import NO_ITEM_TYPE, get_axis_sizes
from rlx.policy.agents import RandomPolicy
from rlx.policy.evaluation import collect_inputs
from rlx.policy.initialization import infer_network_fields

_SAMPLE_STEP_COUNT = 64
_MAX_FOCUS_CHANNELS = 2


def list_network_points(env: Env) -> list[dict[str, Any]]:
    """Return a point for each network that may exploit the structure of the observation of `env`.

    The tests are less strict than those of `rlx check`, because an unsuitable network scores lower.
    """
    points: list[dict[str, Any]] = [{"network": "entities"}] if find_item_layout(env) else []
    shapes = get_obs_shapes(env)
    grids = {
        name: shape
        for name, shape in shapes.items()
        if len(shape) in (2, 3) and min(shape[:2]) >= MIN_ITEM_COUNT and not is_action_mask(name)
    }
    if not grids:
        return points
    name = max(grids, key=lambda x: math.prod(grids[x]))
    ignored = " ".join(x for x in shapes if is_action_mask(x) or x == "step_count")
    board = {"network": "board", "network.ignore": ignored}
    if actions := _list_grid_actions(env, Board(ignore=ignored), grids[name]):
        small = board | {"network.channels": 8, "network.kernels": (3,)}
        return points + [small | {"network.actions": x} for x in actions]
    axis_count = sum(len(get_axis_sizes(head)) for head in env.action_space.heads)
    egocentric = board | {
        "network.planes": name,
        "network.kernels": (),
        "network.actions": " ".join([NO_ITEM_TYPE] * axis_count),
    }
    points += [egocentric | {"network.focus": x} for x in _find_moving_markers(env, name)]
    return points or [
        {"network": "cnn", "network.channels": (16,), "network.kernels": (3,), "network.hidden": 64}
    ]


def _list_grid_actions(env: Env, board: Board, shape: tuple[int, ...]) -> list[str]:
    """Return the values of `Board.actions` with which an action selects a part of the grid."""
    with suppress(ValueError):
        actions = infer_network_fields(board, env).actions
        return [actions] if set(actions.split()) != {NO_ITEM_TYPE} else []
    # On a square grid, the shapes do not distinguish rows from columns.
    sizes = [size for head in env.action_space.heads for size in get_axis_sizes(head)]
    return [
        " ".join(word if size == length else NO_ITEM_TYPE for size in sizes)
        for word, length in (("columns", shape[1]), ("rows", shape[0]))
        if length in sizes
    ]


def _find_moving_markers(env: Env, name: str) -> list[int]:
    """Return channels of the grid `name` that mark a single cell, which moves in random play."""
    agent = RandomPolicy(env.action_space)
    obs = collect_inputs(env, agent, jax.random.key(0), _SAMPLE_STEP_COUNT)[0]
    grid = np.asarray(get_named_leaves(obs)[name]) != 0
    cells = grid.reshape(len(grid), grid.shape[1] * grid.shape[2], -1)
    is_marker = (cells.sum(1) == 1).all(0)
    move_fraction = (np.diff(cells.argmax(1), axis=0) != 0).mean(0)
    channels = np.flatnonzero(is_marker & (move_fraction > 0.2))
    return channels[:_MAX_FOCUS_CHANNELS].tolist()
