"""The time limit of a search."""

import time

# Of the limit, for the final run. A slow network often gains more than any other setting.
_MAX_RUN_FRACTION = 0.7


class Budget:
    """A limit of `seconds`, counted from `start_time` on the monotonic clock."""

    def __init__(self, seconds: float, start_time: float) -> None:
        self.seconds, self._start_time = seconds, start_time

    @property
    def elapsed(self) -> float:
        """The seconds used so far."""
        return time.monotonic() - self._start_time

    @property
    def max_run_seconds(self) -> float:
        """The maximum time to reserve for the final run."""
        return _MAX_RUN_FRACTION * self.seconds

    def get_search_seconds(self, run_seconds: float) -> float:
        """Return the total time for trials, if the final run takes `run_seconds`."""
        return self.seconds - min(run_seconds, self.max_run_seconds)

    def get_remaining_seconds(self, run_seconds: float) -> float:
        """Return the time that is left for trials, if the final run takes `run_seconds`."""
        return self.get_search_seconds(run_seconds) - self.elapsed
