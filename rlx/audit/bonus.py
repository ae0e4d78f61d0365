"""Validation of the `bonus` and `gamma` arguments of the audits."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from rlx.env import Env
from rlx.ppo import Settings
from rlx.types import Action, State


def resolve_gamma(env: Env, gamma: float | None) -> float:
    """Return `gamma`, or the discount of `env.preset` if it is None."""
    gamma = env.preset.get("gamma", Settings.gamma) if gamma is None else gamma
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be between 0 and 1, not {gamma}")
    return float(gamma)


def wrap_bonus(env: Env, bonus: Callable[..., Array]) -> Callable[..., Array]:
    """Return `bonus` as a function of `(state, action, next_state, gamma, terminated)`."""
    try:
        signature = inspect.signature(bonus)
        keywords = {"env", "gamma", "terminated"} & set(signature.parameters)
        signature.bind("state", "action", "next_state", **dict.fromkeys(keywords))
    except TypeError as error:
        raise ValueError(f"bonus must take (state, action, next_state): {error}") from None

    def compute_bonus(
        state: State, action: Action, next_state: State, gamma: Array, terminated: Array
    ) -> Array:
        available = {"env": env, "gamma": gamma, "terminated": terminated}
        try:
            value = bonus(state, action, next_state, **{name: available[name] for name in keywords})
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            reason = str(error).splitlines()[0]
            message = f"bonus must use jax.numpy, with jnp.where instead of if: {reason}"
            raise ValueError(message).with_traceback(error.__traceback__) from None
        if not jnp.isscalar(value):
            raise ValueError(f"bonus must return a scalar, not {jax.tree.map(jnp.shape, value)}")
        return jnp.asarray(value).astype(jnp.float32)

    return compute_bonus
