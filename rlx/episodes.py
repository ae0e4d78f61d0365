"""Starting and stepping one episode, for training, evaluation, the checker and the audit.

An environment may return Python numbers, or an integer at reset where a step returns a float.
These functions give each leaf one dtype, because loops require it and a change would recompile.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from rlx.env import Env, TimeStep
from rlx.spaces import Decision
from rlx.trees import cast_like
from rlx.types import Action, Mask, Observation, State

DEAD_END = "dead end (a non-terminal state whose mask allows no action, or is not 0 or 1)"
DEAD_END_HINT = (
    "if a dead end violates a constraint of the problem, return TimeStep(infeasible=True) from the "
    "step that leads to it or from it (see docs/constraints.md)"
)

MIN_PENALTY, MAX_PENALTY = 4.0, 12.0
"""The penalties for the latest and the earliest infeasible step, in `Policy.reward_scale` units."""


class EnvState(NamedTuple):
    """The state of an episode, with the fields of its last `TimeStep` that the next step needs."""

    state: State
    obs: Observation
    mask: Mask
    player: Array
    critic_obs: Observation = None

    @classmethod
    def from_timestep(cls, state: State, ts: TimeStep) -> "EnvState":
        """Convert the result of `Env.reset` or `Env.step` to arrays."""
        return jax.tree.map(jnp.asarray, cls(state, ts.obs, ts.mask, ts.player, ts.critic_obs))


def start_episode(env: Env, key: Array) -> EnvState:
    """Call `env.reset`, and cast the result to the dtypes that later steps will have."""
    current = EnvState.from_timestep(*env.reset(key))
    # A float may take several steps to propagate through a state that starts as Python integers.
    for _ in jax.tree.leaves(current):
        dtypes = [leaf.dtype for leaf in jax.tree.leaves(current)]
        following = jax.eval_shape(_take_random_step, env, key, current)[0]
        current = cast_like(current, jax.tree.map(_promote_dtype, current, following))
        if dtypes == [leaf.dtype for leaf in jax.tree.leaves(current)]:
            break
    return current


def has_hard_constraints(env: Env, start: EnvState | None = None) -> bool:
    """Return whether `env.step` sets `infeasible`. A `start` state saves tracing a reset."""
    key = jax.eval_shape(jax.random.key, 0)
    start = start or jax.eval_shape(start_episode, env, key)
    return jax.eval_shape(_take_random_step, env, key, start)[1] is not None


def restart_episode(env: Env, key: Array, final: EnvState) -> EnvState:
    """Return the initial state of the episode that follows the state `final`."""
    return cast_like(EnvState.from_timestep(*env.restart(key, final.state)), final)


def step_episode(
    env: Env, key: Array, current: EnvState, action: Action
) -> tuple[EnvState, TimeStep]:
    """Call `env.step`, and return the next state with a time step whose scalars are arrays."""
    following, ts = _step_env(env, key, current, action)
    return cast_like(following, current), ts


def get_reward_sign(player: Array, other: Array | int) -> Array:
    """Return the factor from a zero-sum reward of `player` to that of `other`: 1 or −1."""
    return jnp.where(player == other, 1.0, -1.0)


def compute_discount(gamma: float | Array, ts: TimeStep, player: Array) -> Array:
    """Return `gamma ** ts.duration`, negated if a zero-sum turn passes from `player`."""
    sign = 1.0 if ts.reward.ndim else get_reward_sign(ts.player, player)
    return sign * jnp.asarray(gamma, jnp.float32) ** ts.duration


def get_illegal_flag(ts: TimeStep) -> Array | None:
    """Return `ts.info["illegal"]` as a boolean array, or None if the environment omits it."""
    return jnp.asarray(ts.info["illegal"], bool) if "illegal" in ts.info else None


def is_undeclared_dead_end(decision: Decision, infeasible: Array | None) -> Array:
    """Return whether `decision` [...] had an empty mask, and its step was not `infeasible`."""
    return decision.dead_end if infeasible is None else decision.dead_end & ~infeasible


def is_illegal(decision: Decision, illegal_flag: Array | None) -> Array:
    """Return whether the mask or the environment's `illegal_flag` rejects each decision, [...]."""
    return decision.illegal if illegal_flag is None else decision.illegal | illegal_flag


def get_reward_shapes(num_players: int) -> list[tuple[int, ...]]:
    """Return the valid shapes of a reward. A scalar is valid for at most two players."""
    return [()] * (num_players <= 2) + [(num_players,)] * (num_players > 1)


def require_potential_shape(
    potential: Array | Mapping[str, Array], reward: Array, num_players: int
) -> None:
    """Raise ValueError unless each term of `potential` defines a value for every player."""
    shapes = [reward.shape] if reward.shape else get_reward_shapes(num_players)
    for term in potential.values() if isinstance(potential, Mapping) else [potential]:
        if (shape := getattr(term, "shape", None)) not in shapes:
            raise ValueError(f"a potential must give {describe_shapes(shapes)}, not shape {shape}")


def describe_shapes(shapes: list[tuple[int, ...]]) -> str:
    """Format the valid `shapes` of a reward or a potential for an error message."""
    return " or ".join(
        f"one number for each of {x[0]} players" if x else "a scalar" for x in shapes
    )


@jax.jit  # so that its trace is cached
def _take_random_step(env: Env, key: Array, current: EnvState) -> tuple[EnvState, Array | None]:
    action = env.action_space.to_action(env.action_space.sample(key, current.mask).choices)
    following, ts = _step_env(env, key, current, action)
    return following, ts.infeasible


def _step_env(env: Env, key: Array, current: EnvState, action: Action) -> tuple[EnvState, TimeStep]:
    state, ts = env.step(key, current.state, action)
    ts = ts.replace(
        reward=_convert_reward(ts.reward, env),
        terminated=_convert_scalar("terminated", ts.terminated, bool),
        truncated=_convert_scalar("truncated", ts.truncated, bool),
        player=_convert_scalar("player", ts.player, jnp.int32),
        duration=_convert_scalar("duration", ts.duration, jnp.float32),
    )
    if ts.infeasible is not None:
        if env.num_players > 1:
            raise ValueError(
                f"ts.infeasible needs one player, but num_players is {env.num_players}: in a game, "
                "terminate the episode with the rewards of a loss"
            )
        infeasible = _convert_scalar("infeasible", ts.infeasible, bool)
        ts = ts.replace(infeasible=infeasible, terminated=ts.terminated | infeasible)
    if (ts.critic_obs is None) != (current.critic_obs is None):
        raise ValueError("ts.critic_obs must be set by both reset and step, or by neither")
    return EnvState.from_timestep(state, ts), ts


def _convert_reward(value: ArrayLike, env: Env) -> Array:
    reward, shapes = jnp.asarray(value).astype(jnp.float32), get_reward_shapes(env.num_players)
    if env.is_cooperative is True and env.num_players > 1 and reward.shape == ():
        raise ValueError(
            f"ts.reward must have shape ({env.num_players},) if is_cooperative is True, "
            "because a scalar reward is zero-sum"
        )
    if reward.shape not in shapes:
        raise ValueError(
            f"ts.reward must be {describe_shapes(shapes)}, but has shape {reward.shape}"
        )
    return reward


def _convert_scalar(name: str, value: ArrayLike, dtype: DTypeLike) -> Array:
    if jnp.shape(value) != ():
        raise ValueError(f"ts.{name} must be a scalar, but has shape {jnp.shape(value)}")
    return jnp.asarray(value).astype(dtype)


def _promote_dtype(x: Array, following: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Return the type of `following`, unless that would truncate the float `x` to an integer."""
    is_float, stays_float = (jnp.issubdtype(y.dtype, jnp.floating) for y in (x, following))
    dtype = x.dtype if is_float and not stays_float else following.dtype
    return jax.ShapeDtypeStruct(following.shape, dtype)
