"""Device-dependent code, behind one interface. This module selects the implementation."""

import os
from contextlib import AbstractContextManager

import jax

from rlx.backend.accelerator import AcceleratorBackend
from rlx.backend.cpu import CpuBackend
from rlx.backend.interface import Backend, CompressedInputs
from rlx.errors import make_name_error

__all__ = [
    "Backend",
    "CompressedInputs",
    "enable_layer_kernels",
    "get_backend",
    "get_layer_backend",
    "use_backend",
]

_BACKENDS = {"cpu": CpuBackend(), "accelerator": AcceleratorBackend()}
_PORTABLE = Backend()

# User contexts are part of the key of JAX's caches, so each value gets its own trace.
_selected = jax.make_user_context(None)
_layer_kernels_enabled = jax.make_user_context(False)


def get_backend() -> Backend:
    """Return the back end from `use_backend`, else from RLX_BACKEND, else for JAX's platform."""
    if _selected.value is not None:
        return _selected.value
    default = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    return _find_backend(os.environ.get("RLX_BACKEND") or default)


def use_backend(backend: Backend | str) -> AbstractContextManager[None]:
    """Return a context that selects `backend` in this thread, on any device.

    Args:
        backend: "cpu", "accelerator", or an instance of `Backend`.
    """
    return _selected(backend if isinstance(backend, Backend) else _find_backend(backend))


def enable_layer_kernels() -> AbstractContextManager[None]:
    """Return a context in which network layers use the back end's kernels.

    Only the trainer and the evaluator enter it. Elsewhere a network is plain JAX, which can be
    exported, converted to ONNX and differentiated in any mode.
    """
    return _layer_kernels_enabled(True)


def get_layer_backend() -> Backend:
    """Return the back end for a network layer: see `enable_layer_kernels`."""
    return get_backend() if _layer_kernels_enabled.value else _PORTABLE


def _find_backend(name: str) -> Backend:
    if name not in _BACKENDS:
        raise make_name_error("back end", name, _BACKENDS)
    return _BACKENDS[name]
