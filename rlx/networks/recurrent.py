"""A recurrent network, for partially observable tasks."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import orthogonal

from rlx.networks.layers import HIDDEN_GAIN, Activation, flatten, get_activation, make_dense
from rlx.networks.mlp import apply_actor_critic
from rlx.spaces import Space
from rlx.types import Observation


class Recurrent(nn.Module):
    """A shared input layer and GRU, followed by a separate actor and critic.

    Attributes:
        memory_size: The width of the input layer and of the GRU's recurrent state.
        hidden: The width of each hidden layer, in both the actor and the critic.
        activation: The activation function of the input layer and the hidden layers.
    """

    memory_size: int = 64
    hidden: Sequence[int] = (64,)
    activation: Activation = "tanh"

    shares_trunk = True
    takes_indices = False

    def initial_memory(self) -> Array:
        """Return the recurrent state at the start of an episode, [memory_size]."""
        return jnp.zeros(self.memory_size, jnp.float32)

    @nn.compact
    def __call__(
        self,
        obs: Observation,
        space: Space,
        memory: Array,
        first: Array,
        critic_obs: Observation = None,
    ) -> tuple[Array, Array, Array]:
        size = self.memory_size
        if size < 1:
            raise ValueError(f"memory_size must be at least 1, not {size}")
        x = make_dense(size, orthogonal(HIDDEN_GAIN))(flatten(obs, batch_axes=2))
        # Unlike flax's GRUCell, this leaves only one matrix product inside the scan.
        inputs = make_dense(3 * size, orthogonal())(get_activation(self.activation)(x))
        weights = self.param("recurrence", orthogonal(), (size, 3 * size), jnp.float32)

        def step_gru(state: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            input_term, is_first = step
            state = jnp.where(is_first[:, None], 0, state)
            state_term = state @ weights
            gates = nn.sigmoid(input_term[:, size:] + state_term[:, size:])
            candidate = jnp.tanh(input_term[:, :size] + gates[:, :size] * state_term[:, :size])
            state = candidate + gates[:, size:] * (state - candidate)
            return state, state

        final_state, x = jax.lax.scan(step_gru, memory.astype(inputs.dtype), (inputs, first))
        return *apply_actor_critic(self, space, x, x, critic_obs), final_state.astype(memory.dtype)
