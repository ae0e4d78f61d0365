"""Extensions, an NNX network and an environment that runs name by this file's path."""

import jax.numpy as jnp
from flax import nnx

import rlx


class UpdateCounter(rlx.Extension):
    """Adds `increment` to its state in each update, and a constant `weight` to the loss."""

    weight: float = 0.5
    increment: float = 1.0
    size: int = rlx.static(2)

    def init_state(self, policy):
        return jnp.zeros(self.size)

    def process_batch(self, state, policy, rollout, batch):
        return state + self.increment, batch, {}

    def compute_loss(self, policy, outputs, batch):
        return {"constant_loss": jnp.full_like(outputs.value, self.weight)}


class RequiredField(rlx.Extension):
    scale: float


class LinearNNX(nnx.Module):
    def __init__(self, space, rngs, gain=1.0, hidden=(4,)):
        self.gain = gain
        self.first = nnx.Linear(2, hidden[0], rngs=rngs)
        self.second = nnx.Linear(hidden[0], space.num_logits + 1, rngs=rngs)

    def __call__(self, obs, space):
        output = self.gain * self.second(self.first(jnp.stack([obs["cell"], obs["time"]], -1)))
        return output[:, :-1], output[:, -1]


class HiddenBonus(rlx.Env):
    """Two steps. Only the critic observes the bonus, which is always 7."""

    action_space = rlx.spaces.Discrete(2)

    @property
    def preset(self):
        sizes = {"total_steps": 32, "num_envs": 4, "rollout_length": 4, "num_minibatches": 1}
        return sizes | {"network": rlx.networks.MLP(()), "normalize_obs": True, "num_epochs": 1}

    def reset(self, key):
        return self.step(key, jnp.float32(-1), 0)

    def step(self, key, time, action):
        obs, mask, bonus = time[None] + 1, jnp.ones(2, bool), jnp.full(1, 7.0)
        return time + 1, rlx.TimeStep(obs, mask, 7.0 * action, time == 1, critic_obs=bonus)
