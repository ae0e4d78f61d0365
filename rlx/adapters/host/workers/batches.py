"""The callbacks of `stepping` for a batch whose environment instances are in worker processes.

Worker `i` of `n` steps rows `i::n`, so the results equal those without workers.
"""

import atexit
import contextlib
import time
from collections.abc import Sequence

import numpy as np

from rlx.adapters.host import api, pool, stepping
from rlx.adapters.host.workers import serialization, supervisor

_CLOSE_TIMEOUT_SECONDS = 60.0

_batches: dict[int, "_WorkerBatch"] = {}


class _WorkerBatch:
    """The worker processes of one batch."""

    def __init__(self, spec: pool.EnvSpec, row_count: int) -> None:
        self.spec, self._is_idle = spec, True
        payload = serialization.serialize_with_context(spec)
        self._group = supervisor.WorkerGroup(payload, min(spec.worker_count, row_count))

    def call_workers(
        self, method: str, spec: pool.EnvSpec, requests: np.ndarray, results: list[np.ndarray]
    ) -> None:
        """Call `method` of each worker on its shard of `requests`, and gather the `results`."""
        count, layout = len(self._group.connections), [(x.shape[1:], x.dtype.str) for x in results]
        if spec != self.spec:  # the workers replace each instance when its episode ends
            payload = serialization.serialize_with_context(spec)
            self._exchange_messages([("replace_spec", payload)] * count)
            self.spec = spec
        messages = [(method, requests[index::count], layout) for index in range(count)]
        for index, shard in enumerate(self._exchange_messages(messages)):
            for array, rows in zip(results, shard, strict=True):
                array[index::count] = rows

    def _exchange_messages(
        self, messages: Sequence[object], deadline: float | None = None
    ) -> list[list[np.ndarray]]:
        """Send one of `messages` to each worker, and return the results received by `deadline`."""
        self._is_idle = False
        try:
            for connection, message in zip(self._group.connections, messages, strict=True):
                connection.send(message)
            responses = [
                connection.recv()
                for connection in self._group.connections
                if deadline is None or connection.poll(max(deadline - time.monotonic(), 0))
            ]
        except (EOFError, OSError):
            exit_code = self._group.stop_workers()
            detail = "" if exit_code is None else f", with exit code {exit_code}"
            raise ChildProcessError(f"a worker process of the environment died{detail}") from None
        self._is_idle = True
        for response in responses:
            for warning in response.warnings:
                api.warn_once(warning)
            if response.error:
                raise ValueError(response.error)
        return [response.result for response in responses]

    def close_workers(self) -> None:
        """Close the environment instances unless a request is in progress, and stop the workers."""
        messages = [("close_instances",)] * len(self._group.connections)
        try:
            if self._is_idle:
                with contextlib.suppress(ChildProcessError, ValueError):
                    self._exchange_messages(messages, time.monotonic() + _CLOSE_TIMEOUT_SECONDS)
        finally:
            self._group.stop_workers(supervisor.EXIT_TIMEOUT_SECONDS if self._is_idle else 0.0)


def _call_batch(
    batch_id: int, method: str, spec: pool.EnvSpec, requests: np.ndarray, results: list[np.ndarray]
) -> None:
    try:
        if batch_id not in _batches or _batches[batch_id].spec.worker_count != spec.worker_count:
            close_all_instances()  # idle worker processes are too costly to keep
            _batches[batch_id] = _WorkerBatch(spec, len(requests))
        _batches[batch_id].call_workers(method, spec, requests, results)
    except BaseException:
        close_all_instances()
        raise


def reset_batch(spec: pool.EnvSpec, requests: np.ndarray, results: list[np.ndarray]) -> None:
    """Run `stepping.reset_batch` in new worker processes."""
    _call_batch(batch_id := next(pool.batch_ids), "reset_shard", spec, requests, results)
    results[0][:] = stepping.make_handles(batch_id, len(requests))


def step_batch(spec: pool.EnvSpec, requests: np.ndarray, results: list[np.ndarray]) -> None:
    """Run `stepping.step_batch` in the workers. `requests` must have every row of one batch."""
    if (batch_id := int(requests[:, 0].max())) != stepping.INACTIVE:
        _call_batch(batch_id, "step_shard", spec, requests, results)


def close_batches(spec: pool.EnvSpec, requests: np.ndarray, results: list[np.ndarray]) -> None:
    """Close the local and worker batches whose ids are in `requests`, and write True."""
    batch_ids = set(requests.ravel().tolist())
    for batch_id in _batches.keys() & batch_ids:
        _batches.pop(batch_id).close_workers()
    pool.close_batches(batch_ids)
    results[0].fill(True)


@atexit.register
def close_all_instances() -> None:
    """Stop every worker process."""
    while _batches:
        _batches.popitem()[1].close_workers()
