"""Running rounds of trials: compiling variants, training, pruning, scoring and recording."""

import bisect
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rlx.errors import TrainingError
from rlx.policy.agents import AgentLike
from rlx.runs.config.import_paths import check_no_code_inside
from rlx.runs.config.trials import format_point
from rlx.runs.engine.interrupts import Interrupted, SignalMonitor
from rlx.runs.training.sources import SourceLoader
from rlx.runs.tuning.budget import Budget
from rlx.runs.tuning.history import (
    NO_SCORE,
    Candidate,
    History,
    Score,
    Stage,
    TrialRecord,
    format_key,
)
from rlx.runs.tuning.program import Program, TrialState
from rlx.runs.tuning.sampling import propose_numbers
from rlx.runs.tuning.scoring import Scorer
from rlx.runs.tuning.space import Point, SearchSpace, apply_point, get_value

PRUNING_FRACTION = 1 / 3
"""The fraction of its steps after which the worse half of a round is stopped."""

_SEED_OFFSET = 2**20  # from the seeds of the final run
_SEEDS_PER_ROUND = 2**12
_MAX_INITIAL_FAILURES = 12


class RoundRunner:
    """Runs rounds of trials, and saves `history` in `directory` after each one.

    Attributes:
        root: The program of the variant that the search starts from.
    """

    def __init__(
        self,
        space: SearchSpace,
        history: History,
        directory: Path,
        sources: SourceLoader,
        budget: Budget,
        signals: SignalMonitor,
        print_status: Callable[[str], None],
    ) -> None:
        self._space, self._history, self._directory = space, history, directory
        self._sources, self._budget, self._signals = sources, budget, signals
        self._print_status = print_status
        self._programs: dict[str, Program | None] = {}
        self.root = self._compile_program(space.root)
        self._programs[format_key(space.root)] = self.root
        self._scorer = Scorer(space.start, self.root.ppo)
        self._is_calibrated = False
        self._peers: list[AgentLike] = []

    def get_program(self, variant: Point) -> Program | None:
        """Return the program of `variant`, or None if it cannot train this environment."""
        if (key := format_key(variant)) not in self._programs:
            # A variant may come from the history file, which is part of the run directory.
            check_no_code_inside(self._directory.parent, apply_point(self._space.start, variant))
            try:
                self._programs[key] = self._compile_program(variant)
            except (ValueError, TypeError, KeyError) as error:  # such as an extension's input
                cause = str(error).partition("\n")[0]
                self._print_status(f"skipping {format_point(variant)}: {cause}")
                self._programs[key] = None
        return self._programs[key]

    def run_search_round(
        self, stage: Stage, first: Candidate, steps: int, is_first_round: bool
    ) -> None:
        """Train two batches of the variant of `first`, and let the better half finish.

        If `is_first_round`, the variant has no trials of `steps`, and `first` is not pruned.
        """
        program = self.get_program(first.variant)
        assert program is not None
        self._prepare_scorer(steps)
        first = first._replace(
            numbers={k: x for k, x in first.numbers.items() if k in program.ranges}
        )
        candidates = [first] * is_first_round
        proposals = self._propose_numbers(program, first, 2 * program.trial_count - len(candidates))
        candidates += [Candidate(first.variant, x) for x in proposals]
        states = [
            program.create_trial(x.numbers, self._get_seed(index), steps)
            for index, x in enumerate(candidates)
        ]
        update_count = program.count_updates(steps)
        early_count = math.ceil(PRUNING_FRACTION * update_count)
        states = program.train_trials(states, early_count)
        ranks = _compute_ranks(self._estimate_scores(states))
        ranks[:is_first_round] = math.inf
        survivors = np.argsort(-ranks, kind="stable")[: program.trial_count].tolist()
        if update_count > early_count:
            finished = program.train_trials(
                [states[x] for x in survivors], update_count - early_count
            )
            for index, state in zip(survivors, finished, strict=True):
                states[index] = state
        scores: list[Score | None] = [None] * len(states)
        for index in survivors:
            states[index], scores[index] = self._score_trial(states[index], 0, self._peers)
        self._record_round(stage, steps, candidates, states, scores)

    def run_confirmation_round(self, finalists: Sequence[Candidate], steps: int) -> None:
        """Train one batch of each of `finalists` on the same new seeds, and score new episodes."""
        self._prepare_scorer(steps)
        candidates, states = list[Candidate](), list[TrialState]()
        for finalist in finalists:
            program = self.get_program(finalist.variant)
            assert program is not None
            seeds = map(self._get_seed, range(program.trial_count))
            batch = [program.create_trial(finalist.numbers, seed, steps) for seed in seeds]
            states += program.train_trials(batch, program.count_updates(steps))
            candidates += [finalist] * program.trial_count
        peers = [x.restore_policy() for x in states[:: self.root.trial_count] if not x.failure]
        scored = [self._score_trial(x, self._history.next_round, peers) for x in states]
        self._record_round("confirmation", steps, candidates, *zip(*scored, strict=True))

    def check_signals(self) -> None:
        """Raise Interrupted if the process has received Ctrl-C or SIGTERM."""
        if self._signals.received:
            message = f"saved {len(self._history.records)} trials; repeat the command with --out"
            raise Interrupted(self._signals.received, f"{message} {self._directory.parent}")

    def _compile_program(self, variant: Point) -> Program:
        self.check_signals()
        self._print_status(f"compiling {format_point(variant) or 'the starting settings'}")
        return Program(self._space, variant, self._sources, self.check_signals)

    def _get_seed(self, index: int) -> int:
        """Return the seed of trial `index` of the next round, which no final run uses."""
        first_seed = self._space.start.seed + self._space.start.seeds + _SEED_OFFSET
        return (first_seed + _SEEDS_PER_ROUND * self._history.next_round + index) % 2**32

    def _propose_numbers(self, program: Program, first: Candidate, count: int) -> list[Point]:
        """Return `count` proposals from the trials with the network of `first`, or near `first`."""
        defaults = {key: get_value(program.config, key) for key in program.ranges}
        records = self._history.select_comparable()
        ranks = _compute_ranks([x.result for x in records]).tolist()
        observations = [
            (defaults | x.candidate.numbers, None if x.score is None else rank)
            for x, rank in zip(records, ranks, strict=True)
            if x.candidate.variant.get("network") == first.variant.get("network")
        ]
        observations = observations or [(defaults | first.numbers, 0.0)]
        return propose_numbers(program.ranges, observations, count, self._get_seed(0))

    def _prepare_scorer(self, steps: int) -> None:
        """In a game, train the starting settings as the opponent of all trials of the search."""
        if not self._scorer.is_competitive or self._scorer.fixed_opponents or self._peers:
            return
        # With the length of the first round, a continued search gets the same opponent.
        steps = self._history.records[0].steps if self._history.records else steps
        trial = self.root.create_trial({}, (self._space.start.seed - 1) % 2**32, steps)
        states = self.root.train_trials(
            [trial] * self.root.trial_count, self.root.count_updates(steps)
        )
        self._peers = ["random", states[0].restore_policy()]

    def _estimate_scores(self, states: Sequence[TrialState]) -> list[Score]:
        """Return a score for pruning: the training return, or if necessary an evaluation."""
        scores = [NO_SCORE if x.failure else Score(x.recent_return) for x in states]
        is_self_play = self._scorer.is_competitive and not self._scorer.fixed_opponents
        if is_self_play or self._scorer.is_constrained or any(math.isnan(x.value) for x in scores):
            return [self._score_trial(x, 0, self._peers)[1] or NO_SCORE for x in states]
        return scores

    def _score_trial(
        self, state: TrialState, episode_set: int, peers: Sequence[AgentLike]
    ) -> tuple[TrialState, Score | None]:
        """Return `state` with its score on `episode_set`, or with a failure and None."""
        if state.failure:
            return state, None
        self.check_signals()
        policy, history = state.restore_policy(), self._history
        try:
            if not self._is_calibrated:
                assert state.arrays is not None
                steps = int(state.arrays["update"][0]) * state.trial.ppo.batch_size
                repeats = self._scorer.calibrate_evaluation(policy, steps)
                history.evaluation_repeats = history.evaluation_repeats or repeats
                self._is_calibrated = True
            count = history.evaluation_repeats or 1
            seeds = [_SEED_OFFSET + episode_set * count + index for index in range(count)]
            return state, self._scorer.compute_score(policy, seeds, peers)
        except TrainingError as error:
            return state._replace(failure=str(error)), None

    def _record_round(
        self,
        stage: Stage,
        steps: int,
        candidates: Sequence[Candidate],
        states: Sequence[TrialState],
        scores: Sequence[Score | None],
    ) -> None:
        history, index, seconds = self._history, self._history.next_round, self._budget.elapsed
        history.records += [
            TrialRecord(
                stage=stage,
                round=index,
                candidate=candidate,
                seed=state.trial.seed,
                steps=steps,
                status="failed" if state.failure else "pruned" if score is None else "complete",
                score=None if score is None else score.value,
                violation=0.0 if score is None else score.violation,
                seconds=round(seconds, 1),
            )
            for candidate, state, score in zip(candidates, states, scores, strict=True)
        ]
        history.write_to(self._directory)
        has_score = any(x.score is not None for x in history.records)
        if not has_score and len(history.records) >= _MAX_INITIAL_FAILURES:
            failure = next(x.failure for x in states if x.failure)
            raise TrainingError(f"none of {len(history.records)} trials finished: {failure}")


def _compute_ranks(scores: Sequence[Score]) -> np.ndarray:
    """Return the number of `scores` that are worse than each one."""
    keys = sorted(score.sort_key for score in scores)
    return np.array([bisect.bisect_left(keys, score.sort_key) for score in scores], float)
