"""Priority dispatch rules, the standard baselines for job-shop scheduling."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from rlx_envs.jobshop.instance import AnyInstance
from rlx_envs.jobshop.rules import (
    NEVER,
    Schedule,
    dispatch_operation,
    get_next_operations,
    make_empty_schedule,
)

DISPATCH_RULES: dict[str, Callable[[Schedule], Array]] = {
    "SPT": lambda schedule: -get_next_operations(schedule).duration,
    "MWKR": lambda schedule: schedule.work.sum(1),
    "MOPNR": lambda schedule: -schedule.progress,
}
"""Priority functions that return [jobs]: shortest processing time (SPT), most work remaining
(MWKR) and most operations remaining (MOPNR)."""


@partial(jax.jit, static_argnames="rule")
def follow_rule(instance: AnyInstance, rule: str) -> Schedule:
    """Build the non-delay schedule of a dispatch rule. Ties go to the lowest job index.

    Args:
        instance: The instance to schedule.
        rule: A key of `DISPATCH_RULES`.

    Returns:
        The complete `Schedule`.

    >>> from rlx_envs.jobshop import Instance
    >>> shop = Instance(machine=jnp.array([[0, 1], [0, 1]]), duration=jnp.array([[5, 2], [1, 3]]))
    >>> int(follow_rule(shop, "SPT").makespan), int(follow_rule(shop, "MWKR").makespan)
    (8, 10)
    """

    def dispatch_next(schedule: Schedule) -> Schedule:
        return dispatch_operation(schedule, _select_job(rule, schedule, schedule.unfinished))

    return jax.lax.while_loop(
        lambda x: x.unfinished.any(), dispatch_next, make_empty_schedule(instance)
    )


def _select_job(rule: str, schedule: Schedule, eligible: Array) -> Array:
    """Return the `eligible` job that can start earliest, breaking ties by `rule`."""
    start = jnp.where(eligible, get_next_operations(schedule).start, NEVER)
    return jnp.where(start == start.min(), DISPATCH_RULES[rule](schedule), -NEVER).argmax()


def _act_by_rule(rule: str, key: Array, obs: object, mask: Array, state: Schedule) -> Array:
    return _select_job(rule, state, mask)


HEURISTIC_POLICIES = {rule: partial(_act_by_rule, rule) for rule in DISPATCH_RULES}
"""The rules as policies. Under the mask they build the same schedules in a different order."""
