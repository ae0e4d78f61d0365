"""The flexible job-shop environment and its factory."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

import rlx
from rlx_envs.flexible_jobshop.arrays import from_arrays
from rlx_envs.flexible_jobshop.features import build_observation, update_prices
from rlx_envs.flexible_jobshop.instance import (
    AnyInstance,
    check_size,
    get_size,
    pad_instance,
    sample_instance,
)
from rlx_envs.flexible_jobshop.network import PairScorer
from rlx_envs.flexible_jobshop.parsing import read_instance
from rlx_envs.flexible_jobshop.rules import (
    Assignments,
    Schedule,
    compute_lower_bound,
    dispatch_operation,
    get_assignments,
    make_empty_schedule,
)
from rlx_envs.jobshop import output
from rlx_envs.jobshop.rules import NEVER

_INITIAL_PRICE_UPDATES = 4  # calls of `update_prices` before the first observation


class FlexibleJobShop(rlx.Env):
    """Flexible job-shop scheduling. An action assigns a job's next operation to a machine.

    The state is a `Schedule`, and the mask is bool [jobs, machines]. An episode has one step per
    operation that is not fixed. The last step's reward is the negative makespan. The first legal
    action replaces an illegal one.

    Attributes:
        jobs: The maximum number of jobs.
        machines: The maximum number of machines.
        operations: The maximum number of operations per job.
        instance: The instance to schedule, or None to sample a new one for each episode.
    """

    jobs: int = rlx.static()
    machines: int = rlx.static()
    operations: int = rlx.static()
    instance: AnyInstance | None = None

    hidden_information = False

    @property
    def action_space(self) -> rlx.spaces.Joint:
        return rlx.spaces.Joint((self.jobs, self.machines))

    @property
    def potentials(self) -> dict[str, Callable[[Schedule], Array]]:
        return {"lower_bound": compute_lower_bound_potential}

    @property
    def named_players(self) -> dict[str, Callable[..., Array]]:
        return {"MWKR": select_most_work_remaining}

    @property
    def preset(self) -> dict[str, Any]:
        # Larger instances get fewer steps, so the training time is roughly independent of size.
        step_cost = self.jobs * (200 + self.machines * self.operations)
        return {
            "network": PairScorer(),
            "optimizer": "muon",
            "potential": "lower_bound",
            "shaping_span": None,  # the critic observes the bound, so shaping needs no decay
            "total_steps": min(20_000_000_000 // step_cost, 5_000_000)
            // (1 if self.instance is None else 5),
            "num_envs": 16,
            "rollout_length": 256,
            "num_epochs": 1,
            "learning_rate": 4e-3,
            "learning_rate_decay": 1.0,
            "gamma": 1.0,
            "normalize_advantages": False,
            "entropy_weight": 0.002,
            "value_weight": 2.0,
        }

    def reset(self, key: Array) -> tuple[Schedule, rlx.TimeStep]:
        shop = self.instance or sample_instance(key, self.jobs, self.machines, self.operations)
        schedule = jax.lax.fori_loop(
            0, _INITIAL_PRICE_UPDATES, lambda _, x: update_prices(x)[0], make_empty_schedule(shop)
        )
        return _finish_step(schedule, illegal=jnp.array(False))

    def step(self, key: Array, state: Schedule, action: Array) -> tuple[Schedule, rlx.TimeStep]:
        legal = get_assignments(state).legal.T
        selected = (jnp.arange(self.jobs)[:, None] == action[0]) & (
            jnp.arange(self.machines) == action[1]
        )
        is_legal = (legal & selected).any()
        job, machine = jnp.where(is_legal, action, _unravel_action(legal.argmax(), self.machines))
        return _finish_step(dispatch_operation(state, job, machine), illegal=~is_legal)

    def pad_instance(self) -> "FlexibleJobShop":
        if self.instance is None:
            return self
        instance = pad_instance(self.instance)
        machines, jobs, operations = instance.duration.shape
        return self.replace(jobs=jobs, machines=machines, operations=operations, instance=instance)

    def render(self, state: Schedule, ts: rlx.TimeStep) -> np.ndarray:
        return np.asarray(output.draw_gantt_chart(make_timetable(state), width=960))

    def write_result(self, state: Schedule, stem: Path) -> list[Path]:
        return output.write_result(make_timetable(state), stem, _list_assignments(state.instance))


def compute_lower_bound_potential(schedule: Schedule) -> Array:
    """Return the negative of a lower bound on the final makespan of `schedule`."""
    return -compute_lower_bound(schedule)


def select_most_work_remaining(key: Array, obs: object, mask: Array, state: Schedule) -> Array:
    """Return the action (job, machine) of the MWKR dispatch rule.

    Among the jobs that can start earliest, it selects the one with the most remaining work, on the
    machine where its next operation ends earliest.
    """
    assignments = get_assignments(state)
    end = jnp.where(mask.T, assignments.end, NEVER)
    start = jnp.where(mask.T & (end == end.min(0)), assignments.start, NEVER).min(0)
    job = jnp.where(start == start.min(), state.shortest.sum(1), -1).argmax()
    return jnp.stack([job, end[:, job].argmin()])


def _list_assignments(instance: AnyInstance) -> np.ndarray:
    """Return a row (job, operation, machine, duration) for each eligible machine."""
    duration = np.moveaxis(np.asarray(instance.duration), 0, -1)
    return np.column_stack([np.argwhere(duration < NEVER), duration[duration < NEVER]])


def make_timetable(schedule: Schedule) -> output.Timetable:
    """Convert `schedule` to the host-side table that is rendered and written to files."""
    schedule, assignments, legal, bound = jax.device_get((schedule, *_inspect_schedule(schedule)))
    job, operation = np.nonzero(schedule.start >= 0)
    machine, start = schedule.machine[job, operation], schedule.start[job, operation]
    dispatched = job, operation, machine, start, schedule.instance.duration[machine, job, operation]
    next_machine, next_job = np.nonzero(legal)
    candidates = (
        next_job,
        schedule.progress[next_job],
        next_machine,
        assignments.start[legal],
        assignments.duration[legal],
    )
    _, machines = get_size(schedule.instance)
    return output.Timetable(
        np.stack(dispatched, -1),
        np.stack(candidates, -1),
        int(machines),
        int(bound),
        schedule.instance.constraints,
    )


@jax.jit
def _inspect_schedule(schedule: Schedule) -> tuple[Assignments, Array, Array]:
    return get_assignments(schedule), get_assignments(schedule).legal, compute_lower_bound(schedule)


def _unravel_action(flat_index: Array, machines: int) -> Array:
    return jnp.stack(jnp.divmod(flat_index, machines))


def _finish_step(schedule: Schedule, illegal: Array) -> tuple[Schedule, rlx.TimeStep]:
    """Update the machine prices of `schedule`, and return it with its time step."""
    schedule, load = update_prices(schedule)
    done = ~schedule.unfinished.any()
    reward = jnp.where(done, -schedule.makespan, 0).astype(jnp.float32)
    obs, mask = build_observation(schedule, load), get_assignments(schedule).legal.T
    return schedule, rlx.TimeStep(obs, mask, reward, done, info={"illegal": illegal})


def flexible_job_shop(
    instance: str | Path | AnyInstance | Mapping[str, ArrayLike] | None = None,
    jobs: int | None = None,
    machines: int | None = None,
    operations: int | None = None,
    strict_instance: bool = True,
) -> FlexibleJobShop:
    """Create the flexible job-shop environment.

    Args:
        instance: The path of a .fjs file or table, an `Instance`, or a dict with the arrays
            `duration` [machines, jobs, operations] and `length` [jobs], and optionally `release`,
            `fixed_start`, `fixed_machine`, `downtime` and `now`. If None, each episode samples a
            random instance.
        jobs: The maximum number of jobs in a random instance. Defaults to 16.
        machines: The maximum number of machines in a random instance. Defaults to 10.
        operations: The maximum number of operations per job in a random instance. Defaults to 10.
        strict_instance: Whether to apply a table's time constraints and reject unsupported data,
            such as due dates. If False, every constraint in a file is logged and ignored.

    Returns:
        The environment.
    """
    requested_size = jobs, machines, operations
    if instance is None:
        size = [
            default if value is None else value
            for value, default in zip(requested_size, (16, 10, 10), strict=True)
        ]
        check_size(*size)
        return FlexibleJobShop(size[0], size[1], size[2])
    if isinstance(instance, str | Path):
        shop = read_instance(instance, strict_instance)
    else:
        shop = from_arrays(instance)
    if requested_size != (None, None, None):
        # Not an error: a run trained on random instances may later be evaluated on a file.
        logging.getLogger("rlx").warning(
            "instance determines the size, so jobs, machines and operations are ignored"
        )
    machines, jobs, operations = shop.duration.shape
    return FlexibleJobShop(jobs, machines, operations, shop)
