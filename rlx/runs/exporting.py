"""Exporting a policy as one `jax.export` or ONNX file that runs without rlx."""

import os
from typing import Any

import jax

from rlx.env import Env
from rlx.episodes import start_episode
from rlx.export.onnx import to_onnx
from rlx.export.stablehlo import to_jax
from rlx.policy.agents import requires_sampling
from rlx.policy.policy import Policy
from rlx.runs.run import load
from rlx.runs.storage.outputs import resolve_output_path, stage_outputs

EXPORT_FILE = "policy.jax"


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    lane: int | None = None,
    checkpoint: int | None = None,
    sample: bool | None = None,
) -> "jax.export.Exported | bytes":
    """Write the policy of a trial, with its normalizer and masking, to one file.

    For a .jax file, `jax.export.deserialize(bytes).call` takes batches [B, ...] of any size:

        call(obs, mask) -> action
        call(obs, mask, memory, first) -> (action, memory)    for a recurrent policy

    `obs` and `mask` have the structure that the environment defines, and `critic_obs` is not an
    input. An empty mask or a non-finite observation gives an action outside the space: -1 for a
    0-based choice, or NaN. `first`, bool [B], marks the start of an episode, where the recurrent
    state `memory` is ignored.

    Args:
        run: A `Run`, or its directory.
        out: The file, which ends in .jax or .onnx. By default, policy.jax in the run directory.
        lane: The index of the trial. By default, `run.best()`.
        checkpoint: The step count of a checkpoint. By default, as in `Run.policy`.
        sample: Sample the action, with PRNG key data, uint32 [2], as the last argument. By default
            the action is greedy, except with hidden information, where that is exploitable.

    Returns:
        The `jax.export.Exported` program, or the bytes of the ONNX model.
    """
    run = load(run)
    lane = run.best() if lane is None else lane
    policy, env = run.policy(lane, checkpoint), run.lanes[lane].ppo.env
    return export_policy(env, policy, out or run.path / EXPORT_FILE, sample=sample)


def export_policy(
    env: Env, policy: Policy, out: str | os.PathLike[str], *, sample: bool | None = None
) -> "jax.export.Exported | bytes":
    """Write `policy` to one file, like `export` but without a run directory.

    Args:
        env: The environment, which defines the shapes of the inputs.
        policy: The policy, such as `ppo.policy(state)`.
        out: The file, which ends in .jax or .onnx.
        sample: As in `export`.

    Returns:
        The `jax.export.Exported` program, or the bytes of the ONNX model.
    """
    is_onnx = os.fspath(out).lower().endswith(".onnx")
    path = resolve_output_path(out, ".onnx" if is_onnx else ".jax")
    if is_onnx and sample:
        raise ValueError("sample must be False for ONNX: sample from its output `probabilities`")
    sample = requires_sampling(env) if sample is None else sample
    policy = policy.bind_env(env, jax.eval_shape(lambda: start_episode(env, jax.random.key(0))).obs)
    exported: Any = to_onnx(env, policy) if is_onnx else to_jax(env, policy, sample)
    with stage_outputs(path, "export") as staged_path:
        staged_path.write_bytes(exported if is_onnx else exported.serialize())
    return exported
