"""A run does not deadlock in XLA, and signals can stop a blocked process."""

import os
import re
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx.backend import get_backend
from rlx.runs.engine import interrupts
from rlx.runs.engine.compiled import start_compiling
from rlx.runs.engine.interrupts import SignalMonitor
from tests.runs.tiny import ROOT

SIGINT, SIGTERM = signal.SIGINT, signal.SIGTERM

# Without the guards, either operation fills the two-thread pool with tasks that wait for the pool.
THREAD_POOL_SCRIPT = """
import jax, jax.numpy as jnp, numpy as np
from rlx.backend import get_backend
from rlx.runs.engine.compiled import start_compiling
mesh = jax.sharding.Mesh(np.array(jax.devices()), "d")
def run_loop(xs):
    def step(i, xs):
        return jnp.linalg.qr(jnp.tanh(xs[0] + i))[0], jnp.fft.fft2(jnp.tanh(xs[1] + i)).real
    return jax.lax.fori_loop(0, 20, step, xs)
xs = np.random.rand(64, 48, 48).astype("f"), np.random.rand(32, 128, 128).astype("f")
spec = jax.P("d")
sharded = jax.shard_map(run_loop, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
with get_backend().override_lowerings():
    future = start_compiling(jax.jit(sharded).lower(xs))
jax.block_until_ready(future.result()(xs))
"""

# Like a deadlock in XLA, `block_forever` never returns and runs no signal handler.
BLOCKED_SCRIPT = """
import ctypes, signal, sys
from rlx.runs.engine import interrupts
interrupts.EXIT_TIMEOUT_SECONDS = dict.fromkeys(interrupts.EXIT_TIMEOUT_SECONDS, 0.1)
interrupts.DUPLICATE_SIGNAL_SECONDS = 0
def block_forever():
    lock, libc = ctypes.create_string_buffer(128), ctypes.CDLL(None)
    libc.pthread_mutex_init(lock, None), libc.pthread_mutex_lock(lock)
    print(flush=True)
    libc.pthread_mutex_lock(lock)
try:
    with interrupts.SignalMonitor():
        if sys.argv[1] == "background":
            interrupts.run_in_background(block_forever).result()
        block_forever()
except KeyboardInterrupt:
    print("caught")
"""


def test_linalg_and_fft_on_two_devices_do_not_deadlock():
    variables = {"JAX_NUM_CPU_DEVICES": "2", "PJRT_NPROC": "2", "XLA_FLAGS": ""}
    command = [sys.executable, "-c", THREAD_POOL_SCRIPT]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, timeout=300, check=True)


@pytest.mark.parametrize("shape", [(3, 2, 20, 20), (2, 150, 3, 3)])
def test_batched_linalg_matches_numpy(shape):
    a = (np.random.default_rng(0).normal(size=shape) + 12 * np.eye(shape[-1])).astype(np.float32)

    def apply_routines(xp, a):
        return (
            xp.linalg.solve(a, a[::-1]),
            abs(xp.linalg.qr(a)[0]),
            xp.linalg.svd(a, compute_uv=False),
            xp.linalg.eigvalsh(a + a.mT),
            xp.linalg.cholesky(a + a.mT),
        )

    with get_backend().override_lowerings():
        lowered = jax.jit(lambda a: apply_routines(jnp, a)).lower(a)
    for result, expected in zip(
        lowered.compile()(a), apply_routines(np, a.astype(float)), strict=True
    ):
        np.testing.assert_allclose(result, expected, atol=1e-4)
    if jax.__version_info__ < (0, 11, 2):
        calls = re.findall(r"@lapack_.* : \(tensor<([\dx]+)xf32", lowered.as_text())
        sizes = [np.prod([int(size) for size in call.split("x")]) for call in calls]
        assert max(sizes) == 400 if shape[-1] == 20 else 10 * max(sizes) * 3 < 200_000


@pytest.mark.parametrize(
    ("thread", "number", "expected_output"),
    [("main", SIGINT, ""), ("main", SIGTERM, ""), ("background", SIGINT, "caught\n")],
)
def test_repeated_signal_terminates_blocked_process(thread, number, expected_output):
    command = [sys.executable, "-c", BLOCKED_SCRIPT, thread]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        try:
            child.stdout.readline()
            child.send_signal(number)
            with pytest.raises(subprocess.TimeoutExpired):  # the first only requests a checkpoint
                child.wait(0.3)
            child.send_signal(number)
            assert child.wait(60) == 128 + number
            assert child.stdout.read() == expected_output
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("numbers", "is_interactive", "should_exit"),
    [
        ([SIGTERM] * 3, False, False),
        ([SIGTERM, SIGINT], False, False),
        ([SIGINT, SIGINT], True, False),
        ([SIGINT, SIGTERM, SIGINT], False, True),
    ],
)
def test_watchdog_ignores_duplicate_sigterm_and_interactive_sessions(
    monkeypatch, numbers, is_interactive, should_exit
):
    exits = []
    monkeypatch.setattr(interrupts, "_exit_process", lambda number, _: exits.append(number))
    monkeypatch.setattr(
        interrupts, "sys", SimpleNamespace(ps1="") if is_interactive else SimpleNamespace()
    )
    monkeypatch.setattr(interrupts, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(interrupts, "EXIT_TIMEOUT_SECONDS", {SIGINT: 0, SIGTERM: 0})
    reader, writer = interrupts.socket.socketpair()
    with writer:
        writer.send(bytes(numbers))
    interrupts._watch_signals(reader, threading.Event())
    assert exits == [SIGINT] * should_exit


def test_second_sigint_interrupts_compilation():
    released = threading.Event()

    def send_sigint_and_block(*_):
        signal.pthread_kill(threading.main_thread().ident, SIGINT)
        released.wait(60)

    with pytest.raises(KeyboardInterrupt), SignalMonitor() as monitor:
        signal.raise_signal(SIGINT)
        assert monitor.received == SIGINT
        start_compiling(SimpleNamespace(as_text=str, compile=send_sigint_and_block)).result()
    released.set()
    assert signal.set_wakeup_fd(-1) == -1
