"""The request loop of a worker process, which runs `stepping` on its shard of a batch."""

import contextlib
import functools
import logging.handlers
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from rlx.adapters.host import pool, stepping
from rlx.adapters.host.workers import forkserver, generators, modules, serialization
from rlx.errors import find_user_frame

SpecLoader = Callable[[], tuple[pool.EnvSpec, list[generators.Generator]]]
"""Returns a deserialized spec, and the random generators that deserializing it created."""
_Layout = list[tuple[tuple[int, ...], str]]


class Response(NamedTuple):
    """The reply to a request: its result or its error message, and the warnings that it logged."""

    result: list[np.ndarray] | None
    error: str | None
    warnings: list[str]


def make_spec_loader(payload: bytes) -> SpecLoader:
    """Return a function that deserializes the spec in `payload`."""
    return functools.partial(
        generators.track_new_generators, serialization.deserialize_with_context, payload
    )


class _Shard:
    """The environment instances of one worker. A request names one of its public methods."""

    def __init__(self, load_spec: SpecLoader) -> None:
        self._load_spec = load_spec
        self._handles: np.ndarray | None = None
        self._seed: int | None = None

    def reset_shard(self, requests: np.ndarray, layout: _Layout) -> list[np.ndarray]:
        self._seed = int(requests[0, 0]) % 2**32
        self._initialize_process()
        results = self._run_callback(stepping.reset_batch, requests, layout)
        self._handles = results[0]
        return results

    def step_shard(self, requests: np.ndarray, layout: _Layout) -> list[np.ndarray]:
        if self._handles is None:  # the batch was closed, so its episodes are aborted
            self._initialize_process()
            self._handles = stepping.restore_batch(self._spec, requests[:, 2].tolist())
        is_active = requests[:, :1] != stepping.INACTIVE
        np.copyto(requests[:, :2], self._handles[:, :2], where=is_active)
        return self._run_callback(stepping.step_batch, requests, layout)

    def replace_spec(self, payload: bytes) -> None:
        self._spec, new_generators = make_spec_loader(payload)()
        generators.reseed_generators(new_generators, self._seed)

    def close_instances(self) -> None:
        if self._handles is not None:
            pool.close_batches([int(self._handles[0, 0])])
        sys.stdout.flush()

    def _initialize_process(self) -> None:
        self._spec, new_generators = self._load_spec()
        generators.seed_global_generators(self._seed)
        generators.reseed_generators(new_generators, self._seed)
        # The environment may import a module in its constructor, or later.
        modules.finder.run_import = functools.partial(generators.call_and_reseed, seed=self._seed)

    def _run_callback(
        self, function: Callable[..., None], requests: np.ndarray, layout: _Layout
    ) -> list[np.ndarray]:
        results = [np.zeros((len(requests), *shape), dtype) for shape, dtype in layout]
        function(self._spec, requests, results)
        return results


def run_worker(connection: Connection, load_spec: SpecLoader) -> None:
    """Answer each message `(method, *arguments)` on `connection` with a `Response`, until None."""
    _restore_signals_after_fork()
    shard, logger = _Shard(load_spec), logging.getLogger("rlx")
    # Warnings go to the trainer, which logs each one once for all workers.
    logger.addHandler(handler := logging.handlers.BufferingHandler(capacity=sys.maxsize))
    logger.propagate = False
    with contextlib.suppress(EOFError, ConnectionError):
        while message := connection.recv():
            result, description, handler.buffer = None, None, []
            try:
                result = getattr(shard, message[0])(*message[1:])
            except Exception as error:
                frame = find_user_frame(error)
                location = f" ({frame.filename}, line {frame.lineno})" if frame else ""
                description = f"in a worker, {type(error).__name__}: {error}{location}"
            connection.send(Response(result, description, [x.getMessage() for x in handler.buffer]))


def _restore_signals_after_fork() -> None:
    """Make child processes react to `STOP_SIGNALS`, which the worker itself ignores."""
    handlers = {number: signal.getsignal(number) for number in forkserver.STOP_SIGNALS}
    unblock_signals = functools.partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, handlers)

    def reset_handlers() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL)
        unblock_signals()

    # A signal sent before the child has reset its handlers stays pending while it is blocked.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, handlers),
        after_in_parent=unblock_signals,
        after_in_child=reset_handlers,
    )
