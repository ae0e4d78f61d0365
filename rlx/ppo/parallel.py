"""Data parallelism for one run: each device steps a shard of the environments."""

from dataclasses import dataclass
from functools import partial

import jax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlx.networks.protocol import is_recurrent
from rlx.ppo.sharding import Sharding
from rlx.ppo.state import TrainState
from rlx.ppo.trainer import PPO
from rlx.ppo.update import run_update
from rlx.trees import recreate_empty_arrays
from rlx.types import Metrics, PyTree


@dataclass(frozen=True, eq=False)
class DataParallel:
    """Runs `ppo` on several devices. Wrap `update` in `jax.jit`.

    The state has the same shapes on any number of devices. Gradients and statistics are averaged,
    so every device holds the same parameters.

    Attributes:
        ppo: The trainer.
        mesh: A mesh with one axis, which may span hosts.
        gather: Whether every device gets the whole rollout, which suits the cores of one CPU. The
            run then equals that of one device up to rounding. If the critic is independent, two
            devices train the actor and the critic in parallel, and synchronize once per update.
    """

    ppo: PPO
    mesh: Mesh
    gather: bool = False

    def __post_init__(self) -> None:
        ppo, device_count = self.ppo, self.mesh.size
        if ppo.num_envs % device_count:
            raise ValueError(
                f"num_envs ({ppo.num_envs}) must be a multiple of {device_count} devices"
            )
        shard_size = (ppo.num_envs if is_recurrent(ppo.network) else ppo.batch_size) // device_count
        if shard_size % ppo.num_minibatches:
            raise ValueError(
                f"num_minibatches ({ppo.num_minibatches}) must divide the "
                f"{shard_size} samples of each of {device_count} devices"
            )

    @property
    def shardings(self) -> TrainState:
        """The sharding of each leaf of the state."""
        specs = self._make_specs(jax.eval_shape(self.ppo.init, jax.random.key(0)))
        return jax.tree.map(partial(NamedSharding, self.mesh), specs)

    def init(self, key: Array) -> TrainState:
        """Return `ppo.init(key)`, sharded over the mesh."""
        return jax.jit(self.ppo.init, out_shardings=self.shardings)(key)

    def update(self, state: TrainState) -> tuple[TrainState, Metrics]:
        """Return the result of `ppo.update(state)`, with metrics over all devices."""
        specs, axis = self._make_specs(state), self.mesh.axis_names
        sharding = Sharding(axis, axis if self.gather else ())
        return jax.shard_map(
            lambda state: run_update(self.ppo, recreate_empty_arrays(state), sharding),
            mesh=self.mesh,
            in_specs=(specs,),
            out_specs=(specs, PartitionSpec()),
            check_vma=False,  # it would reject environments whose loops start from constants
        )(state)

    def _make_specs(self, state: TrainState) -> TrainState:
        def shard_envs(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda _: PartitionSpec(self.mesh.axis_names[0]), tree)

        replicated = jax.tree.map(lambda _: PartitionSpec(), state)
        return replicated.replace(
            runner=shard_envs(state.runner),
            totals=shard_envs(state.totals),
            return_rms=replicated.return_rms._replace(returns=shard_envs(state.return_rms.returns)),
        )
