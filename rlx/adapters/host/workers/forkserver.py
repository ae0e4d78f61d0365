"""A helper process that imports rlx once, and forks a supervisor for each group of workers.

The training process cannot be forked, because JAX's threads and locks do not survive a fork. The
server imports JAX but never initializes a backend. Unlike the `forkserver` of `multiprocessing`, it
does not run the main script again, so a script needs no main guard.
"""

import atexit
import gc
import importlib
import multiprocessing.reduction
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

POLL_SECONDS = 0.05
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_EXIT_TIMEOUT_SECONDS = 0.25
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    f"from {__name__} import run_server; run_server(*map(int, sys.argv[1:3]))"
)

_lock = threading.Lock()
_servers: dict[int, tuple["subprocess.Popen[bytes]", Connection]] = {}  # by the client's pid
_is_server = False


def start_server() -> Connection:
    """Start the fork server of this process unless it is running, and return its connection."""
    if os.name != "posix":
        raise ValueError("workers require Linux or macOS, not Windows: use WSL, or workers=0")
    if _is_server:
        raise ValueError(
            "a module starts workers when a worker imports it: move the training under "
            '`if __name__ == "__main__":`'
        )
    with _lock:
        pid = os.getpid()
        if pid not in _servers or _servers[pid][0].poll() is not None:
            connection, server_end = multiprocessing.Pipe()
            arguments = map(str, (server_end.fileno(), pid, *sys.path))
            with server_end:
                process = subprocess.Popen(
                    [sys.executable, "-c", _BOOTSTRAP, *arguments],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[server_end.fileno()],
                    process_group=0,  # Ctrl-C must reach only the trainer, which then saves
                )
            _servers[pid] = process, connection
        return _servers[pid][1]


def start_supervisor() -> Connection:
    """Return a connection to a new process that runs `supervisor.run_supervisor`."""
    connection, supervisor_end = multiprocessing.Pipe()
    with supervisor_end:
        send_connection(start_server(), supervisor_end)
    return connection


@atexit.register
def stop_server() -> None:
    """Stop the fork server of this process, which kills any remaining workers."""
    if server := _servers.pop(os.getpid(), None):
        process, connection = server
        connection.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(2 * _EXIT_TIMEOUT_SECONDS)
        process.kill()  # it may still be importing
        process.wait()


def send_connection(channel: Connection, connection: Connection) -> None:
    """Send a duplicate of `connection` to the process at the other end of `channel`."""
    multiprocessing.reduction.send_handle(channel, connection.fileno(), None)


def receive_connection(channel: Connection) -> Connection:
    """Return the connection that `send_connection` sent through `channel`."""
    descriptor = multiprocessing.reduction.recv_handle(channel)
    os.set_inheritable(descriptor, False)
    return Connection(descriptor)


def fork_process(target: Callable[..., None], *args: object, unused: Connection) -> Any:
    """Return a forked process that closes its copy of `unused` and calls `target(*args)`."""
    start_method = multiprocessing.get_start_method(allow_none=True)

    def run_target() -> None:
        multiprocessing.set_start_method(start_method, force=True)  # the fork has overwritten it
        unused.close()
        target(*args)

    # It is not a daemon, so that an environment may start child processes.
    process = multiprocessing.get_context("fork").Process(target=run_target)
    process.start()
    return process


def kill_process_group(group_id: int) -> None:
    """Send SIGKILL to a process group, if it still has a process."""
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for zombies
        os.killpg(group_id, signal.SIGKILL)


def run_server(descriptor: int, client_pid: int) -> None:
    """Fork a supervisor for each connection received, until process `client_pid` exits."""
    global _is_server
    _is_server = True
    # A job scheduler signals every process, and the trainer needs its workers until it exits.
    # Unlike SIG_IGN, a handler is not inherited by the programs that an environment executes.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)
    # A terminal would suspend this background process group on input or output.
    for signal_number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(signal_number, signal.SIG_IGN)
    # The handlers must be installed first, because this import takes seconds.
    supervisor = importlib.import_module(f"{__package__}.supervisor")
    gc.freeze()  # keeps these pages shared after a fork
    client, processes = Connection(descriptor), []
    with suppress(EOFError, OSError):
        # End of file is not sufficient: a fork of the client may keep its end open.
        while os.getppid() == client_pid:
            if client.poll(POLL_SECONDS):
                with receive_connection(client) as connection:
                    processes.append(
                        fork_process(
                            supervisor.run_supervisor, connection, os.getpid(), unused=client
                        )
                    )
            for process in [x for x in processes if not x.is_alive()]:
                kill_process_group(process.pid)
                processes.remove(process)
    for process in processes:
        process.join(_EXIT_TIMEOUT_SECONDS)
        kill_process_group(process.pid)
    os._exit(0)
