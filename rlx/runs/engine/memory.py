"""Fitting a run into device memory: batch fewer trials, or reject the run before it starts."""

import dataclasses
import math
from contextlib import suppress
from pathlib import Path

import jax
import psutil
from jax.sharding import Mesh

from rlx.errors import format_number
from rlx.runs.config.schema import Config
from rlx.runs.config.trials import TrialGroup
from rlx.runs.engine.compiled import CompiledGroup
from rlx.runs.engine.devices import ENV_AXIS, TRIAL_AXIS, choose_mesh, make_data_parallel
from rlx.runs.storage.arrays import get_state_shapes
from rlx.types import PyTree

GIB = 2**30
_GATHER_SAFETY_FACTOR = 16  # two CPU devices are used only if the budget exceeds the need this much

MEMORY_HINT = "lower num_envs or rollout_length, raise num_minibatches, or shrink the network"


def get_memory_budget(mesh: Mesh, limit_gib: float | None) -> int:
    """Return the bytes for each device, from its capacity so that a resume gets the same plan."""
    allocator_limit = _get_allocator_limit(mesh)
    if limit_gib is not None:
        return int(min(limit_gib * GIB, allocator_limit or 2**63))
    return int(0.9 * (allocator_limit or _get_host_capacity() / len(mesh.local_devices)))


def plan_vmap_size(group: TrialGroup, mesh: Mesh, budget: int) -> int:
    """Estimate from shapes how many trials a device can batch within `budget` bytes."""
    trial_shards, env_shards = mesh.shape.get(TRIAL_AXIS, 1), mesh.shape.get(ENV_AXIS, 1)
    ppo, trial_count = group[0].ppo, -(-len(group) // trial_shards)
    shapes = get_state_shapes(ppo)
    model_bytes = _count_bytes((shapes.params, shapes.opt_state, shapes.extensions))
    state_bytes = model_bytes + _count_bytes(shapes.runner) // env_shards
    # Each step stores its observation, the next one, and at least four numbers: an action,
    # a reward, a value and a log-probability.
    env_state = shapes.runner.env
    obs_bytes = 2 * ppo.rollout_length * _count_bytes((env_state.obs, env_state.critic_obs))
    rollout_bytes = (obs_bytes + 16 * ppo.batch_size) // env_shards
    # For a checkpoint, several hosts gather one array of all trials at a time on every device.
    gather_bytes = max(map(_count_bytes, jax.tree.leaves(shapes))) if jax.process_count() > 1 else 0
    group_bytes = max(rollout_bytes, trial_shards * trial_count * gather_bytes)
    for required, hint in (
        (model_bytes, "shrink the network"),
        (state_bytes + max(rollout_bytes, gather_bytes), "lower num_envs or rollout_length"),
        (trial_count * state_bytes + group_bytes, "use fewer seeds or sweep values"),
    ):
        if required > budget:
            raise _make_memory_error(mesh, required, budget, hint)
    return min(trial_count, (budget - trial_count * state_bytes) // rollout_bytes)


def choose_mesh_within_budget(config: Config, group: TrialGroup) -> Mesh:
    """Return `choose_mesh`, or one device if two CPU devices could not each hold the rollout."""
    mesh, ppo = choose_mesh(config, group), group[0].ppo
    if not config.devices and ENV_AXIS in mesh.shape and make_data_parallel(ppo, mesh).gather:
        try:
            budget = get_memory_budget(mesh, config.memory_limit)
            plan_vmap_size(group, mesh, budget // _GATHER_SAFETY_FACTOR)
        except ValueError:
            return choose_mesh(dataclasses.replace(config, devices=1), group)
    return mesh


def compile_to_fit(
    group: TrialGroup,
    mesh: Mesh,
    budget: int,
    max_vmap_size: float = math.inf,
    needs_init: bool = True,
) -> CompiledGroup:
    """Compile `group` with the largest vmap size whose peak memory is within `budget` bytes."""
    vmap_size = int(min(plan_vmap_size(group, mesh, budget), max_vmap_size))
    while True:
        try:
            compiled = CompiledGroup(group, mesh, vmap_size, needs_init)
        except jax.errors.JaxRuntimeError as error:
            # The TPU compiler raises instead of reporting a peak above the capacity.
            if "RESOURCE_EXHAUSTED" not in str(error) or vmap_size == 1:
                raise
            vmap_size //= 2
            continue
        if (required := compiled.peak_bytes) <= budget:
            return compiled
        if compiled.vmap_size == 1:
            hint = "use fewer seeds or sweep values, " * (len(group) > 1) + MEMORY_HINT
            raise _make_memory_error(mesh, required, budget, hint)
        vmap_size = max(1, int(0.8 * compiled.vmap_size * budget / required))


def _get_allocator_limit(mesh: Mesh) -> int | None:
    """Return the bytes that JAX may allocate on an accelerator: by default, 75% of a GPU."""
    return (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")


def _get_host_capacity() -> int:
    """Return the machine's memory in bytes, or the cgroup limit of a container or Slurm job."""
    limits, root = [psutil.virtual_memory().total], Path("/sys/fs/cgroup")
    with suppress(OSError):
        cgroup = root / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # the file is missing, or holds "max"
                limits.append(int((directory / "memory.max").read_text()))
    return min(limits)


def _count_bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _make_memory_error(mesh: Mesh, required: float, budget: int, hint: str) -> ValueError:
    limit = f"{format_number(budget / GIB)} GiB"
    if allocator_limit := _get_allocator_limit(mesh):
        limit += (
            f" of the {format_number(allocator_limit / GIB)} GiB that JAX's allocator holds"
            " (on a GPU, XLA_CLIENT_MEM_FRACTION sets its fraction of the memory)"
        )
    return ValueError(
        f"this run needs at least {format_number(required / GIB)} GiB on each device, "
        f"but may use {limit}: {hint}"
    )
