"""Replacing JAX's CPU lowering rules temporarily, so that the host program keeps the originals."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir

from rlx.backend.jax_internals import CPU_LOWERINGS


class LoweringOverride:
    """Rules by primitive, which are registered while any thread is inside `apply`."""

    def __init__(self, get_rules: Callable[[], dict[Primitive, Any]], inline: bool = True) -> None:
        self._get_rules, self._inline, self._lock = get_rules, inline, threading.Lock()
        self._originals: list[dict[Primitive, Any]] = []  # one entry for each open context

    @contextmanager
    def apply(self) -> Iterator[None]:
        """Return a context that registers the rules, and restores the original ones on exit."""
        with self._lock:
            rules = {} if self._originals else self._get_rules()
            self._originals.append({primitive: CPU_LOWERINGS[primitive] for primitive in rules})
            for primitive, rule in rules.items():
                mlir.register_lowering(primitive, rule, "cpu", inline=self._inline)
        try:
            yield
        finally:
            with self._lock:  # the last context to exit gets the first entry
                CPU_LOWERINGS.update(self._originals.pop())
