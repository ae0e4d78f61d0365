"""The pool of past policies behind the opponent "past"."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx.policy.policy import Policy
from rlx.types import Params, PyTree


class SnapshotPool(NamedTuple):
    """A ring buffer of policy snapshots, [pool_size, ...]."""

    params: Params
    obs_moments: PyTree

    @classmethod
    def from_policy(cls, policy: Policy, pool_size: int) -> "SnapshotPool":
        """Return a pool that holds `pool_size` copies of `policy`."""
        snapshot = cls(policy.params, policy.obs_moments)
        return jax.tree.map(lambda x: jnp.stack([x] * pool_size), snapshot)

    def add_snapshot(self, policy: Policy, update: Array, span: ArrayLike) -> "SnapshotPool":
        """Overwrite the oldest snapshot with `policy` once every `span / pool_size` updates."""
        period = jnp.maximum(jnp.asarray(span / self._size).astype(jnp.int32), 1)
        count, offset = jnp.divmod(update, period)
        index = count % self._size
        return jax.tree.map(
            lambda old, new: old.at[index].set(jnp.where(offset == 0, new, old[index])),
            self,
            SnapshotPool(policy.params, policy.obs_moments),
        )

    def get_snapshot(self, policy: Policy, update: Array) -> Policy:
        """Return `policy` with the parameters of the snapshot that `update` plays against.

        One snapshot per episode would need a copy of the network for each environment.
        """
        return policy.replace(**jax.tree.map(lambda x: x[update % self._size], self)._asdict())

    @property
    def _size(self) -> int:
        return len(jax.tree.leaves(self)[0])
