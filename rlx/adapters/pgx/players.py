"""Search-based opponents for pgx's two-player, zero-sum games of perfect information."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import pgx
from jax import Array
from jax.tree_util import Partial

from rlx.adapters.env_factory import EnvFactory
from rlx.types import Observation, State

_DEPTH_DISCOUNT = 0.99  # prefers an early win to a late one
_MAX_LEAF_COUNT = 20_000
_PLAYOUT_COUNT = 200


def _select_best_action(key: Array, values: Array, mask: Array) -> Array:
    """Return the legal action with the maximum of `values`, breaking ties at random."""
    is_best = mask & (values == jnp.where(mask, values, -jnp.inf).max())
    return jnp.where(is_best, jax.random.uniform(key, mask.shape), -1).argmax()


def _compute_action_values(env: pgx.Env, key: Array, game: pgx.State, depth: int) -> Array:
    """Return the minimax value of each action. A nonterminal state at `depth` counts as a draw."""

    def compute_value(action: Array) -> Array:
        child = env.step(game, action, key)
        reward = child.rewards[game.current_player]
        if depth == 1:
            return reward
        values = _compute_action_values(env, jax.random.fold_in(key, depth), child, depth - 1)
        child_value = _DEPTH_DISCOUNT * jnp.where(child.legal_action_mask, values, -jnp.inf).max()
        child_value *= jnp.where(child.current_player == game.current_player, 1, -1)
        return reward + jnp.where(child.terminated, 0, child_value)

    return jax.vmap(compute_value)(jnp.arange(len(game.legal_action_mask)))


def _make_minimax(depth: int) -> Callable[..., Array]:
    def select_by_minimax(
        factory: EnvFactory, key: Array, obs: Observation, mask: Array, state: State
    ) -> Array:
        tie_key, key = jax.random.split(key)
        values = _compute_action_values(factory.build_env(), key, state.game, depth)
        return _select_best_action(tie_key, values, mask)

    return select_by_minimax


_MINIMAX_BY_DEPTH = {depth: _make_minimax(depth) for depth in (2, 4)}


def _select_by_playouts(
    factory: EnvFactory, time_limit: int, key: Array, obs: Observation, mask: Array, state: State
) -> Array:
    """Distribute random playouts evenly over the legal actions, and select the best mean."""
    env, (order_key, tie_key, key) = factory.build_env(), jax.random.split(key, 3)
    order = jnp.argsort(jnp.where(mask, jax.random.uniform(order_key, mask.shape), 2))
    first_actions = order[jnp.arange(_PLAYOUT_COUNT) % mask.sum()]

    def take_random_step(carry: tuple[Array, pgx.State]) -> tuple[Array, pgx.State]:
        (key, action_key, step_key), game = jax.random.split(carry[0], 3), carry[1]
        counts = game.legal_action_mask.cumsum()
        action = (counts > jax.random.uniform(action_key) * counts[-1]).argmax()
        return key, env.step(game, action, step_key)

    def run_playout(key: Array, first_action: Array) -> Array:
        step_key, key = jax.random.split(key)
        _, final = jax.lax.while_loop(
            lambda carry: ~carry[1].terminated & (carry[1]._step_count < time_limit),
            take_random_step,
            (key, env.step(state.game, first_action, step_key)),
        )
        return final.rewards[state.game.current_player]

    returns = jax.vmap(run_playout)(jax.random.split(key, _PLAYOUT_COUNT), first_actions)
    counts, totals = (jnp.zeros(mask.shape).at[first_actions].add(x) for x in (1, returns))
    return _select_best_action(tie_key, totals / jnp.maximum(counts, 1), counts > 0)


def make_players(
    factory: EnvFactory, num_actions: int, time_limit: int
) -> dict[str, Callable[..., Array]]:
    """Return `playouts-200`, and each minimax player with at most `_MAX_LEAF_COUNT` leaves."""
    players: dict[str, Callable[..., Array]] = {
        f"minimax-{depth}": Partial(player, factory)
        for depth, player in _MINIMAX_BY_DEPTH.items()
        if num_actions**depth <= _MAX_LEAF_COUNT
    }
    players[f"playouts-{_PLAYOUT_COUNT}"] = Partial(_select_by_playouts, factory, time_limit)
    return players
