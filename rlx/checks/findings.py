"""The result types of the environment checker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rlx.errors import find_user_frame

Category = Literal[
    "error",
    "jit",
    "vmap",
    "shape",
    "dtype",
    "mask form",
    "dead end",
    "mask lag",
    "illegal action",
    "endless episode",
    "non-finite",
    "potential",
    "player",
]
Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """The first occurrence of a problem of category `kind`. Step 0 is the reset."""

    kind: Category
    seed: int
    step: int
    message: str

    def __str__(self) -> str:
        return f"{self.kind} (seed {self.seed}, step {self.step}): {self.message}"


@dataclass(frozen=True)
class Report:
    """The result of `rlx.check`.

    Attributes:
        errors: The problems that must be fixed before training.
        warnings: Suspicious behavior that a valid environment can also have.
        returns: The return of each episode that ended under random legal play.
        lengths: The number of steps of each of those episodes.
        mask_source: The origin of the action mask, or None if the environment has no mask.
        advice: A hint that names a built-in network which suits the shapes better than the
            preset's, or None.
        feasible_rate: The fraction of the episodes that were feasible, or None if the environment
            has no hard constraints.
    """

    errors: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    returns: tuple[float, ...] = ()
    lengths: tuple[int, ...] = ()
    mask_source: str | None = None
    advice: str | None = None
    feasible_rate: float | None = None


class CheckError(AssertionError):
    """The exception that `rlx.check` raises. `report.errors` lists the errors."""

    def __init__(self, report: Report) -> None:
        super().__init__("\n".join(map(str, report.errors)))
        self.report = report


def format_exception(error: Exception) -> str:
    """Return `error` as one line, with the innermost source location in the user's code."""
    frame = find_user_frame(error)
    location = f" ({Path(frame.filename).name}, line {frame.lineno})" if frame else ""
    summary = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {summary}{location}"
