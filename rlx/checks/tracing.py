"""Static checks of shapes, dtypes and traceability, which run no computation."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from rlx import episodes
from rlx.checks.findings import Category, Finding, format_exception
from rlx.env import Env, Potential, TimeStep
from rlx.spaces import Space
from rlx.types import Action, Mask, PyTree, State

_SCALAR_FIELDS = ("terminated", "truncated", "player", "duration")
_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)

StepResult = tuple[State, TimeStep]


class _FatalError(Exception):
    """An error that prevents further tracing. Its arguments are the category, step and message."""


def _trace_function(
    name: str, step: int, function: Callable[..., Any], *args: PyTree, category: str = "error"
) -> Any:
    """Return the output shapes of `function` with all `args` traced, as in the trainer."""
    try:
        return jax.eval_shape(lambda *args: function(*args), *args)
    except _FatalError:
        raise
    except Exception as error:
        message = f"{name} failed with {format_exception(error)}"
        is_tracer_error = isinstance(error, _TRACER_ERRORS) or "trace" in str(error).lower()
        if category == "error" and is_tracer_error:
            hint = "use jnp.where for branches, and rlx.static for fields that set a shape"
            category, message = (
                "jit",
                f"{name} cannot be jitted ({hint}): {format_exception(error)}",
            )
        raise _FatalError(category, step, message) from None


def _is_numeric(leaf: object) -> bool:
    return (jnp.isscalar(leaf) or hasattr(leaf, "shape")) and not isinstance(leaf, str)


def _trace_method(name: str, step: int, env: Env, *args: PyTree) -> StepResult:
    """Return the output shapes of the method `name` of `env`: reset, step or restart."""

    def call_method(env: Env, *args: PyTree) -> StepResult:
        result = getattr(env, name)(*args)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], TimeStep)):
            raise _FatalError("error", step, f"{name} must return (state, rlx.TimeStep)")
        for path, leaf in _flatten_result(*result, info=result[1].info).items():
            if not _is_numeric(leaf):
                raise _FatalError("jit", step, f"{path} is a {type(leaf).__name__}, not an array")
        return result

    return _trace_function(name, step, call_method, env, jax.random.key(0), *args)


def _get_carry(state: State, ts: TimeStep) -> dict[str, PyTree]:
    """Return the pytrees that the trainer carries from one step to the next."""
    return {"state": state, "obs": ts.obs, "mask": ts.mask, "critic_obs": ts.critic_obs}


def _flatten_result(state: State, ts: TimeStep, **extras: PyTree) -> dict[str, Any]:
    """Return the leaves of the carry and of `extras`, by path."""
    return {
        name + jax.tree_util.keystr(path): leaf
        for name, tree in (_get_carry(state, ts) | extras).items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _find_type_changes(
    before: StepResult, after: StepResult, is_initial: bool
) -> Iterator[tuple[Category, str]]:
    """Yield each difference in structure, shape or dtype. `is_initial` if `before` is a reset."""
    old_leaves, new_leaves = _flatten_result(*before), _flatten_result(*after)
    old_tree, new_tree = (jax.tree.structure(_get_carry(*result)) for result in (before, after))
    if paths := sorted(old_leaves.keys() ^ new_leaves.keys()):
        yield "shape", f"{', '.join(paths)} must be set by both reset and every step, or by neither"
        return
    if old_tree != new_tree:  # type: ignore[operator]
        yield "shape", f"the pytree structure changes from {old_tree} to {new_tree}"
    for path, old in old_leaves.items():
        new = new_leaves[path]
        if old.shape != new.shape:
            yield "shape", f"{path} changes shape from {old.shape} to {new.shape}"
        # A reset may return Python numbers, which the trainer promotes to the dtype of a step.
        elif old.dtype != new.dtype and not (
            is_initial and old.weak_type and jnp.result_type(old, new.dtype) == new.dtype
        ):
            yield "dtype", f"{path} changes dtype from {old.dtype} to {new.dtype}"


def _trace_action(space: Space, step: int, mask: Mask) -> Action:
    def sample_action(mask: Mask) -> Action:
        if space.is_maskable and mask is None:
            raise _FatalError("mask form", step, "ts.mask is None: use all True for no constraint")
        try:
            return space.to_action(space.sample(jax.random.key(0), mask).choices)
        except (ValueError, TypeError) as error:
            is_integer = any(jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(mask))
            hint = "; a mask has True or False for each action, and is not a list of indices"
            raise _FatalError("mask form", step, f"{error}{hint * is_integer}") from None

    return _trace_function("the action space", step, sample_action, mask)


def _find_scalar_errors(env: Env, ts: TimeStep) -> Iterator[tuple[Category, str]]:
    scalars = {f"ts.{name}": getattr(ts, name) for name in _SCALAR_FIELDS}
    if ts.infeasible is not None:
        scalars["ts.infeasible"] = ts.infeasible
    for name in dict.fromkeys((*env.counters, "illegal")):
        if name in ts.info:
            scalars[f"ts.info[{name!r}]"] = ts.info[name]
        elif name in env.counters:
            yield "error", f"the counter {name!r} is not in ts.info"
    shapes = episodes.get_reward_shapes(env.num_players)
    if (shape := getattr(ts.reward, "shape", ts.reward)) not in shapes:
        yield "shape", f"ts.reward must be {episodes.describe_shapes(shapes)}, not {shape}"
    for name, value in scalars.items():
        if getattr(value, "shape", None) != ():
            yield "shape", f"{name} must be a scalar, not {getattr(value, 'shape', value)}"


def _check_fields(env: Env) -> None:
    """Raise `_FatalError` if a leaf of `env` is not numeric, or `action_space` is not a space."""
    for path, leaf in jax.tree.leaves_with_path(env):
        if not _is_numeric(leaf):
            name = jax.tree_util.keystr(path).lstrip(".")
            message = f"the field {name} is not a number: declare it with rlx.static"
            raise _FatalError("jit", 0, message)

    def check_space(env: Env) -> None:
        if not isinstance(env.action_space, Space):
            message = "action_space must be a property that returns a space of rlx.spaces"
            raise _FatalError("error", 0, message)

    _trace_function("action_space", 0, check_space, env)


def _trace_env(
    env: Env, potentials: Mapping[str, Potential]
) -> Iterator[tuple[Category, int, str]]:
    """Yield the category, step and message of each error, or raise `_FatalError`."""
    _check_fields(env)
    result = _trace_method("reset", 0, env)
    for step in (1, 2):
        action = _trace_action(env.action_space, step - 1, result[1].mask)
        previous, result = result, _trace_method("step", step, env, result[0], action)
        errors = [
            *_find_type_changes(previous, result, step == 1),
            *_find_scalar_errors(env, result[1]),
        ]
        yield from ((category, step, message) for category, message in errors)
        if errors:
            return
    state, ts = result
    if type(env).restart is not Env.restart:
        changes = _find_type_changes(_trace_method("restart", 0, env, state), result, True)
        yield from ((category, 0, f"on restart, {message}") for category, message in changes)
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), (jax.random.key(0), state, action)
    )
    _trace_function("reset under vmap", 0, jax.vmap(env.reset), batch[0], category="vmap")
    _trace_function("step under vmap", 1, jax.vmap(env.step), *batch, category="vmap")
    for name, potential in potentials.items():
        value = _trace_function(f"the potential {name}", 0, potential, state)
        try:
            episodes.require_potential_shape(value, ts.reward, env.num_players)
        except ValueError as error:
            yield "potential", 0, f"{name}: {error}"


def find_tracing_errors(env: Env, potentials: Mapping[str, Potential], seed: int) -> list[Finding]:
    """Trace the reset, two steps and `potentials`. The errors are labeled with `seed`."""
    errors: list[tuple[Any, ...]] = []
    try:
        errors += _trace_env(env, potentials)
    except _FatalError as error:
        errors.append(error.args)
    return [Finding(category, seed, step, message) for category, step, message in errors]
