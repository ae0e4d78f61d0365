"""The compiled program of `rlx train`, without its run directory, for timing updates."""

import time
from typing import Any

import jax

from rlx.backend import get_backend
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.trials import group_trials, make_trials
from rlx.runs.engine import memory
from rlx.runs.engine.compiled import MAX_CHUNK_UPDATES
from rlx.runs.training.sources import attach_opponents


class Program:
    """A run that is compiled from the `options` of `rlx train`, with the current back end."""

    def __init__(self, options: dict[str, Any]) -> None:
        backend, config = get_backend(), resolve_config({}, options)
        start = time.perf_counter()
        with backend.override_lowerings():
            (group,) = attach_opponents(config, group_trials(make_trials(config)))
            mesh = memory.choose_mesh_within_budget(config, group)
            limits = memory.get_memory_budget(mesh, None), backend.max_trial_batch_size
            self._compiled = memory.compile_to_fit(group, mesh, *limits)
            self._state = jax.block_until_ready(self._compiled.init_state())
        self.compile_seconds = time.perf_counter() - start
        self.steps_per_update = len(group) * group[0].ppo.batch_size
        self.time_updates(1)  # the first call is slower

    def time_updates(self, count: int) -> float:
        """Run `count` more updates, and return their duration in seconds."""
        start = time.perf_counter()
        self._state, _ = jax.block_until_ready(self._compiled.start_updates(self._state, count))
        return time.perf_counter() - start

    def choose_update_count(self, seconds: float) -> int:
        """Return how many updates take about `seconds`."""
        return min(max(round(seconds / self.time_updates(1)), 1), MAX_CHUNK_UPDATES)
