"""Tabular Sarsa with ε-greedy selection among the legal actions, batched over runs."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx.backend import get_backend
from rlx.tabular.mdp import MDP
from rlx.types import PyTree

_CHUNK_LENGTH = 512


class SarsaRuns(NamedTuple):
    """The episode `lengths` [runs, episodes] and the final action values `q` [runs, S, A].

    An episode that did not finish within `max_steps` has length NaN. Illegal actions have -inf.
    """

    lengths: Array
    q: Array


class _SarsaState(NamedTuple):
    q: Array
    state: Array
    action: Array
    episode: Array
    lengths: Array


def sarsa(
    mdp: MDP,
    key: Array,
    episodes: int,
    runs: int = 1,
    *,
    epsilon: ArrayLike = 0.1,
    step_size: ArrayLike = 0.02,
    initial_q: ArrayLike = 0.0,
    max_steps: int = 10**8,
) -> SarsaRuns:
    """Learn by Q(s, a) += step_size (r + γ Q(s', a') − Q(s, a)), breaking ties at random.

    Args:
        mdp: The MDP. For shaping, pass `mdp.with_bonus(mdp.shaping(potential))`.
        key: A PRNG key.
        episodes: The number of episodes of each run.
        runs: The number of independent runs.
        epsilon: The probability of a uniformly random legal action.
        step_size: The learning rate.
        initial_q: The initial action values: a scalar, [S, 1] or [S, A].
        max_steps: The step limit of each run, rounded up to a multiple of 512.

    Returns:
        `SarsaRuns`, with `lengths` [runs, episodes] and `q` [runs, S, A].
    """
    if min(episodes, runs, max_steps) < 1:
        raise ValueError(f"{episodes=}, {runs=} and {max_steps=} must each be at least 1")
    for name, value in (("epsilon", epsilon), ("step_size", step_size)):
        if isinstance(value, int | float) and not 0 <= value <= 1:
            raise ValueError(f"{name} must be between 0 and 1, not {value}")
    if (shape := jnp.shape(initial_q)) not in ((), (len(mdp.mask), 1), mdp.mask.shape):
        raise ValueError(f"initial_q must be a scalar, [S, 1] or [S, A], not of shape {shape}")
    q = jnp.broadcast_to(jnp.asarray(initial_q, float), mdp.mask.shape)
    keys, chunk_count = jax.random.split(key, runs), -(-max_steps // _CHUNK_LENGTH)
    return _train_runs(keys, episodes, mdp, q, epsilon, step_size, chunk_count)


@partial(jax.jit, static_argnums=1)
def _train_runs(keys: Array, *args: PyTree) -> SarsaRuns:
    # XLA compiles one run's scalar loop to a single CPU kernel, three times as fast as a batch.
    limit_batch_size = get_backend().limit_vmap_batch_size
    return jax.vmap(lambda key: limit_batch_size(partial(_train_run, key, *args), 1))(keys)


def _train_run(
    key: Array,
    episodes: int,
    mdp: MDP,
    q: Array,
    epsilon: Array,
    step_size: Array,
    chunk_count: Array,
) -> SarsaRuns:
    q = jnp.where(mdp.mask, jnp.where(mdp.terminal[:, None], 0.0, q), -jnp.inf)
    start_key, key = jax.random.split(key)
    uniforms, start_cdf = jax.random.uniform(start_key, (episodes + 1,)), jnp.cumsum(mdp.start)
    starts = jnp.searchsorted(start_cdf, uniforms[1:] * start_cdf[-1], side="right")
    outcome_cdf = jnp.cumsum(mdp.probs, -1)

    def select_action(q: Array, uniform: Array) -> Array:
        legal, greedy = q > -jnp.inf, q == q.max()
        probs = epsilon * legal / legal.sum() + (1 - epsilon) * greedy / greedy.sum()
        return _invert_cdf(jnp.cumsum(probs), uniform)

    def take_step(carry: _SarsaState, uniforms: Array) -> tuple[_SarsaState, None]:
        q, state, action, episode, lengths = carry
        outcome = state, action, _invert_cdf(outcome_cdf[state, action], uniforms[0])
        done = mdp.terminal[mdp.next_states[outcome]]
        next_state = jnp.where(done, starts[episode + 1], mdp.next_states[outcome])
        next_action = select_action(q[next_state], uniforms[1])
        target = mdp.rewards[outcome] + jnp.where(done, 0, mdp.gamma * q[next_state, next_action])
        rate = jnp.where(episode < episodes, step_size, 0)
        q = q.at[state, action].add(rate * (target - q[state, action]))
        lengths = lengths.at[episode].add(1, mode="drop")
        return _SarsaState(q, next_state, next_action, episode + done, lengths), None

    def run_chunk(carry: tuple[Array, _SarsaState]) -> tuple[Array, _SarsaState]:
        chunk_index, state = carry
        uniforms = jax.random.uniform(jax.random.fold_in(key, chunk_index), (_CHUNK_LENGTH, 2))
        return chunk_index + 1, jax.lax.scan(take_step, state, uniforms)[0]

    action, zero = select_action(q[starts[0]], uniforms[0]), jnp.int32(0)
    start = zero, _SarsaState(q, starts[0], action, zero, jnp.zeros(episodes, jnp.int32))
    _, last = jax.lax.while_loop(
        lambda carry: (carry[0] < chunk_count) & (carry[1].episode < episodes), run_chunk, start
    )
    return SarsaRuns(jnp.where(jnp.arange(episodes) < last.episode, last.lengths, jnp.nan), last.q)


def _invert_cdf(cdf: Array, uniform: Array) -> Array:
    return (cdf <= uniform * cdf[-1]).sum()
