"""Run `train`, `resume`, `eval` and `export` on one run directory, and verify the export."""

import tempfile
from pathlib import Path

import jax
import numpy as np

import rlx
from benchmarks.processes import run_command
from experiments.tables import print_header, print_row
from rlx.export.stablehlo import to_builtin_containers

_OBSERVATION_COUNT = 256


def main(env: str = "Mining-10x10", flags: str = "", stop_at: int = 20_000) -> None:
    """Print each command's duration. Fail if a command fails or the export differs from the policy.

    Args:
        env: A JAX environment whose preset has a feed-forward network.
        flags: Additional flags for `rlx train`.
        stop_at: The step count at which training stops and is resumed.
    """
    with tempfile.TemporaryDirectory() as directory:
        paths = {"DIR": Path(directory, "run"), "FILE": Path(directory, "policy.bin")}
        print_header("command", "seconds")
        for command in (
            ["train", env, *flags.split(), "--out", "DIR", "--stop-at", str(stop_at)],
            ["resume", "DIR"],
            ["eval", "DIR"],
            ["export", "DIR", "--out", "FILE", "--no-sample"],
        ):
            seconds, _ = run_command([str(paths.get(arg, arg)) for arg in command], Path(directory))
            print_row(f"`rlx {' '.join(command)}`", f"{seconds:.1f}")
        run = rlx.runs.load(paths["DIR"])
        keys = jax.random.split(jax.random.key(0), _OBSERVATION_COUNT)
        policy, (_, ts) = run.policy(), jax.vmap(run.env.reset)(keys)
        exported = jax.export.deserialize(bytearray(paths["FILE"].read_bytes()))
        actions = exported.call(*to_builtin_containers((ts.obs, ts.mask)))
        jax.tree.map(np.testing.assert_array_equal, actions, policy.greedy(ts.obs, ts.mask))
        step_count = run.checkpoints()[-1]
        opponent = "random" if run.env.num_players > 1 else None
        result = rlx.evaluate(run.env, policy, keys[0], opponent=opponent)
    print(
        f"\nAfter {step_count:,} steps the return is {result.returns.mean():.2f}"
        f"{' against random play' if opponent else ''}, with {result.illegal_actions.sum()} "
        f"illegal actions. The export equals the policy on {_OBSERVATION_COUNT} initial "
        "observations."
    )
