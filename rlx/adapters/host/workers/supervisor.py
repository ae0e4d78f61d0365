"""A process group of workers, and the supervisor process that forks and kills them.

The supervisor runs no environment, so it reacts even if a worker is blocked in native code.
"""

import multiprocessing
import os
import signal
import time
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from rlx.adapters.host.workers import forkserver, worker

EXIT_TIMEOUT_SECONDS = 2.0


class WorkerGroup:
    """`worker_count` processes that run `worker.run_worker` on the spec in `payload`.

    Attributes:
        connections: One per worker. If any worker exits, every connection reaches end of file.
    """

    def __init__(self, payload: bytes, worker_count: int) -> None:
        self.connections: list[Connection] = []
        self._exit_code: int | None = None
        self._group_id: int | None = None
        try:
            if not self._start_supervisor(payload, worker_count, preload=True):
                self.stop_workers()
                self._start_supervisor(payload, worker_count, preload=False)
            for _ in range(worker_count):
                self.connections.append(forkserver.receive_connection(self._supervisor))
        except (EOFError, ConnectionError):
            self.stop_workers()
            raise ChildProcessError("a worker process died while loading the environment") from None

    def _start_supervisor(self, payload: bytes, worker_count: int, preload: bool) -> bool:
        self._supervisor = forkserver.start_supervisor()
        self._group_id = self._supervisor.recv()
        self._supervisor.send((payload, worker_count, preload))
        return self._supervisor.recv()

    def stop_workers(self, timeout: float = 0.0) -> int | None:
        """Wait up to `timeout` seconds for idle workers to exit, then kill the process group.

        Return the exit code of a worker, preferably of one that was not killed, or None if the
        supervisor has died.
        """
        group_id, self._group_id = self._group_id, None
        if group_id is not None:
            with suppress(OSError):
                self._supervisor.send(timeout)
                for connection in self.connections if timeout else ():
                    connection.send(None)
            with suppress(EOFError, OSError):
                while self._supervisor.poll(timeout + EXIT_TIMEOUT_SECONDS):
                    self._exit_code = self._supervisor.recv()
            forkserver.kill_process_group(group_id)
        return self._exit_code


def run_supervisor(client: Connection, server_pid: int) -> None:
    """Start the workers that `client` requests, and kill them all on request or if one exits."""
    os.setpgid(0, 0)
    try:
        client.send(os.getpid())
        payload, worker_count, preload = client.recv()
        load_spec = _preload_spec(payload) if preload else worker.make_spec_loader(payload)
        client.send(load_spec is not None)
        if load_spec is not None:
            workers = [_start_worker(client, load_spec) for _ in range(worker_count)]
            _kill_workers(workers, _wait_for_stop(client, workers, server_pid))
            exit_codes = [x.exitcode for x in workers if x.exitcode != -signal.SIGKILL]
            client.send(exit_codes[0] if exit_codes else -signal.SIGKILL.value)
    finally:
        os.killpg(0, signal.SIGKILL)


def _preload_spec(payload: bytes) -> worker.SpecLoader | None:
    """Deserialize `payload` once for all workers, and return a loader that returns the result.

    Return None if each worker must deserialize it. That is the case if loading starts a thread,
    which a fork loses, opens a file descriptor, which forks would share, or raises an exception.
    """
    process = psutil.Process()
    initial_counts = process.num_threads(), process.num_fds()
    try:
        loaded = worker.make_spec_loader(payload)()
    except Exception:
        return None
    # Fork once, because a fork-safe library such as OpenBLAS stops its threads before a fork.
    with warnings.catch_warnings(action="ignore"):  # about threads, which this child never uses
        if not (pid := os.fork()):
            os._exit(0)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return (
        (lambda: loaded) if (process.num_threads(), process.num_fds()) == initial_counts else None
    )


def _start_worker(client: Connection, load_spec: worker.SpecLoader) -> multiprocessing.Process:
    client_end, worker_end = multiprocessing.Pipe()
    with client_end:
        forkserver.send_connection(client, client_end)
    with worker_end:
        return forkserver.fork_process(worker.run_worker, worker_end, load_spec, unused=client)


def _wait_for_stop(
    client: Connection, workers: list[multiprocessing.Process], server_pid: int
) -> float:
    """Block until the workers must stop, and return their exit timeout in seconds."""
    with suppress(EOFError, OSError):
        while os.getppid() == server_pid:
            client.poll(forkserver.POLL_SECONDS)
            if client.poll() or not all(x.is_alive() for x in workers):
                return client.recv() if client.poll() else 0.0
    return 0.0


def _kill_workers(workers: list[multiprocessing.Process], timeout: float) -> None:
    descendants = psutil.Process().children(recursive=True)  # some may have left the group
    deadline = time.monotonic() + timeout
    for process in workers:
        process.join(max(deadline - time.monotonic(), 0))
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    for process in workers:
        process.join()
