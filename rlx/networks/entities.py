"""A network for sets of items, such as cities, jobs and machines."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from rlx.networks.conditioning import offer
from rlx.networks.layers import (
    append_critic_obs,
    apply_hidden_layer,
    make_linear,
    select_leaves,
    to_features,
)
from rlx.networks.layout import (
    Role,
    count_items,
    infer_actions,
    infer_layout,
    infer_padding,
    parse_layout,
)
from rlx.networks.readout import Embeddings, compute_logits
from rlx.spaces import Space
from rlx.types import Observation


class Entities(nn.Module):
    """A permutation-equivariant network that scores any number of items with shared weights.

    The inputs of an item are its features, those of the items that the observation indexes, and the
    mean over each item type. The string fields are space-separated lists. A field that is None is
    inferred from the shapes. `critic_obs` is flattened and enters at the critic's hidden layer.

    Attributes:
        width: The number of features per item.
        rounds: The number of message-passing layers.
        layout: The role of each array, such as "jobs[job] times[job,machine] current->job".
            An array that it omits contains global features.
        actions: The item type that each action axis indexes, such as "job machine", or "-".
        padding: The arrays that are True for real items and False for padding. Without one, an
            item is padding if all its features are 0. Padding is excluded from every mean.
        coordinates: An array of points, whose distances are added to the item features.
        ignore: The arrays to exclude.
        raw_padding: Whether the test for all-zero items applies before normalization. With False
            it applies after, so that an item whose features equal their means is padding too.
    """

    width: int = 32
    rounds: int = 2
    layout: str | None = None
    actions: str | None = None
    padding: str | None = None
    coordinates: str = ""
    ignore: str = ""
    raw_padding: bool = True

    scores_combinations = True
    shares_trunk = True
    takes_indices = False  # `counted` omits the arrays of indices

    @property
    def is_fitted(self) -> bool:
        """Whether `layout`, `actions` and `padding` are all set."""
        return None not in (self.layout, self.actions, self.padding)

    @nn.nowrap
    def fitted(self, obs: Observation, space: Space) -> "Entities":
        """Return a copy with the fields inferred from `obs` and `space`, fixed for all sizes."""
        return self.clone(**self._infer_fields(self._select_leaves(obs), space))

    @nn.nowrap
    def counted(self, obs: Observation) -> dict[str, Array]:
        """Return the normalization mask, bool [B, *counts], of each array of `obs` to normalize."""
        leaves = self._select_leaves(obs)
        roles = parse_layout(self.layout or "", leaves)
        present = _find_present_items(leaves, roles, self.padding or "")
        masks = {name: jnp.ones(len(x), bool) for name, x in leaves.items() if name not in roles}
        for name, (axis_types, target_type) in roles.items():
            if not target_type and name not in (self.padding or "").split():
                rows, *columns = (present[item_type] for item_type in axis_types)
                masks[name] = rows[..., None] & columns[0][:, None] if columns else rows
        return masks

    @nn.compact
    def __call__(
        self, obs: Observation, space: Space, critic_obs: Observation = None
    ) -> tuple[Array, Array]:
        width = self.width
        if width < 1 or self.rounds < 0:
            raise ValueError(
                f"width must be at least 1 and rounds at least 0, not {width} and {self.rounds}"
            )
        leaves = self._select_leaves(obs)
        fields = self._infer_fields(leaves, space)
        roles = parse_layout(fields["layout"], leaves)
        present = _find_present_items(leaves, roles, fields["padding"])
        global_features, items, pairs = _build_features(leaves, roles, present, self.coordinates)

        def pool_items(items: Mapping[str, Array]) -> Array:
            means = [_average_items(x, present[name]) for name, x in items.items()]
            return apply_hidden_layer(jnp.hstack([global_features, *means]), 2 * width)

        def project_items(items: Mapping[str, Array], context: Array) -> dict[str, Array]:
            return {
                name: make_linear(width)(x) + make_linear(width)(context)[:, None]
                for name, x in items.items()
            }

        items = {name: nn.relu(x) for name, x in project_items(items, global_features).items()}
        for _ in range(self.rounds):
            messages = project_items(items, pool_items(items))
            for (a, b), weights in pairs.items():
                messages[a] += make_linear(width)(_average_neighbors(weights, items[b], present[b]))
                if a != b:
                    neighbors = _average_neighbors(weights.swapaxes(1, 2), items[a], present[a])
                    messages[b] += make_linear(width)(neighbors)
            items = {name: x + nn.relu(messages[name]) for name, x in items.items()}
        summary = pool_items(items)
        embeddings = Embeddings(summary, items, pairs)
        logits, features = compute_logits(embeddings, space, fields["actions"], width)
        offer(self, features)
        # The output layer is created first, which fixes the stored names of both layers.
        value = make_linear(1)(
            apply_hidden_layer(append_critic_obs(summary, critic_obs), 2 * width)
        )
        return logits, value[:, 0]

    @nn.nowrap
    def _select_leaves(self, obs: Observation) -> dict[str, Array]:
        return select_leaves(obs, self.ignore, f"{self.coordinates} {self.padding or ''}")

    @nn.nowrap
    def _infer_fields(self, leaves: Mapping[str, Array], space: Space) -> dict[str, Any]:
        layout = self.layout or infer_layout(leaves, space.heads)
        roles = parse_layout(layout, leaves)
        counts = count_items(roles, leaves)
        padding = infer_padding(roles) if self.padding is None else self.padding
        for name in f"{padding} {self.coordinates}".split():
            if name not in roles or len(roles[name].axis_types) != 1:
                raise ValueError(
                    f"{name} is in padding or coordinates, so layout must contain {name}[type], "
                    f"but it is {layout!r}"
                )
        actions = self.actions or infer_actions(counts, space.heads)
        return {"layout": layout, "actions": actions, "padding": padding}


def _find_present_items(
    leaves: Mapping[str, Array], roles: Mapping[str, Role], padding: str
) -> dict[str, Array]:
    """Return for each item type which items are not padding, bool [B, count]."""
    present, batch_size = {}, len(next(iter(leaves.values())))
    for item_type, count in count_items(roles, leaves).items():
        names = [name for name, role in roles.items() if role == Role((item_type,), None)]
        indicators = [name for name in names if name in padding.split()]
        indicators = indicators or [name for name in names if leaves[name].dtype != bool]
        flags = [(to_features(leaves[name], 1) != 0).any(-1) for name in indicators]
        present[item_type] = (
            reduce(jnp.logical_or, flags) if flags else jnp.ones((batch_size, count), bool)
        )
    return present


def _average_items(x: Array, present: Array) -> Array:
    """Return the mean of `x` [B, count, F] over the items where `present` is True."""
    total = jnp.where(present[..., None], x, 0).sum(1)
    return total / jnp.maximum(present.sum(1, keepdims=True), 1)


def _average_neighbors(weights: Array, neighbors: Array, present: Array) -> Array:
    """Average `neighbors` [B, m, F] with each channel of `weights` [B, n, m, E], to [B, n, E F]."""
    weights = jnp.where(present[:, None, :, None], weights, 0).swapaxes(2, 3)
    weights /= jnp.maximum(jnp.abs(weights).sum(-1, keepdims=True), 1)
    means = jax.lax.collapse(weights, 1, 3) @ jnp.where(present[..., None], neighbors, 0)
    return means.reshape(*weights.shape[:2], -1)


def _build_features(
    leaves: Mapping[str, Array],
    roles: Mapping[str, Role],
    present: Mapping[str, Array],
    coordinates: str,
) -> tuple[Array, dict[str, Array], dict[tuple[str, str], Array]]:
    """Return the global input features [B, F], those of each item, and those of each pair."""
    global_parts = [to_features(x, 0) for name, x in leaves.items() if name not in roles]
    global_parts += [
        jnp.log1p(flags.sum(1, keepdims=True, dtype=jnp.float32)) - 2 for flags in present.values()
    ]
    item_parts = {item_type: [to_features(flags, 1)] for item_type, flags in present.items()}
    pair_parts: dict[tuple[str, str], list[Array]] = {}
    pointers = []
    for name, (types, target) in roles.items():
        x = jnp.asarray(leaves[name])
        if target:  # Of several indices, such as a partial route, only the first is used.
            index = x.reshape(*x.shape[: 1 + len(types)], -1)[..., :1]
            x = index == jnp.arange(present[target].shape[1])
        if not types:
            pointers.append((str(target), to_features(x, 1)))
        elif len(types := (*types, *filter(None, [target]))) == 1:
            item_parts[types[0]].append(to_features(x, 1))
        else:
            pair_parts.setdefault(types, []).append(to_features(x, 2))  # type: ignore[arg-type]
    pairs = {types: jnp.concatenate(parts, -1) for types, parts in pair_parts.items()}
    # The edges from the items of type a to those of type b, in both directions of each pair.
    edges = [(a, b, x) for (a, b), x in pairs.items()]
    edges += [(b, a, x.swapaxes(1, 2)) for a, b, x in edges if a != b]
    for a, b, x in edges:
        totals = jnp.where(present[a][..., None, None], x, 0).sum(1)
        means = totals / jnp.maximum(present[a].sum(1), 1)[:, None, None]
        item_parts[b] += [means, jnp.tanh(totals)]
    items = {item_type: jnp.concatenate(parts, -1) for item_type, parts in item_parts.items()}
    for item_type, one_hot in pointers:  # [B, count, 1]
        global_parts.append(jnp.where(one_hot > 0, items[item_type], 0).sum(1))
        item_parts[item_type].append(one_hot)
        for a, b, x in edges:
            if a == item_type:
                item_parts[b].append(jnp.where(one_hot[..., None] > 0, x, 0).sum(1))
    if coordinates:
        (item_type,) = roles[coordinates].axis_types
        selected = [one_hot for target, one_hot in pointers if target == item_type]
        points = to_features(leaves[coordinates], 1)
        item_parts[item_type] += _compute_distances(points, present[item_type], selected)
    items = {item_type: jnp.concatenate(parts, -1) for item_type, parts in item_parts.items()}
    return jnp.hstack(global_parts), items, pairs


def _compute_distances(points: Array, present: Array, pointers: list[Array]) -> list[Array]:
    """Return the distances, [B, count, 1] each, of `points` [B, count, D] to reference points.

    Those are each point in the one-hot `pointers`, the nearest neighbor, and the centroid.
    """

    def compute_distance(target: Array) -> Array:
        return jnp.sqrt(jnp.square(points - target[:, None]).sum(-1, keepdims=True))

    squared = sum(jnp.square(x[:, :, None] - x[:, None]) for x in jnp.unstack(points, axis=-1))
    is_neighbor = present[:, :, None] & ~jnp.eye(points.shape[1], dtype=bool)
    nearest = jnp.sqrt(jnp.where(is_neighbor, squared, jnp.inf).min(1))[..., None]
    return [
        *(compute_distance(jnp.where(one_hot > 0, points, 0).sum(1)) for one_hot in pointers),
        jnp.where(nearest < jnp.inf, nearest, 0),
        compute_distance(_average_items(points, present)),
    ]
