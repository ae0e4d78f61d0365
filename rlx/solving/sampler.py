"""Sampling complete plans that start with a prefix of another plan."""

import math
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlx.backend import get_backend
from rlx.env import Env
from rlx.episodes import DEAD_END, DEAD_END_HINT, EnvState
from rlx.errors import TrainingError
from rlx.networks.protocol import is_recurrent
from rlx.policy.policy import Policy
from rlx.solving import stepping
from rlx.solving.plans import Plan
from rlx.solving.stepping import CHUNK_SIZE, Episodes
from rlx.spaces.decision import Choices

_SHARD_SIZE, _ACCELERATOR_SHARD_SIZE = 16, 1024  # episodes on each device


class PlanSampler:
    """Runs batches of episodes from `start`, on all local devices.

    Attributes:
        batch_size: The number of episodes in a batch.
        plan_count: The number of plans that were sampled.
        choice_count: The result of `count_ordered_choices`.
        should_stop: Called between chunks of steps. If it returns True, the batch is abandoned.
    """

    def __init__(
        self, env: Env, policy: Policy, start: EnvState, rng: np.random.Generator, max_steps: int
    ) -> None:
        self._rng, self._max_steps = rng, max_steps
        self._mesh = Mesh(np.array(jax.local_devices()), (stepping.AXIS,))
        self._sharding = NamedSharding(self._mesh, PartitionSpec(stepping.AXIS))
        replicated = NamedSharding(self._mesh, PartitionSpec())
        self._env, self._policy = jax.device_put((env, policy), replicated)
        is_large = get_backend().prefers_large_batches
        self.batch_size = self._mesh.size * (_ACCELERATOR_SHARD_SIZE if is_large else _SHARD_SIZE)
        self.choice_count = stepping.count_ordered_choices(policy.space)
        self.plan_count = 0
        self.should_stop: Callable[[], bool] = lambda: False
        start_batch = jax.jit(
            stepping.start_episodes, static_argnums=2, out_shardings=self._sharding
        )
        self._start = self._root = start_batch(
            self._policy, jax.device_put(start, replicated), self.batch_size
        )
        shapes = jax.eval_shape(partial(policy.space.sample, jax.random.key(0)), start.mask)
        shapes = jax.eval_shape(lambda decision: decision.choices, shapes)
        self._empty = Plan(tuple(np.zeros((0, *x.shape), x.dtype) for x in shapes), 0.0, False)
        self._prefix = self._empty.choices  # the steps that lead to `_root`

    def sample_best_plan(
        self, reference: Plan | None, prefix_length: int, temperatures: np.ndarray, window: float
    ) -> Plan | None:
        """Return the best plan of one batch, or None if the batch was abandoned.

        Each episode takes `prefix_length` steps of `reference`, samples `window` steps at its entry
        of `temperatures`, and then follows the order of `reference`. `window` may be infinite.
        """
        reference = reference or self._empty
        batch = self._move_root(reference, prefix_length)
        order = reference if self.choice_count else self._empty
        if math.isfinite(window):
            steps = np.tile(
                reference.find_next_steps(prefix_length, self.choice_count), (self.batch_size, 1)
            )
            batch = batch._replace(next_steps=jax.device_put(steps, self._sharding))
        chunks, index, is_done = [], prefix_length, False
        while not is_done:
            if index >= self._max_steps:
                raise TrainingError(
                    f"an episode had not ended after {self._max_steps} steps: "
                    "give the environment a time limit, or increase max_steps"
                )
            if self.should_stop():
                return None
            remaining = prefix_length + window - index
            count = int(min(CHUNK_SIZE, self._max_steps - index, max(remaining, 0) or CHUNK_SIZE))
            batch, chunk = self._advance_chunk(batch, count, remaining > 0, temperatures, order)
            chunks.append([np.asarray(x)[:, :count] for x in chunk])
            index, is_done = index + count, bool(np.all(np.asarray(batch.is_done)))
        _raise_on_error(batch)
        self.plan_count += self.batch_size
        totals, feasible, lengths = map(
            np.asarray, (batch.total_reward, batch.is_feasible, batch.length)
        )
        keys = self._rng.random(self.batch_size), np.where(feasible, totals, lengths), feasible
        best = np.lexsort(keys)[-1]
        choices = tuple(
            np.concatenate([prefix, *(x[best] for x in column)])[: lengths[best]]
            for prefix, *column in zip(self._prefix, *chunks, strict=True)
        )
        return Plan(choices, float(totals[best]), bool(feasible[best]))

    def replay_plan(self, plan: Plan) -> Episodes:
        """Return the episodes after all steps of `plan`, each with its own random numbers."""
        return self._force_steps(self._start, plan, 0, plan.length, uses_network=False)

    def _move_root(self, plan: Plan, length: int) -> Episodes:
        """Return the episodes after `length` steps of `plan`, and reuse those of the last call."""
        index, prefix = len(self._prefix[0]), tuple(x[:length] for x in plan.choices)
        if not all(np.array_equal(x[:index], y) for x, y in zip(prefix, self._prefix, strict=True)):
            index, self._root = 0, self._start
        # Only the last step must compute an observation, unless the network has a memory.
        network_start = index if is_recurrent(self._policy.network) else max(length - 1, index)
        self._root = self._force_steps(self._root, plan, index, network_start, uses_network=False)
        self._root = self._force_steps(self._root, plan, network_start, length, uses_network=True)
        self._prefix = prefix
        return self._root

    def _force_steps(
        self, batch: Episodes, plan: Plan, start: int, end: int, uses_network: bool
    ) -> Episodes:
        for index in range(start, end, CHUNK_SIZE):
            forced_choices = tuple(x[index : min(index + CHUNK_SIZE, end)] for x in plan.choices)
            temperatures = np.ones(self.batch_size)
            batch, _ = self._advance_chunk(
                batch,
                len(forced_choices[0]),
                uses_network,
                temperatures,
                self._empty,
                forced_choices,
            )
        return batch

    def _advance_chunk(
        self,
        batch: Episodes,
        count: int,
        uses_network: bool,
        temperatures: np.ndarray,
        order: Plan,
        forced_choices: tuple[np.ndarray, ...] = (),
    ) -> tuple[Episodes, Choices]:
        padded = tuple(
            np.concatenate([x, np.zeros((CHUNK_SIZE - len(x), *x.shape[1:]), x.dtype)])
            for x in forced_choices or self._empty.choices
        )
        seed = np.uint32(self._rng.integers(2**32))
        request = np.int32(count), seed, padded, np.bool_(bool(forced_choices)), order.successors
        return stepping.advance_episodes(
            self._env,
            self._policy,
            batch,
            temperatures.astype(np.float32),
            stepping.Request._make(request),
            self._mesh,
            uses_network,
        )


def _raise_on_error(batch: Episodes) -> None:
    if np.asarray(batch.has_dead_end).any():
        raise TrainingError(f"an episode failed with a {DEAD_END}; {DEAD_END_HINT}")
    if np.asarray(batch.has_illegal_action).any():
        raise TrainingError("the environment rejected an action that its mask allows")
    if not np.isfinite(np.asarray(batch.total_reward)).all():
        raise TrainingError("an episode failed with a non-finite reward")
