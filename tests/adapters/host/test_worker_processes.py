"""Workers started by a separate script: its supported forms, and their exit when it is killed."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

TIMEOUT_SECONDS = 600  # reached only if a process hangs

UNGUARDED_SCRIPT = """
import functools, multiprocessing
import gymnasium, jax, numpy as np, rlx

print("started", flush=True)
GENERATOR = np.random.default_rng()

@functools.cache
def get_offset():
    return 3

def compute_square(x):
    return x * x

class SamplerEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 99, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return np.float32([pool.apply(compute_square, [get_offset()]), GENERATOR.random()]), {}

def make_sampler():
    return SamplerEnv()

multiprocessing.set_start_method("spawn")
gymnasium.register("Sampler-v0", "__main__:make_sampler")
env = rlx.adapters.in_workers(rlx.make("gymnasium:Sampler-v0"), 3)
obs = np.asarray(jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 3))[1].obs)
print(obs[:, 0].tolist(), len(set(obs[:, 1])))
"""

# A regular expression that backtracks holds the GIL, so no thread or signal handler can run.
BLOCKED_SCRIPT = """
import os, re, subprocess, sys, time
import gymnasium, jax, numpy as np, rlx

class BlockedEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("blocked", flush=True)
        re.fullmatch("(a+)+b", "a" * 99)

env = rlx.adapters.in_workers(rlx.adapters.adapt(BlockedEnv), 2)
keys = jax.random.split(jax.random.key(0), 2)
jax.block_until_ready(jax.vmap(env.step)(keys, jax.vmap(env.reset)(keys)[0], np.zeros(2, int)))
"""


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("has_file", [True, False])
def test_workers_support_script_without_main_guard(has_file, tmp_path):
    (path := tmp_path / "train.py").write_text(UNGUARDED_SCRIPT)
    arguments = [path] if has_file else ["-c", UNGUARDED_SCRIPT]
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert result.stdout.splitlines() == ["started", "[9.0, 9.0, 9.0] 3"], result.stderr


@pytest.mark.parametrize(
    ("signal_number", "send_signal"), [(signal.SIGKILL, os.kill), (signal.SIGTERM, os.killpg)]
)
def test_blocked_workers_exit_when_trainer_is_killed(signal_number, send_signal):
    command = [sys.executable, "-c", BLOCKED_SCRIPT]
    with psutil.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as trainer:
        descendants = []
        try:
            output = b""
            while output.count(b"blocked") < 2 and (line := trainer.stdout.readline()):
                output += line
            descendants = trainer.children(recursive=True)
            assert len(descendants) == 6  # server, supervisor, two workers and their children
            send_signal(trainer.pid, signal_number)
            deadline = time.monotonic() + TIMEOUT_SECONDS / 10
            while any(map(is_alive, descendants)) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not any(map(is_alive, descendants))
        finally:
            for process in filter(is_alive, [trainer, *descendants]):
                process.kill()
