"""The critic of one cost: a copy of the policy's network, of which only the value is trained."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from rlx.discounting import accumulate_discounted
from rlx.policy.policy import Policy
from rlx.ppo.advantages import gae
from rlx.ppo.rollout import Rollout
from rlx.ppo.settings import Settings
from rlx.ppo.values import compute_next_values, compute_values
from rlx.types import Params, PyTree

_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-3))


class CostCritic(NamedTuple):
    """The state of a cost critic. Its values are in units of the RMS of the discounted cost.

    It reads the policy's normalized observations, and the policy's recurrent state.
    """

    params: Params
    opt_state: optax.OptState
    value_offset: Array
    mean_square: Array  # of the discounted cost
    update_count: Array
    discounted_costs: Array  # of the current episodes, [N]

    @classmethod
    def from_policy(cls, policy: Policy, num_envs: int) -> "CostCritic":
        """Return a critic that starts from the parameters of `policy`."""
        zero, zeros = jnp.zeros((), jnp.float32), jnp.zeros(num_envs, jnp.float32)
        return cls(policy.params, _OPTIMIZER.init(policy.params), zero, zero, zero, zeros)

    def learn_from_rollout(
        self, settings: Settings, policy: Policy, rollout: Rollout, cost: Array
    ) -> tuple["CostCritic", Array, Array]:
        """Return the trained critic, the advantages of `cost` [T, N], and the mean loss."""
        discount = jnp.asarray(settings.gamma, jnp.float32) ** rollout.duration
        running = accumulate_discounted(cost, discount * ~rollout.first, self.discounted_costs)
        change = jnp.square(running).mean() - self.mean_square
        mean_square = self.mean_square + change / (self.update_count + 1)
        cost /= jnp.where(mean_square > 0, jnp.sqrt(mean_square), 1)

        critic = policy.replace(params=self.params, value_offset=self.value_offset)
        rollout = rollout._replace(value=None)
        values = compute_values(critic, rollout, rollout.memory, settings.num_minibatches)
        next_values = compute_next_values(critic, rollout, values)
        terminated, truncated = rollout.terminated, rollout.truncated
        if (failed := rollout.infeasible) is not None:  # a failure must not save future costs
            next_values = jnp.where(failed, values, next_values)
            terminated, truncated = terminated & ~failed, truncated | failed
        steps = cost, values, next_values, terminated, truncated
        advantages = gae(*steps, gamma=discount, gae_lambda=settings.gae_lambda)

        offset = self.value_offset + advantages.mean()
        critic = critic.replace(value_offset=offset)
        params, opt_state, loss = self._fit_values(settings, critic, rollout, values + advantages)
        trained = CostCritic(
            params, opt_state, offset, mean_square, self.update_count + 1, running[-1]
        )
        return trained, advantages, loss

    def _fit_values(
        self, settings: Settings, critic: Policy, rollout: Rollout, targets: Array
    ) -> tuple[Params, optax.OptState, Array]:
        def compute_loss(params: Params, minibatch: PyTree) -> Array:
            obs, critic_obs, target = jax.tree.map(lambda x: x[None], minibatch[1:])
            first = jnp.zeros(target.shape, bool)
            outputs, _ = critic.replace(params=params).unroll(obs, minibatch[0], first, critic_obs)
            return optax.l2_loss(outputs.value, target).mean()

        def take_step(carry: PyTree, index: Array) -> tuple[PyTree, Array]:
            minibatch = jax.tree.map(lambda x: x[:, index], samples)
            loss, gradient = jax.value_and_grad(compute_loss)(carry[0], minibatch)
            updates, opt_state = _OPTIMIZER.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], updates), opt_state), loss

        # Each minibatch takes every n-th sample, so it covers all time steps without a shuffle.
        count = settings.num_minibatches
        samples = jax.tree.map(
            lambda x: x.reshape(targets.size // count, count, *x.shape[2:]),
            (rollout.memory, rollout.obs, rollout.critic_obs, targets),
        )
        indices = jnp.arange(settings.steps_per_update) % count
        (params, opt_state), losses = jax.lax.scan(take_step, self[:2], indices)
        return params, opt_state, losses.mean()
