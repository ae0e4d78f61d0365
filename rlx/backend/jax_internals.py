"""Every import of a private JAX module. Check this file when raising the upper bound on jax."""

from jax._src.distributed import global_state
from jax._src.interpreters import mlir
from jax._src.interpreters.batching import BatchTracer
from jax._src.lax import linalg
from jax.extend.core import Primitive

# The CPU's lowering rules by primitive. Each entry has the attribute `rule`.
CPU_LOWERINGS = mlir._platform_specific_lowerings["cpu"]

LINALG_PRIMITIVES = [x for x in vars(linalg).values() if isinstance(x, Primitive)]


def is_vmapped(x: object) -> bool:
    """Return whether the innermost transformation that traces `x` is `jax.vmap`."""
    return isinstance(x, BatchTracer)


def get_launcher_process_id() -> int:
    """Return the `process_id` that was passed to `jax.distributed.initialize`."""
    return global_state.process_id
