"""Measure the overhead of each adapter, relative to calling its suite directly."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx
from experiments.tables import print_table
from rlx.types import Mask, Observation, PyTree, State

ENVS = (
    "gymnax:CartPole-v1",
    "gymnax:Breakout-MinAtar",
    "pgx:2048",
    "pgx:connect_four",
    "jumanji:Knapsack-v1",
    "jumanji:Snake-v1",
)

Position = tuple[State, Observation, Mask]
Transition = tuple[State, Observation, Mask, Any, Any]  # the last two are `reward` and `done`
Reset = Callable[[Array], Transition]
Step = Callable[[Array, State, Array], Transition]


def _make_native_functions(name: str) -> tuple[Reset, Step]:
    """Return reset and step functions that call the suite of the environment `name` directly."""
    adapter: Any = rlx.make(name)
    native_env = adapter.factory.build_env()

    def unpack_pgx(state: State) -> Transition:
        return state, state.observation, state.legal_action_mask, state.rewards[0], state.terminated

    def unpack_jumanji(state: State, ts: PyTree) -> Transition:
        return state, ts.observation, ts.observation.action_mask, ts.reward, ts.last()

    def reset_gymnax(key: Array) -> Transition:
        obs, state = native_env.reset_env(key, adapter.params)
        return state, obs, jnp.ones(native_env.num_actions, bool), 0.0, False

    def step_gymnax(key: Array, state: State, action: Array) -> Transition:
        obs, state, reward, done, _ = native_env.step_env(key, state, action, adapter.params)
        done |= native_env.is_truncated(state, adapter.params)
        return state, obs, jnp.ones(native_env.num_actions, bool), reward, done

    functions_by_suite: dict[str, tuple[Reset, Step]] = {
        "gymnax": (reset_gymnax, step_gymnax),
        "pgx": (
            lambda key: unpack_pgx(native_env.init(key)),
            lambda key, state, action: unpack_pgx(native_env.step(state, action, key)),
        ),
        "jumanji": (
            lambda key: unpack_jumanji(*native_env.reset(jax.random.key_data(key))),
            lambda key, state, action: unpack_jumanji(*native_env.step(state, action)),
        ),
    }
    return functions_by_suite[name.partition(":")[0]]


def _make_adapter_functions(name: str) -> tuple[Reset, Step]:
    """Return reset and step functions that call the environment `name` through its adapter."""
    env = rlx.make(name)

    def unpack_time_step(state: State, ts: rlx.TimeStep) -> Transition:
        return state, ts.obs, ts.mask, ts.reward, ts.done

    return (
        lambda key: unpack_time_step(*env.reset(key)),
        lambda key, state, action: unpack_time_step(*env.step(key, state, action)),
    )


def _make_rollout(reset: Reset, step: Step, num_envs: int, length: int) -> Callable[[], object]:
    """Return a rollout of random legal actions, with precomputed resets and random numbers."""
    starts = jax.vmap(reset)(jax.random.split(jax.random.key(0), num_envs))[:3]
    keys = jax.random.split(jax.random.key(1), (length, num_envs))
    scores = jax.random.uniform(jax.random.key(2), (length, *starts[2].shape))

    def step_or_reset(
        start: Position, position: Position, key: Array, scores: Array
    ) -> tuple[Position, Array]:
        state, _, mask = position
        state, obs, mask, reward, done = step(key, state, jnp.where(mask, scores, -1).argmax())
        return jax.tree.map(lambda a, b: jnp.where(done, a, b), start, (state, obs, mask)), reward

    @jax.jit
    def run_rollout(starts: Position, keys: Array, scores: Array) -> PyTree:
        def step_batch(positions: Position, inputs: tuple[Array, Array]) -> PyTree:
            positions, reward = jax.vmap(step_or_reset)(starts, positions, *inputs)
            return positions, (positions[1], reward)

        return jax.lax.scan(step_batch, starts, (keys, scores))

    return lambda: jax.block_until_ready(run_rollout(starts, keys, scores))


def main(
    names: tuple[str, ...] = ENVS,
    num_envs: int = 256,
    length: int = 32,
    repeats: int = 200,
    cpu_time: bool = False,
) -> None:
    """Time the same rollout with and without the adapter, in alternation.

    Args:
        names: The environments. Each must have a single action head.
        num_envs: The number of parallel environments.
        length: The number of steps of each environment in one timing.
        repeats: The number of pairs of timings. The median ratio is reported.
        cpu_time: Measure CPU time, which is less sensitive to load, instead of wall time.
    """
    clock, rows = time.process_time if cpu_time else time.perf_counter, []
    for name in names:
        rollouts = [
            _make_rollout(*make_functions(name), num_envs, length)
            for make_functions in (_make_native_functions, _make_adapter_functions)
        ]
        seconds = np.zeros((1 + repeats, len(rollouts)))
        for repeat, index in np.ndindex(seconds.shape):
            start = clock()
            rollouts[index]()
            seconds[repeat, index] = clock() - start
        native, adapted = seconds[1:].T  # the first row includes compilation
        rate = num_envs * length / np.median(native)
        rows.append([f"`{name}`", f"{rate:,.0f}", f"{np.median(adapted / native) - 1:+.1%}"])
    print_table(["environment", "native steps per second", "adapter overhead"], rows)
