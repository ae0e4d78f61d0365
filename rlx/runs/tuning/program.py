"""The compiled program of one variant, which trains any numeric settings for any length."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from rlx.backend import get_backend
from rlx.host_protocol import get_host_resources
from rlx.policy.policy import Policy
from rlx.ppo import PPO
from rlx.runs.config.extensions import build_extensions
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.trials import Trial, describe_failures, make_trials
from rlx.runs.engine import memory
from rlx.runs.engine.chunks import CHUNK_SECONDS
from rlx.runs.engine.compiled import MAX_CHUNK_UPDATES
from rlx.runs.engine.devices import ENV_AXIS, choose_mesh
from rlx.runs.storage.arrays import Arrays, get_state_shapes, restore_policy, unpack_state
from rlx.runs.training.sources import SourceLoader, attach_opponents, compute_warm_start_arrays
from rlx.runs.tuning.space import Point, SearchSpace, apply_point

_CALIBRATION_SECONDS = 0.2
_DATA_PARALLEL_TIME_FACTOR = 0.7
_SUMMARY_SECONDS = 2.0  # for the checkpoints and the plot of a run


class TrialState(NamedTuple):
    """A trial after some updates.

    Attributes:
        trial: Its trainer and seed.
        arrays: Its training state, with a leading axis of size 1, or None before it starts.
        recent_return: The mean return of the second half of its latest updates, or NaN.
        failure: The message of the error that stopped it, or None.
    """

    trial: Trial
    arrays: Arrays | None = None
    recent_return: float = math.nan
    failure: str | None = None

    def restore_policy(self) -> Policy:
        """Return its policy, without the potential, so that all variants share one evaluation."""
        assert self.arrays is not None
        return restore_policy(self.trial.ppo, self.arrays, 0).replace(potential=None)


class Program:
    """Trains `trial_count` trials of one variant at a time, on all devices.

    Args:
        space: The search space.
        variant: The changes to the starting config.
        sources: The loader of opponents and warm starts.
        check_stop: Called between chunks of updates. It raises to stop them.

    Attributes:
        config: The config of the variant.
        ppo: Its trainer.
        ranges: The ranges of its numeric settings.
        trial_count: The number of trials in a batch.
        compile_seconds: The time that tracing, compilation and the warm start took.
        step_seconds: The time in which a batch advances by one environment step for each trial.
    """

    def __init__(
        self,
        space: SearchSpace,
        variant: Point,
        sources: SourceLoader,
        check_stop: Callable[[], None],
    ) -> None:
        start_time = time.monotonic()
        # Resolved like the final run, which fills in the arguments of the preset's network.
        self.config = config = resolve_config(apply_point(space.start, variant).to_layer())
        self._check_stop = check_stop
        trial = make_trials(dataclasses.replace(config, seeds=1))[0]
        self.ppo = attach_opponents(config, [[trial]], sources)[0][0].ppo
        self.ranges = space.get_numeric_ranges(config, self.ppo)
        device_count = len(jax.devices()[: config.devices])
        self.trial_count = (
            1 if self.ppo.env.on_host else device_count * get_backend().tuning_batch_size
        )
        # Only leaves that differ within the first group can differ within later groups.
        group = [
            self.create_trial({k: x.from_unit(index % 2) for k, x in self.ranges.items()}, 0).trial
            for index in range(self.trial_count)
        ]
        mesh = choose_mesh(dataclasses.replace(config, seeds=max(self.trial_count, 2)), group)
        budget = memory.get_memory_budget(mesh, config.memory_limit)
        self._compiled = memory.compile_to_fit(group, mesh, budget)
        # All trials share one warm start, because imitation takes about as long as a trial.
        warm_start = compute_warm_start_arrays(config, [trial._replace(ppo=self.ppo)], sources)
        self._warm_start = {name: x.repeat(self.trial_count, 0) for name, x in warm_start.items()}
        self.compile_seconds = time.monotonic() - start_time
        self._is_data_parallel = ENV_AXIS in choose_mesh(config, [trial]).shape
        self.step_seconds = math.inf
        self._measure_speed()

    def create_trial(self, numbers: Point, seed: int, steps: int | None = None) -> TrialState:
        """Return a new trial with `numbers`, whose decays end after `steps`."""
        # A stored history may have other keys, which could name code.
        config = apply_point(self.config, {k: x for k, x in numbers.items() if k in self.ranges})
        fraction = self.count_updates(steps) / self.ppo.num_updates if steps else 1.0
        ppo = self.ppo.replace(
            extensions=build_extensions(config.extensions, config.extension_args), **config.settings
        )
        return TrialState(Trial(0, seed, numbers, shorten_schedules(ppo, fraction)))

    def count_updates(self, steps: float) -> int:
        """Return the number of updates that `steps` environment steps need."""
        return min(max(math.ceil(steps / self.ppo.batch_size), 1), self.ppo.num_updates)

    def estimate_seconds(self, steps: float) -> float:
        """Return the time in which one batch of trials trains for `steps`."""
        return self.count_updates(steps) * self.ppo.batch_size * self.step_seconds

    def estimate_run_seconds(self) -> float:
        """Return the time of an ordinary run of this variant, including its compilation."""
        # The cost of a vmap lies between that of one trial and that of all its trials.
        trials_per_device = self._compiled.batch_count * math.sqrt(self._compiled.vmap_size)
        seconds = self.estimate_seconds(self.ppo.total_steps) / trials_per_device
        if self._is_data_parallel:
            seconds *= _DATA_PARALLEL_TIME_FACTOR
        batch_count = math.ceil(self.config.seeds / self._compiled.mesh.size)
        return self.compile_seconds + batch_count * seconds + _SUMMARY_SECONDS

    def train_trials(self, states: Sequence[TrialState], update_count: int) -> list[TrialState]:
        """Advance `states`, in batches of `trial_count`, by `update_count` updates."""
        batches = (
            states[i : i + self.trial_count] for i in range(0, len(states), self.trial_count)
        )
        return [state for batch in batches for state in self._train_batch(batch, update_count)]

    def _measure_speed(self) -> None:
        states = self.train_trials([self.create_trial({}, 0)] * self.trial_count, 1)
        self.train_trials(states, self.count_updates(_CALIBRATION_SECONDS / self.step_seconds))

    def _train_batch(self, states: Sequence[TrialState], update_count: int) -> list[TrialState]:
        compiled, batch_size = self._compiled, self.ppo.batch_size
        group = [state.trial._replace(number=index) for index, state in enumerate(states)]
        compiled.load_trials(group)
        if states[0].arrays is None:
            arrays = compiled.init_state(None, self._warm_start)
        else:
            saved = jax.tree.map(lambda *x: np.concatenate(x), *(x.arrays for x in states))
            arrays = compiled.init_state(saved)
        jax.block_until_ready(arrays)
        start_time, done_count, columns = time.monotonic(), 0, []
        while done_count < update_count:
            self._check_stop()
            chunk_size = self.count_updates(CHUNK_SECONDS / self.step_seconds)
            count = min(chunk_size, MAX_CHUNK_UPDATES, update_count - done_count)
            arrays, report = compiled.start_updates(arrays, count)
            report, done_count = compiled.copy_to_host(report), done_count + count
            columns.append([report.metrics[x][:, :count] for x in ("episodes", "episode_return")])
            if report.failure.all():
                break
        self.step_seconds = (time.monotonic() - start_time) / (done_count * batch_size)
        arrays = compiled.copy_to_host(arrays)
        self._close_host_instances(arrays)

        episodes, returns = np.concatenate(columns, -1)[..., done_count // 2 :]
        with np.errstate(invalid="ignore"):
            means = np.where(episodes > 0, episodes * returns, 0).sum(1) / episodes.sum(1)
        failures = describe_failures(group, report.failure, report.failure_update)
        return [
            TrialState(trial, {k: x[i : i + 1] for k, x in arrays.items()}, mean, failures.get(i))
            for i, (trial, mean) in enumerate(zip(group, means.tolist(), strict=True))
        ]

    def _close_host_instances(self, arrays: Arrays) -> None:
        """Close the Python environments of a batch. A trial that continues opens new ones."""
        if self.ppo.env.on_host:
            state = unpack_state({k: x[0] for k, x in arrays.items()}, get_state_shapes(self.ppo))
            resources = get_host_resources(self.ppo.env)
            jax.block_until_ready(resources.close(np.int32(0), state.runner.env.state))


def shorten_schedules(ppo: PPO, fraction: float) -> PPO:
    """Return `ppo` with decays that end at `fraction` of its updates, and the same program.

    Changing `total_steps` instead would need a compilation. A named `schedule` is not shortened.
    """
    # An array, unlike a number, is exempt from the check that a decay is at most 1.
    decays = "learning_rate_decay", "entropy_decay", "shaping_decay"
    changes = {name: np.asarray(getattr(ppo, name) / fraction, np.float32) for name in decays}
    return ppo.replace(
        shaping_span=ppo.shaping_span and ppo.shaping_span * fraction,
        entropy_span=ppo.entropy_span * fraction,
        pool_span=ppo.pool_span * fraction,
        **changes,
    )
