"""Mining networks that read only the occupied cells of the board."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx
from rlx_envs.mining import board as b
from rlx_envs.rts import units as u
from rlx_envs.rts.planes import (
    NUM_PLANES,
    ORDER_PLANES,
    OWNER_PLANES,
    UNIT_TYPE_PLANES,
    find_occupied_cells,
    unpack_planes,
)

Observation = Array | dict[str, Array]
"""A batch of planes, packed or not, or a dict of "planes" and "totals"."""

_OUTPUT_GAIN = 0.01  # small, so that the initial policy is nearly uniform
# Adam changes all weights at a similar rate, so layers with only three inputs need a larger gain.
_SIDE_GAIN, _OWNER_GAIN = 8.0, 24.0


class UnitNetwork(nn.Module):
    """Embeds each unit and its neighbors with shared weights, which fit any map size.

    Each unit gets a source logit. Its target logit depends only on its owner, because attacks give
    no reward. The logits of empty cells are 0. The other heads attend to the likely sources.

    Attributes:
        width: The size of a unit's embedding.
        hidden: The width of the two layers that read the pooled embeddings.
        max_units: The number of units that are read, in row-major order. Further units are not
            observed, although the masks still allow them.
    """

    width: int = 32
    hidden: int = 64
    max_units: int = 10

    @nn.compact
    def __call__(
        self, obs: Observation, space: rlx.spaces.Heads, critic_obs: object = None
    ) -> tuple[Array, Array]:
        """Return logits [B, 2N² + 29] and values [B] for `obs`. Only values read `critic_obs`."""
        if min(self.width, self.hidden, self.max_units) < 1:
            raise ValueError(
                "width, hidden and max_units must be at least 1, "
                f"got {self.width}, {self.hidden} and {self.max_units}"
            )
        planes, *totals = _unpack_observation(obs)
        cells, features, neighbor_types = _extract_units(planes, self.max_units)
        units = nn.relu(_make_dense_layer(self.width, "embed")(features))  # [K, B, width]
        pooled = jnp.concatenate([0.5 * units.sum(0), *totals], -1)
        board = nn.relu(_make_dense_layer(self.hidden, "board")(pooled))
        value_and_query = _make_dense_layer(1 + self.width, "query", _OUTPUT_GAIN)(board)
        value, query = jnp.split(value_and_query, [1], -1)
        source = (units * query).sum(-1)

        appears_idle = features[..., OWNER_PLANES + b.AGENT] * features[..., ORDER_PLANES] > 0
        attention_logits = jnp.where(appears_idle, jax.lax.stop_gradient(source), -1e4)
        attention = nn.softmax(attention_logits, 0)[..., None]
        context = jnp.concatenate([(attention * units).sum(0), 0.5 * board], -1)
        plan = nn.relu(_make_dense_layer(self.hidden, "plan")(context))
        order = _make_dense_layer(29, "order", _OUTPUT_GAIN)(plan)
        # A skip connection from each neighbor to its direction's logits, with shared weights.
        attended_neighbors = (attention[..., None] * neighbor_types).sum(0)
        sides = _SIDE_GAIN * _make_dense_layer(4, "sides", _OUTPUT_GAIN)(attended_neighbors)
        order += jnp.pad(sides.swapaxes(1, 2).reshape(-1, 16), ((0, 0), (6, 7)))

        # A bias shared by all of the agent's units has no effect under a mask, but must be learned
        # first without one. A separate path keeps it from disturbing the choice between units.
        owner = features[..., OWNER_PLANES:UNIT_TYPE_PLANES]
        owner_bias = _OWNER_GAIN * _make_dense_layer(2, "owner", 0.0)(owner)
        source, target = source + owner_bias[..., 0], owner_bias[..., 1]

        def scatter_to_board(scores: Array) -> Array:
            empty = jnp.zeros((len(planes), space.sizes[0]), scores.dtype)
            return empty.at[np.arange(len(planes)), cells].add(scores, mode="drop")

        logits = jnp.concatenate([scatter_to_board(source), order, scatter_to_board(target)], -1)
        return logits, _add_critic_term(value, board, critic_obs)[:, 0]


class CellNetwork(nn.Module):
    """Has separate weights for each cell, as in the masking paper, but reads only a few units.

    It does not generalize between cells. The actor and the critic each have one hidden layer, to
    which each unit adds a projection of its planes multiplied by its cell's embedding.

    Attributes:
        hidden: The width of the hidden layer.
        max_units: The number of units that are read, in row-major order.
    """

    hidden: int = 32
    max_units: int = 8

    @nn.compact
    def __call__(
        self, obs: Observation, space: rlx.spaces.Heads, critic_obs: object = None
    ) -> tuple[Array, Array]:
        """Return logits [B, 2N² + 29] and values [B] for `obs`. Only values read `critic_obs`."""
        if min(self.hidden, self.max_units) < 1:
            raise ValueError(
                f"hidden and max_units must be at least 1, got {self.hidden} and {self.max_units}"
            )
        cells, features, _ = _extract_units(_unpack_observation(obs)[0], self.max_units)
        cell_embedding = nn.Embed(
            space.sizes[0], 2 * self.hidden, embedding_init=nn.initializers.normal(1)
        )
        units = cell_embedding(cells) * _make_dense_layer(2 * self.hidden, "planes")(
            features[..., :NUM_PLANES]
        )
        actor, critic = jnp.split(nn.relu(units.sum(0)), 2, -1)
        logits = _make_dense_layer(space.num_logits, "actor", _OUTPUT_GAIN)(actor)
        value = _make_dense_layer(1, "critic", _OUTPUT_GAIN)(critic)
        return logits, _add_critic_term(value, critic, critic_obs)[:, 0]


def _add_critic_term(value: Array, features: Array, critic_obs: object) -> Array:
    """Return `value` [B, 1] plus an MLP of `features` and `critic_obs`, unless that is None."""
    if critic_obs is None:
        return value
    mlp = rlx.networks.Tower(features.shape[-1:], "relu", 1, _OUTPUT_GAIN, name="critic_obs")
    return value + mlp(rlx.networks.flatten([features, critic_obs]))


def _unpack_observation(obs: Observation) -> list[Array]:
    """Return the planes of `obs`, followed by its totals if it has any."""
    leaves = list(map(jnp.asarray, jax.tree.leaves(obs)))
    if leaves[0].ndim < 3 or jnp.issubdtype(leaves[0].dtype, jnp.floating):
        raise ValueError(
            "obs must be a batch of Mining's integer planes, without normalize_obs; "
            f"got {leaves[0].dtype} of shape {leaves[0].shape}"
        )
    return leaves


def _extract_units(planes: Array, count: int) -> tuple[Array, Array, Array]:
    """Extract the first `count` units from a batch of `planes`, packed or not.

    Returns their cells [K, B], their features [K, B, F], and whether each neighbor is empty, a pile
    or a base [K, B, 4, 3]. The features of a missing unit are 0.
    """
    batch_size, size = planes.shape[:2]
    flat, rows = jax.lax.collapse(planes, 1, 3), np.arange(batch_size)

    def gather_planes(index: tuple[Array | np.ndarray, ...], plane_slice: slice) -> Array:
        if flat.ndim == 2:
            return unpack_planes(flat.at[index].get(mode="clip"), plane_slice)
        return flat[..., plane_slice].at[index].get(mode="clip")

    empty = gather_planes((), slice(UNIT_TYPE_PLANES, UNIT_TYPE_PLANES + 1)).reshape(
        batch_size, size, size
    )
    found = find_occupied_cells(empty == 0, count).T
    cells = jnp.minimum(found, size * size - 1)  # ONNX rejects out-of-range indices
    unit_planes = gather_planes((rows, cells), slice(None))
    neighbor_index = rows[:, None], b.get_neighbors(size, cells)
    neighbor_types = gather_planes(
        neighbor_index, slice(UNIT_TYPE_PLANES, UNIT_TYPE_PLANES + u.BARRACKS)
    )
    position = jnp.asarray(_make_position_features(size)).at[cells].get(mode="clip")
    features = jnp.concatenate(
        [unit_planes, neighbor_types.reshape(count, batch_size, -1), position], -1
    )
    return cells, jnp.where((found < size * size)[..., None], features, 0), neighbor_types


def _make_position_features(size: int) -> np.ndarray:
    """Return each cell's two coordinates and its proximity to the four edges, [N², 6]."""
    yx = np.stack(np.divmod(np.arange(size * size), size), -1)
    proximity = 2 * 0.5 ** np.concatenate([yx, size - 1 - yx], -1)
    return np.concatenate([4 * yx / (size - 1) - 2, proximity], -1, dtype=np.float32)


def _make_dense_layer(features: int, name: str, gain: float = 1.0) -> nn.Dense:
    # No bias: one-hot planes and static units already provide constant inputs.
    init = nn.initializers.variance_scaling(2 * gain**2, "fan_in", "uniform")
    return nn.Dense(features, use_bias=False, kernel_init=init, name=name)
