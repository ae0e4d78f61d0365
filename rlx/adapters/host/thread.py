"""The single thread on which Python environments are built, stepped and closed.

XLA runs callbacks on any of its threads, but a database connection, a `threading.local` or a GL
context works only on the thread that created it.
"""

import functools
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")

_start_lock = threading.Lock()


def _serve_requests(requests: SimpleQueue[Any]) -> None:
    while True:
        function, args, replies = requests.get()
        try:
            replies.put((function(*args), None))
        except BaseException as error:
            replies.put((None, error))


@functools.cache
def _start_thread(pid: int) -> tuple[threading.Thread, SimpleQueue[Any]]:
    """Start the thread. `pid` is the cache key, because a forked process inherits no threads."""
    requests: SimpleQueue[Any] = SimpleQueue()
    # Unlike the threads of an executor, a daemon still runs when `atexit` closes the environments.
    thread = threading.Thread(None, _serve_requests, "rlx-environments", [requests], daemon=True)
    thread.start()
    return thread, requests


def call_on_thread(function: Callable[..., Result], *args: object) -> Result:
    """Call `function(*args)` on the environment thread, and return or raise its outcome."""
    with _start_lock:
        thread, requests = _start_thread(os.getpid())
    if threading.current_thread() is thread:
        return function(*args)
    replies: SimpleQueue[Any] = SimpleQueue()
    requests.put((function, args, replies))
    result, error = replies.get()
    if error is not None:
        raise error
    return result
