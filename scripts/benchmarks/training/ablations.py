"""Time the program of `rlx train` with and without each optimization of the CPU back end."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import jax
import tyro
from scipy import stats

from benchmarks.processes import TEXTBOOK_CONFIG
from benchmarks.programs import Program
from benchmarks.selection import select_by_name
from experiments.tables import print_header, print_row
from rlx.backend import Backend, use_backend
from rlx.backend.cpu import CpuBackend
from rlx.backend.cpu.cores import request_cpu_devices
from rlx.runs.config.schema import read_toml

_TIMING_SECONDS = 0.03
_MIN_TIMING_COUNT = 7
_TEXTBOOK = read_toml(TEXTBOOK_CONFIG)
_CARTPOLE = _TEXTBOOK | {"env": "gymnax:CartPole-v1"}

# The options of `rlx train`. All other settings come from the preset.
WORKLOADS: dict[str, dict[str, Any]] = {
    "cartpole, 1,024 envs": _CARTPOLE | {"num_envs": 1024},
    "cartpole, 4 envs": _CARTPOLE | {"num_envs": 4, "rollout_length": 24, "devices": 1},
    "cartpole, 128 seeds": _CARTPOLE | {"seeds": 128},
    "breakout, cnn": {"env": "gymnax:Breakout-MinAtar", "network": "cnn", "num_envs": 16},
    "2048": {"env": "pgx:2048"},
    "connect four": {"env": "pgx:connect_four"},
    "minesweeper": {"env": "jumanji:Minesweeper-v0"},
    "tsp": {"env": "jumanji:TSP-v1"},
    "mining": {"env": "Mining-10x10"},
    "gymnasium cartpole": _TEXTBOOK | {"env": "gymnasium:CartPole-v1"},
}


class Ablation(NamedTuple):
    """The replacements that disable one optimization, and the workloads that it affects."""

    workloads: tuple[str, ...]
    overrides: Mapping[str, Any] = {}  # attributes of `CpuBackend`
    patches: Mapping[str, Any] = {}  # attributes of modules, by import path


def make_default_ablation(name: str, *workloads: str) -> Ablation:
    """Return the ablation that replaces `CpuBackend.<name>` with the default of `Backend`."""
    return Ablation(workloads, {name: getattr(Backend, name)})


ABLATIONS = {
    "two-devices": Ablation(
        ("2048",), patches={"rlx.runs.engine.devices.should_use_two_devices": lambda _: False}
    ),
    "actor-critic-cores": make_default_ablation("partitions_actor_critic", "2048"),
    "gathered-rollouts": make_default_ablation("should_gather_rollouts", "2048"),
    "narrow-product": Ablation(
        ("tsp",), patches={"rlx.backend.cpu.product.multiply": lambda x, w: x @ w}
    ),
    "sparse-inputs": make_default_ablation("compress_inputs", "2048"),
    "unfused-flatten": make_default_ablation("flatten", "2048"),
    "convolution": make_default_ablation("convolve", "breakout, cnn"),
    "shared-patches": Ablation(
        ("minesweeper",), patches={"rlx.backend.cpu.convolution._MAX_OUTPUT_COUNT": 0}
    ),
    "small-boards": make_default_ablation("convolve_neighbors", "connect four"),
    "gradient-slices": make_default_ablation("average_over_samples", "cartpole, 1,024 envs"),
    "vmap-batches": make_default_ablation("choose_vmap_batch_size", "cartpole, 128 seeds"),
    "sequential-scaling": make_default_ablation("scale_tree", "cartpole, 4 envs"),
    "fewer-kernels": Ablation(
        ("cartpole, 4 envs",),
        {name: getattr(Backend, name) for name in ("override_lowerings", "compute_squared_norm")},
    ),
    "skipped-resets": Ablation(
        ("tsp",),
        {"cost_model": CpuBackend.cost_model._replace(operations_per_branch=2**62)},
    ),
    "buffer-callback": make_default_ablation("call_host", "gymnasium cartpole"),
    "unoptimized-init": make_default_ablation("get_compiler_options", "mining"),
}


@contextmanager
def apply_ablation(ablation: Ablation) -> Iterator[None]:
    """Disable the optimization that `ablation` describes for the duration of the context."""
    backend = type("AblatedBackend", (CpuBackend,), dict(ablation.overrides))()
    with ExitStack() as stack:
        for target, value in ablation.patches.items():
            stack.enter_context(mock.patch(target, value))
        stack.enter_context(use_backend(backend))
        yield


def compile_program(options: dict[str, Any], ablation: Ablation) -> Program:
    """Compile the run as `rlx train` does, with `ablation` applied."""
    with apply_ablation(ablation):
        return Program(options)


def compare_programs(ablated: Program, baseline: Program, seconds: float) -> tuple[float, ...]:
    """Return the median ratio of alternating timings, and its 95% confidence interval."""
    count, ratios = baseline.choose_update_count(_TIMING_SECONDS), list[float]()
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(ratios) < _MIN_TIMING_COUNT:
        ratios.append(ablated.time_updates(count) / baseline.time_updates(count))
    return median(ratios), *stats.quantile_test(ratios).confidence_interval()


def main(names: tyro.conf.Positional[tuple[str, ...]] = (), seconds: float = 10.0) -> None:
    """Print the ratio of the duration without each optimization to the duration with it.

    Args:
        names: The ablations to run; all of them by default.
        seconds: The duration of the alternating timings of each row.
    """
    request_cpu_devices(2)
    jax.config.update("jax_enable_compilation_cache", False)
    Program(WORKLOADS["cartpole, 4 envs"])  # the first compilation of a process is slower
    baselines: dict[str, Program] = {}
    print_header("optimization", "workload", "update", "95% interval", "compilation")
    for name, ablation in select_by_name(ABLATIONS, names).items():
        for workload in ablation.workloads:
            options = WORKLOADS[workload] | {"total_steps": 10**9}
            if workload not in baselines:
                baselines[workload] = compile_program(options, Ablation(()))
            baseline, ablated = baselines[workload], compile_program(options, ablation)
            ratio, low, high = compare_programs(ablated, baseline, seconds)
            compilation = f"{ablated.compile_seconds / baseline.compile_seconds:.2f}"
            print_row(f"`{name}`", workload, f"{ratio:.2f}", f"{low:.2f}–{high:.2f}", compilation)
