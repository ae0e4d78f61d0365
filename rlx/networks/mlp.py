"""Fully connected networks."""

from collections.abc import Sequence

import flax.linen as nn
from jax import Array

from rlx.backend import CompressedInputs
from rlx.networks.conditioning import offer
from rlx.networks.layers import ACTOR_GAIN, Activation, Tower, append_critic_obs, flatten
from rlx.spaces import Space
from rlx.types import Observation, PyTree


class MLP(nn.Module):
    """A separate actor and critic on the flattened observation.

    Attributes:
        hidden: The width of each hidden layer, in both the actor and the critic.
        activation: The activation function of the hidden layers.
    """

    hidden: Sequence[int] = (64, 64)
    activation: Activation = "tanh"

    takes_indices = False
    separate_critic = True

    @nn.compact
    def __call__(
        self, obs: Observation, space: Space, critic_obs: Observation = None
    ) -> tuple[Array, Array]:
        x = obs if isinstance(obs, CompressedInputs) else flatten(obs)
        return apply_actor_critic(self, space, x, x, critic_obs)


def apply_actor_critic(
    network: nn.Module,
    space: Space,
    actor_inputs: PyTree,
    critic_inputs: PyTree,
    critic_obs: Observation,
) -> tuple[Array, Array]:
    """Return the logits and the value from two new towers, within the `__call__` of `network`.

    The towers use the fields `hidden` and `activation` of `network`.
    """
    actor = Tower(network.hidden, network.activation, space.num_logits, ACTOR_GAIN, name="actor")
    critic = Tower(network.hidden, network.activation, 1, name="critic")
    logits, features = actor(actor_inputs, with_hidden=True)
    offer(network, features)
    return logits, critic(append_critic_obs(critic_inputs, critic_obs))[..., 0]
