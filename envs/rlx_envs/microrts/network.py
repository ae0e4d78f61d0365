"""A network over the idle units that shares its weights across the four directions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx
from rlx_envs.microrts.slots import CHOICES_PER_SIDE, NUM_IDLE_CHOICES

_LOGIT_GAIN = 0.01  # small, so that the initial policy is nearly uniform


class SideNetwork(nn.Module):
    """Scores each unit's choices from its surroundings. The parameters fit any map size.

    Each unit has features for each of its four sides. The network is equivariant to 90-degree
    rotations: rotating a unit's surroundings permutes its logits.

    Attributes:
        width: The number of features per side.
        layers: The number of hidden layers per unit.
        hidden: The width of the layers that read the board totals.
    """

    width: int = 16
    layers: int = 2
    hidden: int = 64

    shares_trunk = True

    @nn.compact
    def __call__(
        self, obs: dict[str, Array], space: rlx.spaces.Space, critic_obs: object = None
    ) -> tuple[Array, Array]:
        """Return logits [B, slots × 14] and values [B] for `obs`. Only values read `critic_obs`."""
        if min(self.width, self.layers, self.hidden) < 1:
            raise ValueError(
                "width, layers and hidden must be at least 1, "
                f"got {self.width}, {self.layers} and {self.hidden}"
            )
        if not isinstance(obs, dict):
            raise ValueError(
                'SideNetwork requires the dict observation of MicroRTS with interface="slots", '
                f"got {type(obs).__name__}"
            )
        batch_size, slot_count = obs["units"].shape[:2]
        units = obs["units"].reshape(batch_size * slot_count, -1)
        board = nn.relu(rlx.networks.Tower((), "relu", self.hidden, 2**0.5)(obs["totals"]))

        def flatten_feature(name: str) -> Array:
            return obs[name].reshape(len(units), -1).astype(units.dtype)

        def project_to_all_sides(name: str, x: Array) -> Array:
            kernel = self._create_kernel(name, (x.shape[-1], self.width), 0.5)
            return x @ jnp.tile(kernel, 4)

        x = self._apply_equivariant_layer("near", flatten_feature("near"), self.width)
        x += project_to_all_sides("unit", units)
        x += self._apply_equivariant_layer("sides", flatten_feature("sides"), self.width)
        x = nn.relu(x + project_to_all_sides("board", board).repeat(slot_count, 0))
        for layer in range(1, self.layers):
            x += nn.relu(self._apply_equivariant_layer(f"layer{layer}", x, self.width))
        side_kernel = self._to_block_circulant(
            self._create_kernel("verbs", (4, self.width, CHOICES_PER_SIDE), _LOGIT_GAIN)
        )
        idle_kernel = jnp.tile(
            self._create_kernel("pauses", (self.width, NUM_IDLE_CHOICES), _LOGIT_GAIN), (4, 1)
        )
        logits = x @ jnp.hstack([idle_kernel / 2, side_kernel])

        used = obs["units"].any(-1)[..., None]
        idle = jnp.where(used, x.reshape(batch_size, slot_count, -1), 0).sum(1)
        critic_inputs = rlx.networks.flatten([jnp.hstack([board, idle / 4]), critic_obs])
        value = rlx.networks.Tower((self.hidden,), "relu", 1)(critic_inputs)
        return logits.reshape(batch_size, -1), value[:, 0]

    @nn.nowrap
    def _apply_equivariant_layer(self, name: str, x: Array, width: int) -> Array:
        """Map `x` [N, 4 F] to [N, 4 `width`] with weights that depend on the relative side."""
        return x @ self._to_block_circulant(
            self._create_kernel(name, (4, x.shape[-1] // 4, width), 1.0)
        )

    @nn.nowrap
    def _to_block_circulant(self, kernel: Array) -> Array:
        rotations = [jnp.roll(kernel, side, 0) for side in range(4)]
        return jax.lax.collapse(jnp.concatenate(rotations, -1), 0, 2)

    @nn.nowrap
    def _create_kernel(self, name: str, shape: tuple[int, ...], gain: float) -> Array:
        init = nn.initializers.variance_scaling(2 * gain**2, "fan_in", "uniform")
        return self.param(name, init, shape, np.float32)
