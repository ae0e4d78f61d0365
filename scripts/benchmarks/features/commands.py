"""Measure the latency of commands, of hyperparameter search trials and of policy calls."""

import tempfile
import time
import timeit
from pathlib import Path
from statistics import median

import jax

import rlx
from benchmarks.processes import call_in_subprocess, run_command
from experiments.tables import print_header, print_row


def _count_cache_entries(cache_directory: Path) -> int:
    return len(list(cache_directory.glob("**/*-cache")))


def time_commands(env: str, repeats: int, directory: Path) -> Path:
    """Print each command's median duration with a cold and a warm cache; return a run directory."""
    commands = [
        ["--help"],
        ["list"],
        ["train", env, "--out", "DIR"],
        ["eval", "DIR"],
        ["export", "DIR"],
    ]
    print_header("command", "cold s", "warm s", "peak MB")
    for command in commands:
        timings = []
        for index in range(2 * repeats):  # each cache is used twice: cold, then warm
            args = [str(directory / f"run{index}") if arg == "DIR" else arg for arg in command]
            timings.append(run_command(args, directory / f"cache{index // 2}"))
        seconds, megabytes = zip(*timings, strict=True)
        cold, warm = median(seconds[::2]), median(seconds[1::2])
        print_row(
            f"`rlx {' '.join(command)}`", f"{cold:.2f}", f"{warm:.2f}", f"{max(megabytes):,.0f}"
        )
    args = ["train", env, "--seed", "1", "--learning-rate", "1e-3", "--gamma", "0.9"]
    cache_directory = directory / "cache0"
    entry_count = _count_cache_entries(cache_directory)
    duration, _ = run_command([*args, "--out", str(directory / "variant")], cache_directory)
    new_count = _count_cache_entries(cache_directory) - entry_count
    print(
        f"\n`rlx {' '.join(args)}` then takes {duration:.2f} s, and compiles {new_count} programs."
    )
    return directory / "run0"


def time_trials(env: str, directory: Path, trial_count: int = 10) -> None:
    """Print the duration and compilation count of each Optuna trial, with no compilation cache."""
    import optuna

    jax.config.update("jax_enable_compilation_cache", False)
    compilation_count = 0

    def count_compilation(event: str, duration_secs: float, **metadata: object) -> None:
        nonlocal compilation_count
        compilation_count += event.endswith("backend_compile_duration")

    def run_trial(trial: optuna.Trial) -> float:
        start, previous_count = time.monotonic(), compilation_count
        settings = {
            "learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
            "entropy_weight": trial.suggest_float("entropy_weight", 0, 0.05),
            "gamma": trial.suggest_float("gamma", 0.8, 0.99),
            "seed": trial.number,
        }
        run = rlx.runs.train(env, directory / f"trial{trial.number}", quiet=True, **settings)
        seconds = time.monotonic() - start
        print_row(trial.number, f"{seconds:.2f}", compilation_count - previous_count)
        return run.metrics()[-1]["episode_return"] or 0

    jax.monitoring.register_event_duration_secs_listener(count_compilation)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    print()
    print_header("trial", "seconds", "programs compiled")
    optuna.create_study(direction="maximize").optimize(run_trial, trial_count)


def time_policy_calls(run_directory: Path) -> None:
    """Print the median duration of Python calls with the policy in `run_directory`."""
    run = rlx.runs.load(run_directory)
    env, policy, key = run.lanes[0].ppo.env, run.policy(), jax.random.key(0)
    _, ts = env.reset(key)
    calls = {
        "policy.act, one observation": lambda: policy.act(key, ts.obs, ts.mask).tolist(),
        "policy.greedy, one observation": lambda: policy.greedy(ts.obs, ts.mask).tolist(),
        "rlx.evaluate, 100 episodes": lambda: rlx.evaluate(env, policy, key).returns.tolist(),
    }
    print()
    print_header("call", "ms")
    for name, call in calls.items():
        seconds = timeit.repeat(call, number=1, repeat=51)
        print_row(name, f"{1e3 * median(seconds):.3f}")


def main(env: str = "Mining-10x10", repeats: int = 3) -> None:
    """Time the `rlx` command and the trained policy.

    Args:
        env: The environment.
        repeats: The number of cold timings, and of warm timings, of each command.
    """
    with tempfile.TemporaryDirectory() as directory:
        run_directory = time_commands(env, repeats, Path(directory))
        call_in_subprocess(time_trials, env, Path(directory))
        time_policy_calls(run_directory)
