"""A static estimate of the cost of a traced function. It is accurate to an order of magnitude."""

import math
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

_WHILE_TRIP_COUNT = 32  # assumed, because it is unknown at trace time
_PRODUCTS_PER_OPERATION = 8  # multiply-adds of a matrix product that cost one elementwise operation

# Elementwise operations per element, by primitive. The default is 1.
_OPERATIONS_PER_ELEMENT = {
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim", "random_wrap", "random_unwrap"), 0),
    **dict.fromkeys(("exp", "log", "log1p", "tanh", "logistic", "erf", "erf_inv", "rem"), 8),
    **dict.fromkeys(("gather", "scatter", "scatter-add", "cumsum", "argmax", "argmin"), 8),
    **dict.fromkeys(("random_bits", "random_split", "random_fold_in", "sin", "cos", "pow"), 32),
    **dict.fromkeys(("sort", "top_k", "lu", "qr", "cholesky", "eigh", "svd", "fft"), 128),
}
_INDEXED_READS = ("gather", "slice", "dynamic_slice")


class Cost(NamedTuple):
    """The cost of a function, apart from the device that runs it."""

    equation_count: int = 0  # executed, so the body of a loop counts once per iteration
    operation_count: int = 0  # elementwise operations
    matmul_operation_count: int = 0  # those of them that stand for matrix products


def estimate_cost(jaxpr: Jaxpr) -> Cost:
    """Return the cost of evaluating `jaxpr` once, without its dead code and its constants.

    Every branch of a conditional counts.
    """
    live, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return _estimate_body_cost(live)


def get_used_arguments(jaxpr: Jaxpr) -> list[bool]:
    """Return for each argument of `jaxpr` whether a result may depend on it."""
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def _estimate_body_cost(jaxpr: Jaxpr) -> Cost:
    varying, costs = set(jaxpr.invars), []
    for equation in jaxpr.eqns:
        if any(isinstance(x, Var) and x in varying for x in equation.invars):
            varying.update(equation.outvars)
            costs.append(_estimate_equation_cost(equation))
    return _sum_costs(costs)


def _sum_costs(costs: list[Cost], repeat_count: int = 1) -> Cost:
    return Cost(*(repeat_count * sum(counts) for counts in zip(*costs, strict=True)))


def _estimate_equation_cost(equation: JaxprEqn) -> Cost:
    name, params = equation.primitive.name, equation.params
    bodies = list(jaxprs_in_params(params))
    if bodies and not name.startswith(("scatter", "reduce")):  # those combine two scalars
        trip_count = _WHILE_TRIP_COUNT if name == "while" else params.get("length", 1)
        return _sum_costs(list(map(_estimate_body_cost, bodies)), trip_count)
    input_sizes, output_sizes = (
        [getattr(variable.aval, "size", 0) for variable in variables]
        for variables in (equation.invars, equation.outvars)
    )
    if name in ("dot_general", "conv_general_dilated"):
        # For [M, K] times [K, N], the product of the three sizes is (M K N)².
        product_count = math.isqrt(math.prod(input_sizes + output_sizes))
        operation_count = product_count // _PRODUCTS_PER_OPERATION
        return Cost(1, operation_count, operation_count)
    if name.startswith(("scatter", "dynamic_update_slice")):
        sizes = input_sizes[1:]  # the first operand is updated in place
    else:
        sizes = output_sizes if name in _INDEXED_READS else input_sizes + output_sizes
    return Cost(1, max(sizes, default=0) * _OPERATIONS_PER_ELEMENT.get(name, 1))
