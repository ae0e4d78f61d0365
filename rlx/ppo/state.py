"""The training state. It holds only arrays, so that saving it suffices for an exact resume."""

import optax
from flax import struct
from jax import Array

from rlx.multiplayer.snapshots import SnapshotPool
from rlx.ppo.constraints.feasibility import Feasibility
from rlx.ppo.controllers import Controllers
from rlx.ppo.rewards import ReturnRMS
from rlx.ppo.rollout import RunnerState
from rlx.types import Params, PyTree


class TrainState(struct.PyTreeNode):
    """Everything that changes during training.

    Attributes:
        update: The number of completed updates. An int32 count of steps would overflow.
        key: The raw data of a PRNG key.
        params: The network's parameters.
        opt_state: The optimizer's state.
        obs_moments: The running moments of each observation leaf, or None.
        critic_moments: The running moments of each leaf of `TimeStep.critic_obs`, or None.
        value_offset: With `center_values`, the number that is added to the critic's output.
        return_rms: The running root mean square of the return.
        prior_updates: The initial weight of these statistics, in updates: 0 without a warm start.
        controllers: The factors for `kl_limit` and `entropy_floor`, or None without both.
        feasibility: The controller for `TimeStep.infeasible`, or None without hard constraints.
        pool: The snapshots for the opponent "past", or None.
        extensions: The state of each extension, and last that of any cost limits.
        runner: The current episodes, [num_envs, ...].
        totals: Their running return, length and counters, [num_envs] each.
        failure: 0, or the error code that stopped training; see `describe_fault`.
        failure_update: The update of that failure, counted from 1.
    """

    update: Array
    key: Array
    params: Params
    opt_state: optax.OptState
    obs_moments: PyTree
    critic_moments: PyTree
    value_offset: Array | None
    return_rms: ReturnRMS
    prior_updates: Array
    controllers: Controllers | None
    feasibility: Feasibility | None
    pool: SnapshotPool | None
    extensions: tuple[PyTree, ...]
    runner: RunnerState
    totals: dict[str, Array]
    failure: Array
    failure_update: Array
