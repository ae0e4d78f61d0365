"""A network for grids."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx.backend import get_layer_backend
from rlx.networks.conditioning import offer
from rlx.networks.layers import (
    HIDDEN_GAIN,
    append_critic_obs,
    apply_hidden_layer,
    make_linear,
    select_leaves,
    to_features,
)
from rlx.networks.readout import (
    NO_ITEM_TYPE,
    Embeddings,
    compute_logits,
    get_axis_sizes,
    parse_actions,
)
from rlx.spaces import Space
from rlx.spaces.heads import Categorical, Head
from rlx.types import Observation


class Board(nn.Module):
    """A convolutional network that scores the cells, rows or columns of a grid of any size.

    The string fields are space-separated lists. If `planes` or `actions` is None, it is inferred
    from the shapes. `critic_obs` is flattened and enters at the critic's hidden layer.

    Attributes:
        channels: The number of features per cell.
        kernels: The kernel size of each convolution. Each also adds a pooled summary of the grid.
        hidden: The number of features of that summary, and per row or column.
        planes: The arrays, [H, W] or [H, W, C], that cover the grid. Others are global features.
        actions: What each action axis indexes: "cells", "rows", "columns", or "-" for none.
        categories: The minimum and maximum of the integer planes, to encode them as one-hot.
        focus: The channel that marks the controlled piece. The summary then includes the 7 by 7
            cells around it, and the direction from it to the centroid of each channel.
        ignore: The arrays to exclude.
        reach: If positive, the receptive field radius of a first layer that covers the row, the
            column and the diagonals of each cell.
    """

    channels: int = 32
    kernels: Sequence[int] = (3, 3)
    hidden: int = 64
    planes: str | None = None
    actions: str | None = None
    categories: Sequence[int] = ()
    focus: int | None = None
    ignore: str = ""
    reach: int = 0

    scores_combinations = True
    shares_trunk = True
    takes_indices = False  # `counted` omits the categorical planes

    @property
    def is_fitted(self) -> bool:
        """Whether `planes` and `actions` are both set."""
        return None not in (self.planes, self.actions)

    @nn.nowrap
    def fitted(self, obs: Observation, space: Space) -> "Board":
        """Return a copy with the fields inferred from `obs` and `space`, fixed for all sizes."""
        return self.clone(**self._infer_fields(self._select_leaves(obs), space))

    @nn.nowrap
    def counted(self, obs: Observation) -> dict[str, Array]:
        """Return the normalization mask of each array of `obs` to normalize: all cells count."""
        planes = (self.planes or "").split()
        return {
            name: jnp.ones(x.shape[: 3 if name in planes else 1], bool)
            for name, x in self._select_leaves(obs).items()
            if name not in planes or not (self._is_categorical(x) or self.focus is not None)
        }

    @nn.compact
    def __call__(
        self, obs: Observation, space: Space, critic_obs: Observation = None
    ) -> tuple[Array, Array]:
        if min(sizes := (self.channels, self.hidden, *self.kernels)) < 1:
            raise ValueError(f"channels, hidden and kernels must be at least 1, not {sizes}")
        if len(self.categories) not in (0, 2):
            raise ValueError(f"categories must be (minimum, maximum), not {self.categories}")
        leaves = self._select_leaves(obs)
        fields = self._infer_fields(leaves, space)
        planes = [self._encode_plane(leaves.pop(name)) for name in fields["planes"].split()]
        grid = jnp.concatenate(planes, -1)
        batch, height, width, _ = grid.shape
        global_features = [jnp.ones((batch, 1)), *(x.reshape(batch, -1) for x in leaves.values())]
        global_features += [] if self.focus is None else _compute_focus_features(grid, self.focus)

        def pool_cells(cells: Array) -> Array:
            pooled = jnp.hstack([*global_features, cells.mean((1, 2))], dtype=grid.dtype)
            return apply_hidden_layer(pooled, self.hidden)

        y, x = jnp.meshgrid(jnp.linspace(-1, 1, height), jnp.linspace(-1, 1, width), indexing="ij")
        positions = jnp.broadcast_to(jnp.stack([y, x, jnp.ones_like(y)], -1), (*grid.shape[:3], 3))
        cells = jnp.concatenate([grid, positions], -1, dtype=grid.dtype) if self.kernels else grid
        if self.reach:
            cells = self._apply_line_convolution(grid, positions)
        for layer, size in enumerate(self.kernels):
            local = self._apply_convolution(cells, size, layer)
            context = make_linear(self.channels)(pool_cells(cells))[:, None, None]
            cells = nn.relu(local + context) + (cells if layer or self.reach else 0)
        # This layer is created before that of `pool_cells`, which fixes their stored names.
        summary = nn.relu(make_linear(self.hidden, HIDDEN_GAIN)(pool_cells(cells)))

        # A head over both rows and columns reads the cells, and uses only the shapes of these.
        items = {
            "cells": jax.lax.collapse(cells, 1, 3),
            "rows": cells[:, :, 0],
            "columns": cells[:, 0],
        }
        head_types = [set(types) for _, types in parse_actions(space, fields["actions"])]
        critic_inputs = [summary]
        for name, axis in (("rows", 2), ("columns", 1)):
            if any(name in types and not types >= {"rows", "columns"} for types in head_types):
                items[name] = self._embed_lines(cells.mean(axis), summary)
                critic_inputs.append(items[name].mean(1))
        pairs = {("rows", "columns"): cells}
        embeddings = Embeddings(summary, items, pairs, pairs_include_items=True)
        logits, features = compute_logits(embeddings, space, fields["actions"], self.channels)
        offer(self, features)
        x = apply_hidden_layer(
            append_critic_obs(jnp.hstack(critic_inputs), critic_obs), self.hidden
        )
        return logits, make_linear(1)(x)[:, 0]

    @nn.nowrap
    def _apply_line_convolution(self, grid: Array, positions: Array) -> Array:
        """Convolve `grid` along rows, columns and diagonals, to [B, H, W, channels]."""
        batch, height, width, input_channels = grid.shape
        indices = _compute_line_indices(height, width, self.reach)
        shape = indices.shape[1], input_channels, self.channels
        kernel = self.param("lines", nn.initializers.he_uniform(in_axis=(0, 1)), shape, jnp.float32)
        is_outside = (indices == height * width).reshape(1, height, width, -1)
        position_features = jnp.concatenate([positions[:1], is_outside], -1, dtype=grid.dtype)
        bias = make_linear(self.channels)(position_features)
        cells = jax.lax.collapse(grid, 1, 3).astype(kernel.dtype)
        convolved = get_layer_backend().convolve_neighbors(cells, indices, kernel)
        return nn.relu(convolved.reshape(batch, height, width, -1) + bias)

    @nn.nowrap
    def _apply_convolution(self, cells: Array, size: int, layer: int) -> Array:
        if size == 1:
            return make_linear(self.channels, HIDDEN_GAIN)(cells)
        shape = size, size, cells.shape[-1], self.channels
        kernel = self.param(f"kernel{layer}", nn.initializers.he_uniform(), shape, jnp.float32)
        border = (size - 1) // 2, size // 2
        return get_layer_backend().convolve(
            jnp.pad(cells, ((0, 0), border, border, (0, 0))).astype(kernel.dtype), kernel
        )

    @nn.nowrap
    def _embed_lines(self, means: Array, summary: Array) -> Array:
        """Return features [B, count, hidden] of rows or columns, from a window of 7 `means`."""
        padded = jnp.pad(means, ((0, 0), (3, 3), (0, 0)))
        windows = jnp.concatenate([padded[:, i : i + means.shape[1]] for i in range(7)], -1)
        local = make_linear(self.hidden, HIDDEN_GAIN)(windows)
        lines = nn.relu(local + make_linear(self.hidden)(summary)[:, None])
        return apply_hidden_layer(lines, self.hidden)

    @nn.nowrap
    def _is_categorical(self, plane: Array) -> bool:
        return bool(self.categories) and jnp.issubdtype(plane.dtype, jnp.integer)

    @nn.nowrap
    def _encode_plane(self, plane: Array) -> Array:
        if self._is_categorical(plane):
            plane = plane[..., None] == jnp.arange(self.categories[0], self.categories[1] + 1)
        return to_features(plane, 2)

    @nn.nowrap
    def _select_leaves(self, obs: Observation) -> dict[str, Array]:
        return select_leaves(obs, self.ignore, self.planes or "")

    @nn.nowrap
    def _infer_fields(self, leaves: Mapping[str, Array], space: Space) -> dict[str, Any]:
        grids = {name: x.shape[1:3] for name, x in leaves.items() if x.ndim > 2}
        if self.planes:
            grids = {name: leaves[name].shape[1:3] for name in self.planes.split()}
        if not grids or min(map(len, grids.values())) < 2:
            raise ValueError(
                "Board needs an observation of shape [H, W, C] or [H, W], "
                f"but the shapes are {[x.shape[1:] for x in leaves.values()]}"
            )
        grid = max(grids.values(), key=math.prod)
        planes = self.planes or " ".join(name for name in grids if grids[name] == grid)
        if any(grids[name] != grid for name in planes.split()):
            raise ValueError(f"planes must all have the same [H, W], but have shapes {grids}")
        actions = self.actions or _infer_grid_actions(grid[0], grid[1], space.heads)
        # The cell count of each plane, if its channels were on the first axis.
        counts = [math.prod(leaves[name].shape[2:]) for name in grids if leaves[name].ndim == 4]
        is_channels_first = any(head.size in (n, n + 1) for head in space.heads for n in counts)
        if not self.actions and set(actions.split()) == {NO_ITEM_TYPE} and is_channels_first:
            raise ValueError(
                "Board takes its channels last, [H, W, C], but the action size matches [C, H, W]: "
                "transpose the observation, or set actions"
            )
        return {"planes": planes, "actions": actions}


def _infer_grid_actions(height: int, width: int, heads: Sequence[Head]) -> str:
    """Return `Board.actions`, by matching the axes of `heads` to `height` and `width`."""
    axes = [(head, axis, size) for head in heads for axis, size in enumerate(get_axis_sizes(head))]
    sizes = [
        size if axis < len(head.units) or isinstance(head, Categorical) else 0
        for head, axis, size in axes
    ]
    may_be_line = [axis == 0 or not head.units for head, axis, _ in axes]
    words: list[str] = []
    while (index := len(words)) < len(sizes):
        size, has_both = sizes[index], "columns" in words and "rows" in words
        if sizes[index : index + 2] == [height, width] and not (has_both and heads[0].units == ()):
            words += ["rows", "columns"]
        elif size >= height * width and size % (height * width) <= 1:
            words.append("cells")
        elif size in (height, width) and may_be_line[index] and not has_both:
            if height == width:
                raise ValueError(
                    f"an action axis of size {size} may index the rows, the columns or neither: "
                    "set Board's actions, with rows, columns or - for each axis"
                )
            words.append("rows" if size == height else "columns")
        else:
            words.append(NO_ITEM_TYPE)
    return " ".join(words)


def _compute_line_indices(height: int, width: int, reach: int) -> np.ndarray:
    """Return the cells in the row, column and diagonals of each cell, [H W, 8 reach + 1].

    The index H W means outside the grid.
    """
    offsets = range(-reach, reach + 1)
    dy, dx = np.array([(y, x) for y in offsets for x in offsets if x * y * (x * x - y * y) == 0]).T
    y, x = np.ogrid[:height, :width]
    y, x = y[..., None] + dy, x[..., None] + dx
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return np.where(inside, y * width + x, height * width).reshape(height * width, -1)


def _compute_focus_features(grid: Array, focus: int, radius: int = 3) -> list[Array]:
    """Return the window around the peak of channel `focus`, and offsets to centroids, [B, F]."""
    if not 0 <= focus < grid.shape[-1]:
        raise ValueError(
            f"focus must be the index of one of {grid.shape[-1]} channels, not {focus}"
        )
    selectors, directions = [], []
    for axis in (2, 1):
        sums = grid.sum(axis)  # [B, count, C]
        center, indices = sums[..., focus].argmax(-1)[:, None], jnp.arange(sums.shape[1])
        selectors.append((center + jnp.arange(-radius, radius + 1))[..., None] == indices)
        moment = (sums * (indices - center)[..., None]).sum(1)
        offset = moment / jnp.maximum(jnp.abs(sums).sum(1), 1e-6)
        directions += [jnp.clip(offset, -1, 1), offset / len(indices)]
    rows, columns = (x.astype(grid.dtype) for x in selectors)
    inside = rows.sum(-1)[:, :, None] * columns.sum(-1)[:, None]
    window = jnp.einsum("byr,brcf,bxc->byxf", rows, grid, columns)
    return [x.reshape(len(grid), -1) for x in (window, 1 - inside, *directions)]
