"""Initializes the arrays that a user's environment creates on first use."""

from contextlib import suppress

import jax

from rlx import episodes
from rlx.env import Env

_initialized_names: set[str] = set()


def initialize_caches(name: str, env: Env) -> None:
    """Trace one reset, one step and the potentials of `env` with constants evaluated eagerly.

    An array that is cached, or built by a lazy import, is then concrete. In an ordinary trace it
    would be a tracer, which every later trace rejects. This runs once for each `name`.
    """
    if env.on_host or name in _initialized_names:
        return
    _initialized_names.add(name)

    def trace_episode(key: jax.Array) -> None:
        with jax.ensure_compile_time_eval():
            state = episodes.start_episode(env, key).state
            for potential in env.potentials.values():
                potential(state)

    with suppress(Exception):  # the caller's own trace raises it again, with more context
        jax.eval_shape(trace_episode, jax.eval_shape(lambda: jax.random.key(0)))
