"""Calling Python from compiled code, once per batch."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from rlx.backend import get_backend

_last_error: list[Exception] = []


def unwrap_callback_error(error: Exception) -> Exception:
    """Return the exception raised inside `call_host` if JAX reports it as `error`, else `error`."""
    for cause in _last_error:
        description = f"{type(cause).__name__}: {cause}".strip(": ")
        if "callback" in str(error) and description in str(error):
            return cause
    return error


def call_host(
    function: Callable[[np.ndarray, list[np.ndarray]], None],
    shapes: Sequence[jax.ShapeDtypeStruct],
    request: jax.Array,
) -> list[jax.Array]:
    """Call `function(requests, results)` on the host, and return the results.

    `request` is a vector. All enclosing `vmap` axes are flattened into one, so `function` receives
    `requests` [B, size], and writes into one zeroed array [B, *shape] for each of `shapes`.
    """

    def compute_results(requests: np.ndarray) -> list[np.ndarray]:
        # Use separate arrays: after Ctrl-C, `function` may still run when XLA frees its buffers.
        rows = np.asarray(requests).copy().reshape(-1, requests.shape[-1])
        results = [np.zeros((len(rows), *x.shape), x.dtype) for x in shapes]
        try:
            function(rows, results)
        except Exception as error:
            _last_error[:] = [error]
            raise
        return [array.reshape(requests.shape[:-1] + array.shape[1:]) for array in results]

    return get_backend().call_host(compute_results, shapes, request)
