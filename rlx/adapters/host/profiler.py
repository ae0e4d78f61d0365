"""Measuring whether worker processes would speed up training."""

import collections
import time

totals: collections.defaultdict[str, float] = collections.defaultdict(float)
"""The "seconds" spent on environment steps in this process, and the number of those "steps"."""


class StepProfiler:
    """Compares the time spent on environment steps with the time since its construction."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._start_time, self._start_totals = time.monotonic(), totals.copy()

    def get_worker_hint(self) -> str | None:
        """Return a hint to use workers, at most once, if slow steps take most of the time."""
        elapsed = time.monotonic() - self._start_time
        seconds, steps = (totals[key] - self._start_totals[key] for key in ("seconds", "steps"))
        # A step under 0.2 ms is cheaper than the messages to and from a worker.
        if not self._is_enabled or elapsed < 2 or seconds < max(0.6 * elapsed, 2e-4 * steps):
            return None
        self._is_enabled = False
        return (
            f"the environment takes {1e3 * seconds / steps:.2g} ms per step, which is "
            f"{min(seconds / elapsed, 1):.0%} of the time: --workers N steps it in N processes"
        )
