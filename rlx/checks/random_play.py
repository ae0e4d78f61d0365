"""Random legal play, with one episode per seed, that records the data for the runtime checks."""

from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from rlx import episodes
from rlx.env import Env, Potential, TimeStep
from rlx.host_protocol import get_host_resources
from rlx.spaces import Decision
from rlx.trees import select_rows, unwrap_key
from rlx.types import Action, PyTree, State

_ENV_STREAM, _ACTION_STREAM = 0, 1


class Frame(NamedTuple):
    """A batch of episodes after one step, as NumPy arrays [episodes, ...]."""

    step: int
    valid: np.ndarray  # False if the episode stopped at an earlier step
    active: np.ndarray  # whether the episode continues after this step
    state: State
    ts: TimeStep
    action: Action  # the action that led to `state`
    dead_end: np.ndarray
    potentials: dict[str, np.ndarray]


def _select_extreme(per_player: ArrayLike) -> Array:
    """Return the entry of `per_player` that is NaN, or else has the largest magnitude."""
    values = jnp.asarray(per_player, jnp.float32).ravel()
    return values[jnp.abs(values).argmax()]


def _derive_key(seed: Array, step: int, stream: int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), stream)


class RandomPlay:
    """A generator of random episodes, each of which depends only on its seed.

    A host environment may allow only one open instance, so its episodes run sequentially on a
    reserved instance, until `close`.
    """

    def __init__(self, env: Env, potentials: Mapping[str, Potential]) -> None:
        self.env = get_host_resources(env).reserve(jax.random.key(0)) if env.on_host else env
        space = env.action_space
        tries_dead_ends = not env.on_host and episodes.has_hard_constraints(env)

        def make_record(current: episodes.EnvState, ts: TimeStep, decision: Decision) -> PyTree:
            values = {
                name: _select_extreme(sum(jax.tree.leaves(potential(current.state))))
                for name, potential in potentials.items()
            }
            action = space.to_action(decision.choices)
            infeasible = None
            if tries_dead_ends:  # the step from a dead end may declare it
                infeasible = episodes.step_episode(env, jax.random.key(0), current, action)[
                    1
                ].infeasible
            dead_end = episodes.is_undeclared_dead_end(
                space.judge(current.mask, action), infeasible
            )
            dead_end &= ~jnp.asarray(ts.done)
            ts = ts.replace(reward=_select_extreme(ts.reward))
            record = current.state, ts, action, dead_end, values
            return jax.tree.map(lambda x: unwrap_key(jnp.asarray(x)), record)

        def reset_env(env: Env, seed: Array) -> PyTree:
            start = episodes.start_episode(env, _derive_key(seed, 0, _ENV_STREAM))
            ts = TimeStep(start.obs, start.mask, player=start.player, critic_obs=start.critic_obs)
            placeholder = space.choose_action(jnp.zeros(space.num_logits), start.mask, None)
            return start, make_record(start, ts, placeholder)

        def step_env(
            env: Env, step: int, action_step: int, seed: Array, active: Array, current: PyTree
        ) -> PyTree:
            decision = space.sample(_derive_key(seed, action_step, _ACTION_STREAM), current.mask)
            following, ts = episodes.step_episode(
                env,
                _derive_key(seed, step, _ENV_STREAM),
                current,
                space.to_action(decision.choices),
            )
            return select_rows(active, following, current), make_record(following, ts, decision)

        self._reset_batch = jax.jit(jax.vmap(reset_env, (None, 0)))
        self._step_batch = jax.jit(jax.vmap(step_env, (None, None, None, 0, 0, 0)))

    def close(self) -> None:
        """Close the reserved instance of a host environment."""
        if self.env.on_host:
            jax.block_until_ready(get_host_resources(self.env).close(True))

    def split_seeds(self, seeds: np.ndarray) -> list[np.ndarray]:
        """Split `seeds` into the batches that `iterate_frames` can play in parallel."""
        return np.split(seeds, len(seeds) if self.env.on_host else 1)

    def collect_frames(
        self, seeds: np.ndarray, length: int, swap_step: int | None = None
    ) -> list[Frame]:
        """Return up to `length` initial frames of all `seeds`, concatenated over the batches."""
        batches = [
            list(islice(self.iterate_frames(batch, swap_step), length))
            for batch in self.split_seeds(seeds)
        ]
        merged = []
        for step in range(max(map(len, batches))):
            frames = [
                batch[step] if step < len(batch) else batch[-1]._replace(valid=batch[-1].active)
                for batch in batches
            ]
            # Drop the fields whose structure differs between a reset and a step.
            fields = (x._replace(ts=x.ts.replace(info={}, infeasible=None))[1:] for x in frames)
            merged.append(Frame(step, *jax.tree.map(lambda *x: np.concatenate(x), *fields)))
        return merged

    def iterate_frames(self, seeds: np.ndarray, swap_step: int | None = None) -> Iterator[Frame]:
        """Yield the reset and each step, until no episode is active.

        The steps `swap_step` and `swap_step + 1` exchange the keys that sample their actions.
        """
        swaps = {} if swap_step is None else {swap_step: swap_step + 1, swap_step + 1: swap_step}
        valid = np.ones(len(seeds), bool)
        current, record = self._reset_batch(self.env, seeds)
        for step in count(1):
            state, ts, action, dead_end, potentials = jax.tree.map(np.asarray, record)
            active = valid & ~ts.done & ~dead_end
            yield Frame(step - 1, valid, active, state, ts, action, dead_end, potentials)
            if not active.any():
                return
            valid, action_step = active, swaps.get(step, step)
            current, record = self._step_batch(self.env, step, action_step, seeds, active, current)


def reduce_per_episode(flags: np.ndarray | Array) -> np.ndarray:
    """Return whether each episode has any of `flags` [episodes, ...] set, [episodes]."""
    return np.asarray(flags.any(tuple(range(1, flags.ndim))))
