"""Preventing deadlocks of XLA's CPU thread pool. They depend on the device, not on the back end.

Older jaxlibs split a batch of matrices into tasks for the pool and wait for them, often from a
thread of that pool. Once every thread waits, no task can run. A single matrix, or a batch with
little work, is never split, so larger batches are compiled as loops over such chunks. The results
are the same. A multithreaded FFT deadlocks in the same way.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.stages import Lowered

from rlx.backend.jax_internals import CPU_LOWERINGS, LINALG_PRIMITIVES
from rlx.backend.lowerings import LoweringOverride

_FIXED_IN = (0, 11, 2)
_MIN_SPLIT_OPERATIONS = 200_000  # kMinWorkPerTask in jaxlib/cpu/lapack_kernels.cc
_OPERATIONS_PER_CUBE = 100  # for each n³, which exceeds jaxlib's estimate for any routine


def get_fft_compiler_options(lowered: Lowered) -> dict[str, Any]:
    """Return the XLA options that keep an FFT in `lowered` on one CPU thread."""
    is_affected = jax.default_backend() == "cpu" and "stablehlo.fft" in lowered.as_text()
    return {"xla_cpu_multi_thread_eigen": False} if is_affected else {}


def _get_lapack_rules() -> dict[Any, Any]:
    """Return the chunked lowering of each LAPACK routine, if this version of JAX needs it."""
    affected = LINALG_PRIMITIVES if jax.__version_info__ < _FIXED_IN else []
    return {
        primitive: partial(_lower_in_chunks, primitive, CPU_LOWERINGS[primitive].rule)
        for primitive in affected
        if primitive in CPU_LOWERINGS
    }


avoid_lapack_deadlock = LoweringOverride(_get_lapack_rules).apply


def _lower_in_chunks(
    primitive: Primitive,
    original_rule: Callable[..., Any],
    context: mlir.LoweringRuleContext,
    *operands: object,
    **params: object,
) -> Any:
    avals: Sequence[Any] = context.avals_in  # ShapedArrays
    shapes = [aval.shape for aval in avals]
    batch_shape = max(shapes, key=len)[:-2]
    # A loop cannot run over an axis that is symbolic, as in an export, or explicitly sharded.
    if all(isinstance(size, int) for shape in shapes for size in shape) and not any(
        any(aval.sharding.spec) for aval in avals
    ):
        side = max(1, *(size for shape in shapes for size in shape[len(batch_shape) :]))
        max_batch_size = max(1, _MIN_SPLIT_OPERATIONS // (_OPERATIONS_PER_CUBE * side**3))
        if math.prod(batch_shape) > max_batch_size:
            row_count = max_batch_size // math.prod(batch_shape[1:]) or None

            def map_chunks(*arrays: jax.Array) -> Any:
                return jax.lax.map(
                    lambda xs: primitive.bind(*xs, **params), arrays, batch_size=row_count
                )

            return mlir.lower_fun(map_chunks, primitive.multiple_results)(context, *operands)
    return original_rule(context, *operands, **params)
