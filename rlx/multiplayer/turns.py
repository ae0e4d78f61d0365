"""Sequences of steps in which several players take turns: their values and recurrent states."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx.discounting import accumulate_discounted
from rlx.multiplayer.opponents import OpponentAssignment
from rlx.player_axis import PlayerMemories
from rlx.policy.policy import Outputs, Policy
from rlx.trees import select_rows
from rlx.types import Memory, Observation


class Turns(NamedTuple):
    """The current and next player of each step, [T, N]. With one player, both are 0."""

    player: Array
    next_player: Array
    assignment: OpponentAssignment | None  # without memories; None without opponents
    is_learner: Array | None  # whether the learner acted; None without opponents
    next_is_learner: Array | None
    next_is_eliminated: Array | None  # [T, N, num_players], if the environment reports it


def skip_unknown_values(
    turns: Turns,
    values: tuple[Array, Array],
    potentials: tuple[Array, Array],
    truncated: Array,
    gae_lambda: float | Array,
    is_symmetric: bool,
) -> tuple[Array, Array, float | Array]:
    """Return the `value`, `next_value` and `gae_lambda` for GAE along the player axis.

    The critic estimates the value of the player whose observation it reads, on the learner's
    turns. Elsewhere the returned value is 0 and λ is 1, so that the sampled return continues.

    Args:
        turns: The players of each step.
        values: The critic's values before and after each step, [T, N, num_players] each.
        potentials: The potentials before and after each step, in the critic's units.
        truncated: Whether each step truncated its episode, [T, N, num_players].
        gae_lambda: λ at the steps whose next value is known.
        is_symmetric: Whether one player's value also determines the other's: the game is
            zero-sum, and has no hidden information.
    """
    (value, next_value), (potential, next_potential) = values, potentials
    if is_symmetric and turns.is_learner is None:
        return value, next_value, gae_lambda

    def has_value(player: Array, is_learner: Array | None) -> Array:
        is_observed = (player[..., None] == jnp.arange(value.shape[-1])) | is_symmetric
        return is_observed if is_learner is None else is_observed & is_learner[..., None]

    is_known = has_value(turns.player, turns.is_learner)
    next_is_known = has_value(turns.next_player, turns.next_is_learner)
    # A truncation before a player's turn bootstraps from its last known value. That value includes
    # the potential at that time, less the current one, so that the shaping still telescopes.
    last = accumulate_discounted(
        is_known * (value + potential), ~is_known, jnp.zeros_like(value[0])
    )
    if turns.next_is_eliminated is not None:
        last = jnp.where(turns.next_is_eliminated, 0.0, last)
    bootstrap = truncated.at[-1].set(True) * (last - next_potential)
    return (
        is_known * value,
        jnp.where(next_is_known, next_value, bootstrap),
        jnp.where(next_is_known, gae_lambda, 1.0),
    )


def unroll_by_player(
    policy: Policy,
    obs: Observation,
    memories: Memory,
    first: Array,
    critic_obs: Observation,
    player: Array,
) -> tuple[Outputs, Memory]:
    """Compute `Policy.unroll` with one recurrent state per player: `memories` is [B, P, ...]."""
    layout = PlayerMemories(jax.tree.leaves(memories)[0].shape[1])
    initial = jax.tree.map(lambda x: x[None], layout.create_initial_memories(policy))

    def apply_step(memories: Memory, row: tuple[Array, ...]) -> tuple[Memory, Outputs]:
        obs, first, critic_obs, player = row
        memories = select_rows(first, initial, memories)
        outputs, memory = policy.forward(obs, layout.get_memory(memories, player), critic_obs)
        return layout.set_memory(memories, player, memory), outputs

    memories, outputs = jax.lax.scan(apply_step, memories, (obs, first, critic_obs, player))
    return outputs, memories
