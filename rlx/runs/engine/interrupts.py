"""Ctrl-C and SIGTERM: the first signal waits for a checkpoint, and a second one stops at once."""

import atexit
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn, Self, TypeVar

T = TypeVar("T")

EXIT_TIMEOUT_SECONDS: dict[int, float] = {signal.SIGINT: 2, signal.SIGTERM: 5}
"""The time after a repeated signal at which a process that has not exited is terminated."""

DUPLICATE_SIGNAL_SECONDS = 1.0
"""SIGTERMs within this time count as one, because several parent processes may forward it."""

_pending_calls: set[Future[Any]] = set()
atexit.register(wait, _pending_calls)  # XLA must not shut down while a thread uses it
if hasattr(os, "register_at_fork"):  # otherwise a child's signals would count for its parent
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


class Interrupted(KeyboardInterrupt):
    """A signal stopped training, and the run was saved. `signal` is the signal number."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.signal = number


class SignalMonitor(ExitStack):
    """A context that records a signal in `received`. A second Ctrl-C raises KeyboardInterrupt."""

    def __init__(self) -> None:
        super().__init__()
        self.received = 0
        self._has_sigint = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # only it can set handlers
            self.enter_context(_start_watchdog())
            for number in EXIT_TIMEOUT_SECONDS:
                handler = signal.signal(number, self._handle_signal)
                self.callback(signal.signal, number, signal.SIG_DFL if handler is None else handler)
        return self

    def _handle_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._has_sigint:
            atexit.register(_exit_if_pending, list(_pending_calls))
            raise KeyboardInterrupt
        self._has_sigint |= number == signal.SIGINT
        self.received = number


def run_in_background(function: Callable[..., T], *args: object) -> Future[T]:
    """Call `function(*args)` in a daemon thread, so that Ctrl-C can interrupt the wait for XLA."""
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    _pending_calls.add(future)
    future.add_done_callback(_pending_calls.discard)
    return future


@contextmanager
def _start_watchdog() -> Iterator[None]:
    """Terminate the process if the main thread does not leave this context after two signals.

    Python runs handlers only when the main thread returns from native code, but it writes each
    signal number to the wakeup socket immediately.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    finished = threading.Event()
    threading.Thread(target=_watch_signals, args=(reader, finished), daemon=True).start()
    previous_fd = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_fd)
        finished.set()
        writer.close()


def _watch_signals(reader: socket.socket, finished: threading.Event) -> None:
    first_times: dict[int, float] = {}
    with reader:
        while data := reader.recv(1):
            number, now = data[0], time.monotonic()
            if number == signal.SIGINT:  # a REPL or a notebook has state that must not be lost
                is_repeated = number in first_times and not hasattr(sys, "ps1")
            else:
                elapsed = now - first_times.get(number, now)
                is_repeated = number == signal.SIGTERM and elapsed > DUPLICATE_SIGNAL_SECONDS
            first_times.setdefault(number, now)
            if is_repeated and not finished.wait(EXIT_TIMEOUT_SECONDS[number]):
                show_cursor = "\x1b[?25h" * os.isatty(2)  # the progress bar hides it
                _exit_process(number, f"{show_cursor}\nrlx: stopped without saving\n")


def _exit_if_pending(calls: list[Future[Any]]) -> None:
    """Exit without waiting if any of the interrupted `calls` is pending: it may never return."""
    if not all(call.done() for call in calls):
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        _exit_process(signal.SIGINT)


def _exit_process(signal_number: int, message: str = "") -> NoReturn:
    with suppress(OSError):
        os.write(2, message.encode())  # the main thread may hold the lock of sys.stderr
    os._exit(128 + signal_number)
