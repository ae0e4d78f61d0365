"""Time the phases of one update. They are not public, so this module imports from `rlx.ppo`."""

import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import tyro
from jax import Array

import rlx
from benchmarks.timing import time_call
from benchmarks.trainers import with_rlx
from benchmarks.training.flops import count_flops_per_step, measure_peak_flop_rate
from benchmarks.workloads import select_workloads
from experiments.tables import print_header, print_row, print_table
from rlx.backend import enable_layer_kernels
from rlx.ppo.rollout import Rollout
from rlx.ppo.update import collect_samples, optimize_policy, prepare_batch


def _compile_call(function: Callable[..., Any], *args: object) -> Callable[[], Any]:
    with enable_layer_kernels():
        return partial(jax.jit(function).lower(*args).compile(), *args)


def compile_phases(ppo: rlx.PPO) -> list[Callable[[], Any]]:
    """Return compiled calls of the rollout, the advantages, and the advantages plus the epochs.

    The epochs cannot be timed alone, because they read inputs that the second phase prepares.
    """

    def compute_advantages(state: rlx.TrainState, rollout: Rollout) -> Array:
        _, _, batch = prepare_batch(ppo, state, rollout)
        return batch.advantage

    def run_epochs(state: rlx.TrainState, rollout: Rollout, minibatches: Array) -> object:
        _, _, batch = prepare_batch(ppo, state, rollout)
        return optimize_policy(ppo, state, batch, minibatches, jnp.array(True))

    state = ppo.init(jax.random.key(0))
    collect_rollout = _compile_call(partial(collect_samples, ppo), state)
    random_inputs, _, rollout = collect_rollout()
    return [
        collect_rollout,
        _compile_call(compute_advantages, state, rollout),
        _compile_call(run_epochs, state, rollout, random_inputs.minibatches),
    ]


def print_kernels(name: str, ppo: rlx.PPO, kernel_count: int) -> None:
    """Profile one update of `ppo`, and print the `kernel_count` most expensive device kernels."""
    update, state = jax.jit(ppo.update), ppo.init(jax.random.key(0))
    jax.block_until_ready(update(state))
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            jax.block_until_ready(update(state))
        trace = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    call_counts, nanoseconds = Counter[str](), Counter[str]()
    planes = (plane for plane in trace.planes if plane.name.startswith("/device"))
    for event in (event for plane in planes for line in plane.lines for event in line.events):
        call_counts[event.name] += 1
        nanoseconds[event.name] += int(event.duration_ns)
    total = nanoseconds.total()
    print(f"\nAn update of `{name}`: {call_counts.total():,} kernels, {total / 1e6:.1f} ms.\n")
    rows = [
        (f"`{kernel[:60]}`", call_counts[kernel], f"{duration / total:.0%}")
        for kernel, duration in nanoseconds.most_common(kernel_count)
    ]
    print_table(["kernel", "calls", "fraction of time"], rows)


def main(
    names: tyro.conf.Positional[tuple[str, ...]] = (), repeats: int = 9, kernels: int = 0
) -> None:
    """Print each phase's fraction of an update, and the lower bound from the peak FLOP rate.

    Args:
        names: The workloads to run; all of them by default.
        repeats: The number of timings of each phase.
        kernels: The number of most expensive accelerator kernels to list.
    """
    workloads = select_workloads(jax.default_backend(), names)
    print_header(
        "workload", "ms per update", "rollout", "advantages", "gradient steps", "FLOP bound"
    )
    trainers = {name: with_rlx.make_ppo(workload) for name, workload in workloads.items()}
    for name, ppo in trainers.items():
        phases = compile_phases(ppo)
        timings = [list(map(time_call, phases)) for _ in range(repeats)]
        durations = [median(column) for column in zip(*timings, strict=True)]
        durations[2] -= durations[1]
        bound = ppo.batch_size * count_flops_per_step(workloads[name]) / measure_peak_flop_rate()
        fractions = [f"{duration / sum(durations):.0%}" for duration in (*durations, bound)]
        print_row(name, f"{1e3 * sum(durations):,.1f}", *fractions)
    if kernels:
        for name, ppo in trainers.items():
            print_kernels(name, ppo, kernels)
