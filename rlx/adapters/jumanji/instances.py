"""Validation of the `instance` argument of jumanji's TSP, CVRP and Knapsack."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jumanji import Environment

from rlx.adapters.npz import read_npz
from rlx.errors import make_name_error
from rlx.types import PyTree

Arrays = dict[str, np.ndarray]

_RANGE_TOLERANCE = 1e-6  # for the rounding error of rescaled values


def load_instance(env: Environment, source: object, strict: bool) -> dict[str, Any]:
    """Return the arrays of `source`, a dict or a .npz file, in the dtypes of `env`'s state.

    Raise ValueError for a value that the cast would change, that `env` would ignore, or that is
    outside the range of its generator. Unless `strict`, only log such a value.
    """
    if type(env).__name__ not in _PROBLEMS:
        raise ValueError(
            f"{type(env).__name__} has no argument instance: only {', '.join(_PROBLEMS)} accept it"
        )
    if isinstance(source, Mapping):
        return _convert_fields(env, source, strict)
    if not (isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npz"):
        actual = source if isinstance(source, str | os.PathLike) else type(source).__name__
        raise ValueError(f"instance must be a dict of arrays or a .npz file, not {actual}")
    arrays = read_npz(Path(source).expanduser())
    try:
        return _convert_fields(env, arrays, strict)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def _convert_fields(env: Environment, fields: Mapping[str, Any], strict: bool) -> dict[str, Any]:
    problem, state = _PROBLEMS[type(env).__name__], _get_state_shapes(env)
    accepted = problem.fields if strict else state.keys()
    arrays = {}
    for name, value in fields.items():
        if name not in accepted:
            raise make_name_error(f"field of a {type(env).__name__} instance", str(name), accepted)
        arrays[name] = _convert_array(name, value)
        _check_shape(name, arrays[name].shape, state[name].shape, problem.size_argument)
    # The values of a traced array are unknown until the program runs.
    concrete = {name: x for name, x in arrays.items() if isinstance(x, np.ndarray)}
    try:
        for name, array in concrete.items():
            _check_representable(name, array, state[name].dtype)
        problem.check_values(env, concrete)
    except ValueError as error:
        if strict:
            raise
        logging.getLogger("rlx").warning("strict_instance=False overrides this error: %s", error)
    return {name: array.astype(state[name].dtype) for name, array in arrays.items()}


@lru_cache(maxsize=16)
def _get_state_shapes(env: Environment) -> Any:
    return jax.eval_shape(env.generator, jax.random.PRNGKey(0))


def _convert_array(name: str, value: PyTree) -> Any:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} must be an array, but its rows differ in length") from None
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise ValueError(f"{name} must contain real numbers, but has dtype {array.dtype}")
    return array


def _check_shape(
    name: str, shape: tuple[int, ...], expected: tuple[int, ...], size_argument: str
) -> None:
    if shape == expected:
        return
    hint = ""
    if shape[1:] == expected:
        hint = ": pass a set of instances to --instances or --validation-instances"
    elif len(shape) == len(expected) and shape[1:] == expected[1:]:
        hint = f": set its size with the environment argument {size_argument}"
    raise ValueError(f"{name} has shape {shape}, but the environment's has {expected}{hint}")


def _check_entries(name: str, array: np.ndarray, valid: np.ndarray, requirement: str) -> None:
    """Raise ValueError, with its index and value, for the first entry that is not `valid`."""
    if not valid.all():
        index = np.unravel_index(valid.argmin(), array.shape)
        subscript = str(list(map(int, index))) if index else ""
        raise ValueError(f"{name}{subscript} is {array[index]!s}, but must be {requirement}")


def _check_representable(name: str, array: np.ndarray, dtype: np.dtype) -> None:
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    limit = float((jnp.iinfo if is_integer else jnp.finfo)(dtype).max)
    numbers = array.astype(np.float64)
    _check_entries(name, array, abs(numbers) <= limit, f"finite and within the range of {dtype}")
    if is_integer:
        _check_entries(name, array, numbers % 1 == 0, "an integer: use a smaller unit")


def _check_unit_range(env: Environment, name: str, arrays: Arrays, conversion: str) -> None:
    """Raise ValueError if `arrays[name]` exceeds [0, 1], the range of jumanji's generators."""
    if name not in arrays or not type(env.generator).__module__.startswith("jumanji."):
        return
    low, high = arrays[name].min(), arrays[name].max()
    if low < -_RANGE_TOLERANCE or high > 1 + _RANGE_TOLERANCE:
        raise ValueError(
            f"{name} range from {low:g} to {high:g}, but {type(env).__name__} generates them in "
            f"the range [0, 1]: {conversion}, or set strict_instance=False to keep their units"
        )


def _check_coordinates(env: Environment, arrays: Arrays) -> None:
    conversion = "rescale them as (x - x.min(0)) / np.ptp(x, axis=0).max()"
    _check_unit_range(env, "coordinates", arrays, conversion)


def _check_cvrp(env: Environment, arrays: Arrays) -> None:
    _check_coordinates(env, arrays)
    limit = f"max_capacity={env.max_capacity}"
    if (capacity := arrays.get("capacity")) is not None:
        # The depot refills the vehicle to `max_capacity`, regardless of the initial capacity.
        requirement = f"equal to {limit}: set the environment argument max_capacity"
        _check_entries("capacity", capacity, capacity == env.max_capacity, requirement)
    if (demands := arrays.get("demands")) is not None:
        _check_entries("demands", demands[:1], demands[:1] == 0, "0, because node 0 is the depot")
        in_range = (demands >= 0) & (demands <= env.max_capacity)
        _check_entries("demands", demands, in_range, f"from 0 to {limit}")


def _check_knapsack(env: Environment, arrays: Arrays) -> None:
    _check_unit_range(env, "weights", arrays, "divide them and total_budget by the same number")
    _check_unit_range(env, "values", arrays, "divide them by their maximum")
    budget = arrays.get("remaining_budget", env.total_budget)
    min_weight = arrays["weights"].min() if "weights" in arrays else 0
    if np.float32(min_weight) > np.float32(budget):
        name = "remaining_budget" if "remaining_budget" in arrays else "total_budget"
        raise ValueError(f"no item fits: all weights exceed {name}={float(budget):g}")


class _Problem(NamedTuple):
    """A problem whose initial state derives nothing from `fields`, so they can be replaced."""

    fields: tuple[str, ...]
    size_argument: str
    check_values: Callable[[Environment, Arrays], None]


_PROBLEMS = {
    "TSP": _Problem(("coordinates",), "num_cities", _check_coordinates),
    "CVRP": _Problem(
        ("coordinates", "demands", "capacity"), "num_nodes, which excludes the depot", _check_cvrp
    ),
    "Knapsack": _Problem(("weights", "values", "remaining_budget"), "num_items", _check_knapsack),
}
