"""The two compiled programs of a group of trials: one initializes them, and one updates them."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding
from jax.stages import Compiled, Lowered, Traced

from rlx.backend import get_backend
from rlx.ppo import PPO, TrainState
from rlx.runs.config.trials import TrialGroup, find_varying_leaves
from rlx.runs.engine.devices import (
    ENV_AXIS,
    TRIAL_AXIS,
    gather_to_host,
    make_data_parallel,
    shard_to_devices,
)
from rlx.runs.engine.interrupts import run_in_background
from rlx.runs.storage.arrays import (
    EPISODE_PREFIXES,
    Arrays,
    flatten_state,
    get_state_shapes,
    pack_state,
    select_arrays,
    unpack_state,
)
from rlx.trees import recreate_empty_arrays
from rlx.types import PyTree

T = TypeVar("T")

MAX_CHUNK_UPDATES = 128
"""The maximum number of updates in one call. It bounds the memory for metrics."""


class TracerLeakError(Exception):
    """A program uses a tracer that user code has kept from an earlier trace."""


class ChunkReport(NamedTuple):
    """The metrics of one call, [trials, MAX_CHUNK_UPDATES], and the failures so far, [trials]."""

    metrics: dict[str, Any]
    failure: Any
    failure_update: Any


class _Program(NamedTuple):
    """The static part of the programs. Numbers are arguments, so changing one recompiles nothing.

    `shared` lists all leaves of the trainer. `varying` overrides some of them, by index.
    """

    treedef: Any
    treedef_hash: int  # the == of a treedef ignores the class of a dataclass
    mesh: Mesh
    vmap_size: int
    batch_count: int

    def init_trials(self, shared: list[Array], varying: dict[int, Array], seeds: Array) -> Arrays:
        def init_trial(inputs: tuple[dict[int, Array], Array], shared: list[Array]) -> Arrays:
            return pack_state(
                self._build_trainer(shared, inputs[0]).init(jax.random.key(inputs[1]))
            )

        return self._map_trials(init_trial, (varying, seeds), shared)

    def update_trials(
        self, shared: list[Array], varying: dict[int, Array], state: Arrays, count: Array
    ) -> tuple[Arrays, ChunkReport]:
        return self._map_trials(self._update_trial, (varying, state), (shared, count))

    def _build_trainer(self, shared: list[Array], varying: dict[int, Array]) -> PPO:
        return self.treedef.unflatten(varying.get(i, leaf) for i, leaf in enumerate(shared))

    def _update_trial(
        self, inputs: tuple[dict[int, Array], Arrays], shared_inputs: tuple[list[Array], Array]
    ) -> tuple[Arrays, ChunkReport]:
        (varying, arrays), (shared, count) = inputs, shared_inputs
        ppo = self._build_trainer(shared, varying)
        state = unpack_state(arrays, get_state_shapes(ppo))
        update = (make_data_parallel(ppo, self.mesh) if ENV_AXIS in self.mesh.shape else ppo).update
        names = list(jax.eval_shape(update, state)[1])

        def run_update(index: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            state, metrics = update(carry[0])
            row = jnp.stack([metrics[name] for name in names], dtype=jnp.float32)
            return state, carry[1].at[index].set(row)

        # `count` is traced, so all chunk sizes use the same compiled code.
        rows = jnp.zeros((MAX_CHUNK_UPDATES, len(names)), jnp.float32)
        state, rows = jax.lax.fori_loop(np.int32(0), count, run_update, (state, rows))
        metrics = {name: rows[:, column] for column, name in enumerate(names)}
        return pack_state(state), ChunkReport(metrics, state.failure, state.failure_update)

    def _map_trials(self, function: Callable[..., T], inputs: PyTree, shared: PyTree) -> T:
        """Map `function(inputs[i], shared)` over devices, then sequential batches, then a vmap."""

        def map_device_trials(inputs: PyTree, shared: PyTree) -> T:
            def map_batch(inputs: PyTree) -> T:
                if self.vmap_size > 1:
                    return jax.vmap(function, (0, None))(inputs, shared)
                outputs = function(jax.tree.map(lambda x: x[0], inputs), shared)
                return jax.tree.map(lambda x: x[None], outputs)

            if self.batch_count == 1:
                return map_batch(inputs)
            shape = self.batch_count, self.vmap_size
            batches = jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), inputs)
            return jax.tree.map(
                lambda x: jax.lax.collapse(x, 0, 2), jax.lax.map(map_batch, batches)
            )

        if self.mesh.shape.get(TRIAL_AXIS, 1) == 1:
            return map_device_trials(inputs, shared)
        return jax.shard_map(
            lambda inputs, shared: map_device_trials(*recreate_empty_arrays((inputs, shared))),
            mesh=self.mesh,
            in_specs=(PartitionSpec(TRIAL_AXIS), PartitionSpec()),
            out_specs=PartitionSpec(TRIAL_AXIS),
            check_vma=False,
        )(inputs, shared)


class CompiledGroup:
    """Trains the trials of `group` on `mesh`, with at most `max_vmap_size` batched on a device.

    Its state is a dictionary of named arrays, each with a leading trial axis. With
    `needs_init=False` it can only restore a checkpoint of a JAX environment.
    """

    def __init__(
        self, group: TrialGroup, mesh: Mesh, max_vmap_size: int, needs_init: bool = True
    ) -> None:
        self.ppo, self.mesh, self.num_trials = group[0].ppo, mesh, len(group)
        shard_count = mesh.shape.get(TRIAL_AXIS, 1)
        self.batch_count = -(-len(group) // (shard_count * max_vmap_size))
        self.vmap_size = -(-len(group) // (shard_count * self.batch_count))
        # Copies of the last trial pad the devices and batches to equal sizes.
        padded_count = shard_count * self.batch_count * self.vmap_size
        self._padded_indices = np.minimum(np.arange(padded_count), len(group) - 1)
        self._array_shapes = jax.eval_shape(pack_state, get_state_shapes(self.ppo))

        trial_sharding = (
            NamedSharding(mesh, PartitionSpec(TRIAL_AXIS if shard_count > 1 else None))
            if mesh.size > 1  # a mesh is part of an array's type, so `init` would be traced again
            else SingleDeviceSharding(mesh.devices[0])
        )
        self._shardings = dict.fromkeys(self._array_shapes, trial_sharding)
        if ENV_AXIS in mesh.shape:
            for name, x in flatten_state(make_data_parallel(self.ppo, mesh).shardings).items():
                self._shardings[name] = NamedSharding(mesh, PartitionSpec(None, *x.spec))
        self._trial_sharding, self._varying_indices = trial_sharding, find_varying_leaves(group)
        self.load_trials(group)
        self._compile_programs(trial_sharding, needs_init)

    def load_trials(self, group: TrialGroup) -> None:
        """Train `group` from now on, without compiling again.

        It must have the size and the static fields of the first group, and its trials may differ
        from each other only in leaves in which those of the first group do.
        """
        rows = [jax.tree.leaves(trial.ppo) for trial in group]
        varying = {i: np.stack([row[i] for row in rows]) for i in self._varying_indices}
        self._seeds, varying = jax.tree.map(
            lambda x: shard_to_devices(x[self._padded_indices], self._trial_sharding),
            (np.array([trial.seed for trial in group], np.uint32), varying),
        )
        self._leaves = list(map(jnp.asarray, rows[0])), varying

    def init_state(self, saved: Arrays | None = None, warm_start: Arrays | None = None) -> Arrays:
        """Return the state in `saved`, or else an initial state with the arrays of `warm_start`."""
        if saved is not None and not self.ppo.env.on_host:
            return self._restore_arrays(saved, list(self._shardings))
        state = self._programs["init"](*self._leaves, self._seeds)
        if saved is not None:  # the episodes of a host environment are not saved
            names = [name for name in state if not name.startswith(EPISODE_PREFIXES)]
            state |= self._restore_arrays(saved, names)
        return state | (self._restore_arrays(warm_start, list(warm_start)) if warm_start else {})

    def start_updates(self, state: Arrays, count: int) -> tuple[Arrays, ChunkReport]:
        """Dispatch `count` updates asynchronously. The buffers of `state` are donated."""
        return self._programs["update"](*self._leaves, state, np.int32(count))

    def copy_to_host(self, tree: T) -> T:
        """Wait for the state or report `tree`, and return it as NumPy arrays without padding."""
        gathered = run_in_background(gather_to_host, tree).result()
        return jax.tree.map(lambda x: x[: self.num_trials], gathered)

    @property
    def peak_bytes(self) -> int:
        """The memory that each device needs, according to the compiler."""
        plans: list[Any] = [x.memory_analysis() for x in self._programs.values()]
        return max(
            plan.argument_size_in_bytes
            + plan.temp_size_in_bytes
            + plan.output_size_in_bytes
            - plan.alias_size_in_bytes
            for plan in plans
        )

    def _restore_arrays(self, saved: Arrays, names: list[str]) -> Arrays:
        arrays = select_arrays(saved, {name: self._array_shapes[name] for name in names})
        return {
            name: shard_to_devices(array[self._padded_indices], self._shardings[name])
            for name, array in arrays.items()
        }

    def _compile_programs(self, trial_sharding: Sharding, needs_init: bool) -> None:
        treedef = jax.tree.structure(self.ppo)
        program = _Program(treedef, hash(treedef), self.mesh, self.vmap_size, self.batch_count)
        futures = {}
        if needs_init:  # it compiles in the background while the update is traced
            init = jax.jit(_Program.init_trials, static_argnums=0, out_shardings=self._shardings)
            lowered = _lower_program(init.trace(program, *self._leaves, self._seeds))
            futures["init"] = start_compiling(lowered, runs_once=True)
        update = jax.jit(
            _Program.update_trials,
            static_argnums=0,
            out_shardings=(self._shardings, trial_sharding),
            donate_argnums=3,
        )
        state = {
            name: jax.ShapeDtypeStruct(
                self._seeds.shape + x.shape, x.dtype, sharding=self._shardings[name]
            )
            for name, x in self._array_shapes.items()
        }
        traced = update.trace(program, *self._leaves, state, np.int32(0))
        futures["update"] = start_compiling(_lower_program(traced))
        self._programs = {name: future.result() for name, future in futures.items()}


def _lower_program(traced: Traced) -> Lowered:
    """Lower `traced`. Raise TracerLeakError if JAX has added a leaked tracer to its inputs."""
    if len(traced.jaxpr.in_avals) > len(jax.tree.leaves(traced.args_info)):
        raise TracerLeakError
    return traced.lower()


def start_compiling(lowered: Lowered, runs_once: bool = False) -> Future[Compiled]:
    """Compile `lowered` in a background thread, with the options of the back end."""
    options = get_backend().get_compiler_options(lowered, runs_once)
    return run_in_background(lowered.compile, options or None)
