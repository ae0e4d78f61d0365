"""The critic's values before and after each step of a rollout."""

import jax
import jax.numpy as jnp
from jax import Array

from rlx.backend import get_backend
from rlx.policy.policy import Policy
from rlx.ppo.rollout import Rollout
from rlx.types import Memory, PyTree


def compute_values(policy: Policy, rollout: Rollout, memory: Memory, chunk_count: int) -> Array:
    """Return V(s) [T, N], computed in `chunk_count` chunks to bound the size of activations."""
    if rollout.value is not None:
        return rollout.value

    def compute_chunk(chunk: PyTree) -> Array:
        obs, first, critic_obs = jax.tree.map(lambda x: x[None], chunk[1:])
        return policy.unroll(obs, chunk[0], first, critic_obs)[0].value

    steps = memory, rollout.obs, jnp.zeros_like(rollout.first), rollout.critic_obs
    chunks = jax.tree.map(lambda x: x.reshape(chunk_count, -1, *x.shape[2:]), steps)
    backend = get_backend()
    max_size = backend.choose_vmap_batch_size(rollout.obs)
    values = backend.limit_vmap_batch_size(lambda: jax.lax.map(compute_chunk, chunks), max_size)
    return values.reshape(rollout.first.shape)


def compute_next_values(policy: Policy, rollout: Rollout, values: Array) -> Array:
    """Return V(s') [T, N]. The critic runs only where the next row of `values` is not V(s')."""
    length, num_envs = values.shape
    time = jnp.arange(length)[:, None]

    def fill_earliest_row(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        is_missing, next_values = carry
        row = is_missing.argmax(0)
        inputs = rollout.next_obs, rollout.next_memory, rollout.next_critic_obs
        outputs, _ = policy.forward(*jax.tree.map(lambda x: x[row, jnp.arange(num_envs)], inputs))
        is_filled = is_missing & (time == row)
        return is_missing & ~is_filled, jnp.where(is_filled, outputs.value, next_values)

    is_missing = (rollout.truncated | (time == length - 1)) & ~rollout.terminated
    initial = is_missing, jnp.roll(values, -1, axis=0)
    return jax.lax.while_loop(lambda carry: carry[0].any(), fill_earliest_row, initial)[1]
