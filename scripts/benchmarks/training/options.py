"""Time the program of `rlx train` with and without bfloat16, and each candidate XLA option."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from statistics import median
from typing import Any

import tyro

from benchmarks.processes import create_executor
from benchmarks.programs import Program
from experiments.tables import print_header, print_row

ENVS = (
    "gymnax:CartPole-v1",
    "Mining-10x10",
    "jumanji:TSP-v1",
    "pgx:connect_four",
    "MicroRTS-8x8",
)

_XLA_FLAGS = {
    "loops in graphs": "--xla_gpu_enable_command_buffer=+WHILE",
    "small graphs": "--xla_gpu_graph_min_graph_size=1",
    "unrolled graphs": "--xla_gpu_command_buffer_unroll_loops=true",
}
# The XLA flags and the options of `rlx train` for each variant.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("", {}),
    "bfloat16": ("", {"precision": "bfloat16"}),
    **{name: (flags, {}) for name, flags in _XLA_FLAGS.items()},
    "all three": (" ".join(_XLA_FLAGS.values()), {}),
}

_programs: list[Program] = []  # holds the one program of a worker process


def _compile_program(flags: str, options: dict[str, Any]) -> None:
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
    _programs.append(Program(options))


def _measure_rate(seconds: float) -> float:
    count = _programs[0].choose_update_count(seconds)
    return count * _programs[0].steps_per_update / _programs[0].time_updates(count)


def main(
    envs: tyro.conf.Positional[tuple[str, ...]] = ENVS, repeats: int = 3, seconds: float = 0.2
) -> None:
    """Print the steps per second of each preset, and each variant's speed relative to that.

    Each program has its own process. They compile in parallel and are timed sequentially.

    Args:
        envs: The environments.
        repeats: The number of timings of each program.
        seconds: The target duration of one timing.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the device
    with ExitStack() as stack:
        executors: dict[tuple[str, str], ProcessPoolExecutor] = {
            (env, name): stack.enter_context(create_executor()) for env in envs for name in VARIANTS
        }
        compilations = {
            (env, name): executors[env, name].submit(
                _compile_program, flags, {"env": env, **options}
            )
            for env in envs
            for name, (flags, options) in VARIANTS.items()
        }
        errors = {key: future.exception() for key, future in compilations.items()}
        print_header("environment", "steps/s", *list(VARIANTS)[1:])
        for env in envs:
            rates: dict[str, list[float]] = {name: [] for name in VARIANTS if not errors[env, name]}
            for name in list(rates) * repeats:
                rates[name].append(executors[env, name].submit(_measure_rate, seconds).result())
            compilations[env, "default"].result()
            default_rate = median(rates["default"])
            cells = [
                f"{median(rates[name]) / default_rate:.2f}" if name in rates else "failed"
                for name in list(VARIANTS)[1:]
            ]
            print_row(f"`{env}`", f"{default_rate:,.0f}", *cells)
    for future in compilations.values():
        future.result()
