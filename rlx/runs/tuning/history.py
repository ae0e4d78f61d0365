"""The trials of a search, which are saved after each round so that a killed search can continue."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from rlx.runs.config.schema import from_toml_value
from rlx.runs.storage.files import open_atomic
from rlx.runs.storage.run_directory import HISTORY_FILE
from rlx.runs.tuning.space import Point

Stage = Literal["networks", "settings", "confirmation"]


class Candidate(NamedTuple):
    """Changes to the starting config: a `variant`, which selects a program, and its `numbers`."""

    variant: Point
    numbers: Point

    @property
    def point(self) -> Point:
        """All changes."""
        return self.variant | self.numbers


START = Candidate({}, {})
"""The starting settings."""


class Score(NamedTuple):
    """A policy's mean return or margin, and its result of `compute_violation`."""

    value: float
    violation: float = 0.0

    @property
    def sort_key(self) -> tuple[float, float]:
        """A key that is higher for a lower violation, and then for a higher value."""
        return -self.violation, self.value


NO_SCORE = Score(-math.inf, math.inf)
"""The score of a trial that was pruned or has failed."""


@dataclass(frozen=True)
class TrialRecord:
    """One training of a candidate with one seed.

    Attributes:
        stage: The stage of the search.
        round: The index of the group of trials that were started together.
        candidate: Its settings.
        seed: Its seed.
        steps: The length of its schedules. A pruned trial stopped before their end.
        status: Whether it reached `steps`, was stopped for a low return, or had an error.
        score: The score of its final policy, if it is complete.
        seconds: The time since the start of the search at which it ended.
        violation: The constraint violation of its final policy, which is 0 without constraints.
    """

    stage: Stage
    round: int
    candidate: Candidate
    seed: int
    steps: int
    status: Literal["complete", "pruned", "failed"]
    score: float | None
    seconds: float
    violation: float = 0.0

    @property
    def result(self) -> Score:
        """The score with the violation."""
        return NO_SCORE if self.score is None else Score(self.score, self.violation)

    @property
    def sort_key(self) -> tuple[float, float]:
        """A key that is higher for a better trial."""
        return self.result.sort_key


@dataclass
class History:
    """The stored state of a search.

    Attributes:
        arguments: The arguments that define the search, which must not change when it continues.
        records: All finished trials, in order.
        tried_changes: The names of the changes to the variant that were tried or rejected.
        evaluation_repeats: The number of batches of episodes in a score, once it is chosen.
    """

    arguments: dict[str, Any]
    records: list[TrialRecord] = field(default_factory=list)
    tried_changes: list[str] = field(default_factory=list)
    evaluation_repeats: int | None = None

    @classmethod
    def from_directory(cls, directory: Path) -> "History":
        """Read the history that `write_to` wrote."""
        try:
            fields = json.loads((directory / HISTORY_FILE).read_bytes())
            records = [
                TrialRecord(**x | {"candidate": Candidate(*from_toml_value(x["candidate"]))})
                for x in fields.pop("records")
            ]
            return cls(records=records, **fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                f"{directory / HISTORY_FILE} is corrupt ({error}): delete it to start a new search"
            ) from None

    def write_to(self, directory: Path) -> None:
        """Write this history atomically."""
        with open_atomic(directory / HISTORY_FILE) as file:
            file.write(json.dumps(asdict(self)).encode())

    @property
    def next_round(self) -> int:
        """The index of the next round."""
        return self.records[-1].round + 1 if self.records else 0

    def has_variant(self, variant: Point) -> bool:
        """Return whether `variant` has any trial."""
        return any(x.candidate.variant == variant for x in self.records)

    def select_stage(self, stage: Stage) -> list[TrialRecord]:
        """Return the records of `stage`."""
        return [x for x in self.records if x.stage == stage]

    def select_comparable(self) -> list[TrialRecord]:
        """Return the records before the confirmation that have the newest length."""
        records = [x for x in self.records if x.stage != "confirmation"]
        return [x for x in records if x.steps == records[-1].steps]

    def rank_candidates(self) -> list[Candidate]:
        """Return the candidates of the complete comparable trials, the best first."""
        ranked: list[Candidate] = []
        for record in sorted(self.select_comparable(), key=lambda x: x.sort_key, reverse=True):
            if record.score is not None and record.candidate not in ranked:
                ranked.append(record.candidate)
        return ranked

    def find_best_variant(self) -> Point | None:
        """Return the variant with the best score in its newest round.

        The maximum over all rounds would favor the variant with the most trials.
        """
        newest: dict[str, tuple[int, tuple[float, float], Point]] = {}
        for record in self.select_comparable():
            key = format_key(variant := record.candidate.variant)
            entry = record.round, record.sort_key, variant
            newest[key] = max(newest.get(key, entry), entry, key=lambda x: x[:2])
        return max(newest.values(), key=lambda x: x[1])[2] if newest else None

    def list_confirmation_scores(self, candidate: Candidate) -> list[Score]:
        """Return the score of each confirmation of `candidate`."""
        return [x.result for x in self.select_stage("confirmation") if x.candidate == candidate]

    def average_confirmation_scores(self, candidate: Candidate) -> Score:
        """Return the mean of `list_confirmation_scores`, which must not be empty."""
        return Score(*map(fmean, zip(*self.list_confirmation_scores(candidate), strict=True)))


def format_key(point: Point) -> str:
    """Return a string that is equal for equal points."""
    return json.dumps(point, sort_keys=True)
