"""Compare `rlx solve` with CP-SAT on job shops, each as a new process with the same time limit."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import tyro

from benchmarks.processes import run_command
from benchmarks.solving import cp_sat
from experiments.tables import print_header, print_row
from rlx_envs.jobshop import Instance, read_instance, sample_instance


def load_shop(name: str, seed: int) -> Instance:
    """Return the instance in the file `name`, or a random one if it is a size such as 30x20."""
    if Path(name).is_file():
        return jax.device_get(read_instance(name))
    jobs, machines = map(int, name.split("x"))
    return jax.device_get(sample_instance(jax.random.key(seed), jobs, machines))


def main(
    run: tyro.conf.Positional[Path],
    shops: tyro.conf.Positional[tuple[str, ...]],
    seconds: float = 30.0,
    workers: tuple[int, ...] = (2, 8),
    cache: Path | None = None,
    python: str = sys.executable,
) -> None:
    """Print the makespan of each solver on each shop, and the wall time of rlx.

    Args:
        run: A run directory with a general policy, as from `rlx train JobShop`.
        shops: Instance files, or sizes such as 30x20 for random instances.
        seconds: The time limit of each process.
        workers: The worker counts of CP-SAT. Without any, it does not run.
        cache: A directory for the compilation cache. By default, each process has an empty one.
        python: An interpreter that has OR-Tools.
    """
    print_header("shop", "rlx", "its seconds", *(f"CP-SAT, {count} workers" for count in workers))
    for index, name in enumerate(shops):
        shop = load_shop(name, 1000 + index)
        with tempfile.TemporaryDirectory() as temporary:
            directory = Path(temporary)
            pairs = np.stack([shop.machine, shop.duration], -1).reshape(len(shop.machine), -1)
            size = " ".join(map(str, shop.machine.shape))
            np.savetxt(directory / "shop.txt", pairs, "%d", header=size, comments="")
            flags = {"instance": directory / "shop.txt", "seconds": seconds, "out": directory / "a"}
            args = ["solve", str(run.resolve()), *(f"--{k}={x}" for k, x in flags.items())]
            elapsed, _ = run_command(args, cache or directory)
            makespan = -json.loads((directory / "a.plan.json").read_bytes())["total_reward"]

            arrays = {"machine": shop.machine.tolist(), "duration": shop.duration.tolist()}
            (directory / "shop.json").write_text(json.dumps(arrays))
            command = [python, cp_sat.__file__, str(directory / "shop.json")]
            baselines = [
                float(subprocess.check_output([*command, str(time.time() + seconds), str(count)]))
                for count in workers
            ]
        print_row(
            Path(name).stem, f"{makespan:g}", f"{elapsed:.1f}", *(f"{x:g}" for x in baselines)
        )
