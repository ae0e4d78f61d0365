"""Choosing devices, and transferring arrays between devices and hosts."""

from contextlib import suppress

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, Sharding

from rlx.backend import get_backend
from rlx.backend.cpu.cores import request_cpu_devices
from rlx.backend.jax_internals import get_launcher_process_id
from rlx.ppo import PPO, DataParallel
from rlx.runs.config.schema import Config
from rlx.runs.config.trials import TrialGroup
from rlx.runs.storage.arrays import get_state_shapes
from rlx.types import PyTree

TRIAL_AXIS = "trials"
ENV_AXIS = "envs"

# The minimum work for which two CPU devices amortize their synchronization.
_MIN_MINIBATCH_SIZE = 512
_MIN_UPDATE_WORK = 15_000_000  # samples × parameters of an update, with an independent critic


def configure_cpu_devices(config: Config) -> None:
    """Request one CPU device for each trial of `config`, and two for a single trial.

    `config.devices` and JAX's own setting take precedence. XLA uses spare cores for large kernels.
    """
    request_cpu_devices(config.devices or max(config.num_trials, 2))


def choose_mesh(config: Config, group: TrialGroup) -> Mesh:
    """Return a mesh that shards the trials of `group`, or the environments of a single trial."""
    devices, ppo = jax.devices()[: config.devices], group[0].ppo
    if jax.process_count() > 1:  # every host must participate
        if ppo.env.on_host or len(devices) < jax.device_count():
            raise ValueError("a run on several hosts needs a JAX environment and all their devices")
        return Mesh(np.array(devices), (ENV_AXIS if config.num_trials == 1 else TRIAL_AXIS,))
    if config.num_trials == 1 and not ppo.env.on_host:
        for count in range(len(devices), 1, -1):
            mesh = Mesh(np.array(devices[:count]), (ENV_AXIS,))
            if _can_shard(ppo, mesh) and (
                config.devices
                or not get_backend().should_gather_rollouts(mesh)
                or should_use_two_devices(ppo)
            ):
                return mesh
    trials_per_device = -(-len(group) // len(devices))
    return Mesh(np.array(devices[: -(-len(group) // trials_per_device)]), (TRIAL_AXIS,))


def make_data_parallel(ppo: PPO, mesh: Mesh) -> DataParallel:
    """Return a trainer that shards the environments of `ppo` over `mesh`."""
    return DataParallel(ppo, mesh, gather=get_backend().should_gather_rollouts(mesh))


def should_use_two_devices(ppo: PPO) -> bool:
    """Return whether `ppo` does enough work per synchronization to gain from two CPU devices."""
    if not ppo.can_partition_critic:  # the devices synchronize at every gradient step
        return ppo.batch_size // ppo.num_minibatches >= _MIN_MINIBATCH_SIZE
    param_count = sum(leaf.size for leaf in jax.tree.leaves(get_state_shapes(ppo).params))
    return ppo.batch_size * ppo.num_epochs * param_count >= _MIN_UPDATE_WORK


def _can_shard(ppo: PPO, mesh: Mesh) -> bool:
    with suppress(ValueError):
        return make_data_parallel(ppo, mesh) is not None
    return False


def describe_mesh(mesh: Mesh) -> str:
    """Return a description of `mesh`, such as "4 of 8 NVIDIA H100 devices"."""
    device_kind, device_count = mesh.devices.flat[0].device_kind, jax.device_count()
    count = f"{mesh.size}" if mesh.size == device_count else f"{mesh.size} of {device_count}"
    hosts = f" of {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{count} {device_kind} devices{hosts}" if device_count > 1 else device_kind


def is_primary_host() -> bool:
    """Return whether this process was launched as host 0, which writes files and prints."""
    # On a TPU pod, `process_index` follows the topology, not the launcher's host IDs.
    return (
        get_launcher_process_id() if jax.distributed.is_initialized() else jax.process_index()
    ) == 0


def shard_to_devices(array: np.ndarray, sharding: Sharding) -> jax.Array:
    """Distribute `array`, of which every host has a full copy, according to `sharding`."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def gather_to_host(tree: PyTree) -> PyTree:
    """Return full NumPy copies of the sharded arrays in `tree`. Every host must call this."""
    if jax.process_count() > 1:
        tree = multihost_utils.process_allgather(tree, tiled=True)
    return jax.tree.map(np.array, jax.device_get(tree))  # a copy: the original may be donated


def reduce_max_over_hosts(*values: int) -> list[int]:
    """Return the maximum of each of `values` over the hosts, whose clocks and signals differ."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()
