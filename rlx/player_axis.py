"""Arrays with one entry per player: rewards, values, potentials and recurrent state."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from rlx.episodes import get_reward_sign
from rlx.trees import select_rows
from rlx.types import Memory


def expand_player_axis(x: Array, player: Array, num_players: int) -> Array:
    """Return `x` with shape [..., num_players].

    If `x` has no player axis, `player` [...] gets `x` and the opponent gets `-x`.

    >>> expand_player_axis(jnp.array(3.0), jnp.array(1), 2).tolist()
    [-3.0, 3.0]
    """
    if x.ndim > player.ndim:
        return x
    if num_players == 1:
        return x[..., None]
    return x[..., None] * get_reward_sign(player[..., None], jnp.arange(num_players))


def select_player(x: Array, player: Array) -> Array:
    """Index `x` [*batch, num_players, ...] by `player` [*batch], giving [*batch, ...]."""
    if x.shape[player.ndim] == 1:
        return x.squeeze(player.ndim)
    index = player.reshape(player.shape + (1,) * (x.ndim - player.ndim))
    return jnp.take_along_axis(x, index, player.ndim).squeeze(player.ndim)


def compute_margin(returns: Array, player: Array) -> Array:
    """Return the entry of `player` [...] in `returns` [..., num_players], minus the best other."""
    is_player = player[..., None] == jnp.arange(returns.shape[-1])
    return select_player(returns, player) - jnp.where(is_player, -jnp.inf, returns).max(-1)


class HasMemory(Protocol):
    """A policy or another agent that may have a recurrent state."""

    def initial_memory(self, batch_shape: tuple[int, ...] = ()) -> Memory:
        """Return the recurrent state at the start of an episode, [*batch_shape, ...]."""


class PlayerMemories(NamedTuple):
    """Stores one recurrent state per player, so that none depends on another's observations.

    With one player, the recurrent state has no player axis.
    """

    num_players: int

    def create_initial_memories(self, agent: HasMemory) -> Memory:
        """Return the recurrent states of all players at the start of an episode."""
        return agent.initial_memory((self.num_players,) if self.num_players > 1 else ())

    def get_memory(self, memories: Memory, player: Array) -> Memory:
        """Return the recurrent state of `player` [...]."""
        if self.num_players == 1:
            return memories
        return jax.tree.map(lambda x: select_player(x, player), memories)

    def set_memory(self, memories: Memory, player: Array, memory: Memory) -> Memory:
        """Return `memories` with `memory` as the recurrent state of `player` [...]."""
        if self.num_players == 1:
            return memory
        is_player = player[..., None] == jnp.arange(self.num_players)
        expanded = jax.tree.map(lambda x: jnp.expand_dims(x, player.ndim), memory)
        return select_rows(is_player, expanded, memories)
