"""The job-shop environment and its factory."""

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
from rlx_envs.jobshop import output
from rlx_envs.jobshop.arrays import from_arrays
from rlx_envs.jobshop.dispatch_rules import HEURISTIC_POLICIES
from rlx_envs.jobshop.features import build_observation
from rlx_envs.jobshop.instance import (
    AnyInstance,
    check_size,
    get_size,
    pad_instance,
    sample_instance,
)
from rlx_envs.jobshop.parsing.instance_file import read_instance
from rlx_envs.jobshop.preset import get_preset
from rlx_envs.jobshop.rules import (
    Operations,
    Schedule,
    compute_lower_bounds,
    dispatch_operation,
    find_legal_jobs,
    get_next_operations,
    make_empty_schedule,
)


class JobShop(rlx.Env):
    """Job-shop scheduling. An action selects a job, whose next operation is dispatched.

    The state is a `Schedule`, and the mask is bool [jobs]. An episode has one step per operation
    that is not fixed. The last step's reward is the negative makespan. The first legal job replaces
    an illegal action.

    Attributes:
        jobs: The number of jobs.
        machines: The number of machines, which is also the number of operations per job.
        instance: The instance to schedule, or None to sample a new one for each episode.
    """

    jobs: int = rlx.static()
    machines: int = rlx.static()
    instance: AnyInstance | None = None

    hidden_information = False

    @property
    def action_space(self) -> rlx.spaces.Discrete:
        return rlx.spaces.Discrete(self.jobs)

    @property
    def potentials(self) -> dict[str, Callable[[Schedule], Array]]:
        return {"lower_bound": compute_lower_bound_potential}

    @property
    def named_players(self) -> Mapping[str, Callable[..., Array]]:
        return HEURISTIC_POLICIES

    @property
    def preset(self) -> dict[str, Any]:
        return get_preset(self.jobs, self.machines, random_instances=self.instance is None)

    def reset(self, key: Array) -> tuple[Schedule, rlx.TimeStep]:
        schedule = make_empty_schedule(
            self.instance or sample_instance(key, self.jobs, self.machines)
        )
        return schedule, _make_time_step(schedule, illegal=jnp.array(False))

    def step(self, key: Array, state: Schedule, action: Array) -> tuple[Schedule, rlx.TimeStep]:
        legal = find_legal_jobs(state)
        is_legal = (legal & (jnp.arange(self.jobs) == action)).any()
        schedule = dispatch_operation(state, jnp.where(is_legal, action, legal.argmax()))
        return schedule, _make_time_step(schedule, illegal=~is_legal)

    def pad_instance(self) -> "JobShop":
        if self.instance is None:
            return self
        instance = pad_instance(self.instance)
        jobs, machines = instance.machine.shape
        return self.replace(jobs=jobs, machines=machines, instance=instance)

    def render(self, state: Schedule, ts: rlx.TimeStep) -> np.ndarray:
        return np.asarray(output.draw_gantt_chart(make_timetable(state), width=960))

    def write_result(self, state: Schedule, stem: Path) -> list[Path]:
        # Without constraints, the schedule's own table already describes the instance.
        has_constraints = state.instance.constraints is not None
        assignments = _list_assignments(state.instance) if has_constraints else None
        return output.write_result(make_timetable(state), stem, assignments)


def _list_assignments(instance: AnyInstance) -> np.ndarray:
    """Return the row (job, operation, machine, duration) of each operation."""
    jobs, machines = map(int, get_size(jax.device_get(instance)))
    columns = *np.indices(instance.machine.shape), instance.machine, instance.duration
    return np.stack(columns, -1)[:jobs, :machines].reshape(-1, 4)


def make_timetable(schedule: Schedule) -> output.Timetable:
    """Convert `schedule` to the host-side table that is rendered and written to files."""
    schedule, next_operations, legal, bound = jax.device_get(
        (schedule, *_inspect_schedule(schedule))
    )
    indices = np.indices(schedule.start.shape)
    dispatched = np.stack(
        [*indices, schedule.instance.machine, schedule.start, schedule.instance.duration], -1
    )
    candidates = np.stack(
        [
            indices[0, :, 0],
            schedule.progress,
            next_operations.machine,
            next_operations.start,
            next_operations.duration,
        ],
        -1,
    )
    _, machines = get_size(schedule.instance)
    return output.Timetable(
        dispatched[schedule.start >= 0],
        candidates[legal],
        int(machines),
        int(bound),
        schedule.instance.constraints,
    )


@jax.jit
def _inspect_schedule(schedule: Schedule) -> tuple[Operations, Array, Array]:
    return (
        get_next_operations(schedule),
        find_legal_jobs(schedule),
        compute_lower_bounds(schedule).makespan,
    )


def compute_lower_bound_potential(schedule: Schedule) -> Array:
    """Return the negative of a lower bound on the final makespan of `schedule`."""
    return -compute_lower_bounds(schedule).makespan.astype(jnp.float32)


def _make_time_step(schedule: Schedule, illegal: Array) -> rlx.TimeStep:
    legal, done = find_legal_jobs(schedule), ~schedule.unfinished.any()
    reward = jnp.where(done, -schedule.makespan, 0).astype(jnp.float32)
    return rlx.TimeStep(
        build_observation(schedule, legal), legal, reward, done, info={"illegal": illegal}
    )


def job_shop(
    instance: str | Path | AnyInstance | Mapping[str, ArrayLike] | None = None,
    jobs: int | None = None,
    machines: int | None = None,
    strict_instance: bool = True,
) -> JobShop:
    """Create the job-shop environment.

    Args:
        instance: A file path, an `Instance`, or a dict with the arrays `machine` and `duration`,
            each [jobs, machines], and optionally `release`, `fixed_start`, `downtime` and `now`.
            If None, each episode samples a random instance.
        jobs: The number of jobs in a random instance. Defaults to 15.
        machines: The number of machines in a random instance. Defaults to 15.
        strict_instance: Whether to apply a table's time constraints and reject unsupported data,
            such as due dates. If False, every constraint in a file is logged and ignored.

    Returns:
        The environment.
    """
    if instance is None:
        size = 15 if jobs is None else jobs, 15 if machines is None else machines
        check_size(*size)
        return JobShop(*size)
    if isinstance(instance, str | Path):
        shop, source = read_instance(instance, strict_instance), instance
    else:
        shop, source = from_arrays(instance), "the instance"
    if jobs is not None or machines is not None:
        # Not an error: a run trained on random instances may later be evaluated on a file.
        logging.getLogger("rlx").warning(
            "%s determines the size, so jobs and machines are ignored; "
            "set instance=None to sample random instances",
            source,
        )
    jobs, machines = shop.machine.shape
    return JobShop(jobs, machines, shop)
