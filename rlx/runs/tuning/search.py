"""The stages of a search, and the division of the time limit between them.

1. Each network that fits the observation gets one round, at a length that suits the slowest.
2. Further rounds sample numeric settings for the best variant. Up to half of their time goes to
   rounds that instead try one change to that variant, which needs a compilation.
3. The best candidates and the starting settings are trained again on new seeds.
"""

import logging
import math
import statistics
from collections.abc import Iterable

from rlx.runs.config.trials import format_point
from rlx.runs.tuning.budget import Budget
from rlx.runs.tuning.history import START, Candidate, History, Stage
from rlx.runs.tuning.program import Program
from rlx.runs.tuning.report import ProgressPrinter
from rlx.runs.tuning.rounds import PRUNING_FRACTION, RoundRunner
from rlx.runs.tuning.space import Point, SearchSpace

_BATCH_COUNT = 30  # trials are shortened until the search has time for this many batches
_COMPILE_FRACTION = 0.3
_CONFIRMATION_FRACTION = 0.3
_FINALIST_COUNT = 3  # besides the starting settings
_MIN_CONFIRMATION_BATCHES, _MAX_CONFIRMATION_BATCHES = 7, 16
_ROUND_BATCHES = 1 + PRUNING_FRACTION

logger = logging.getLogger("rlx")


class Search:
    """Chooses the rounds that `runner` runs. All decisions follow from `history` and the time."""

    def __init__(
        self,
        space: SearchSpace,
        history: History,
        runner: RoundRunner,
        budget: Budget,
        printer: ProgressPrinter,
    ) -> None:
        self._space, self._history, self._runner, self._budget = space, history, runner, budget
        self._printer = printer
        self._compile_seconds = runner.root.compile_seconds
        self._overhead_seconds = 0.0  # of the newest round, for each batch, besides training

    def find_best_candidate(self) -> Candidate:
        """Run the remaining stages, and return the winner."""
        run_seconds = self._runner.root.estimate_run_seconds()
        if run_seconds > self._budget.max_run_seconds:
            logger.warning(
                "the final run needs about %.0f s and the search gets 30%% of seconds=%.0f, so "
                "the limit may be exceeded: raise seconds, or lower total_steps",
                run_seconds,
                self._budget.seconds,
            )
        if not self._history.select_stage("confirmation"):
            if not self._history.select_stage("settings"):
                self._compare_networks()
            self._search_settings()
            variants = [x.candidate.variant for x in self._history.records]
            if untried := self._space.list_untried_choices(variants):
                logger.warning("these choices got no trial: %s", ", ".join(untried))
        return self._confirm_finalists()

    def _compare_networks(self) -> None:
        root, history = self._runner.root, self._history
        programs = [(self._space.root, root)]
        rejected = set()  # the variants of one network take about the same time
        for variant in self._space.list_network_variants(root.ppo):
            if variant["network"] in rejected or not self._can_compile(root):
                continue
            if program := self._compile_variant(variant):
                programs.append((variant, program))
            else:
                rejected.add(variant["network"])
        steps = min(self._choose_steps(program) for _, program in programs)
        steps = history.records[0].steps if history.records else steps
        for variant, program in programs:
            if not history.has_variant(variant) and self._get_remaining_seconds([program]) > 0:
                self._run_round("networks", Candidate(variant, {}), steps, is_first_round=True)

    def _search_settings(self) -> None:
        history = self._history
        if (variant := history.find_best_variant()) is None:
            return
        program, steps = self._get_program(variant), history.records[-1].steps
        # The winner may be faster than the slowest network, or the time limit may have grown.
        is_early = self._budget.elapsed < self._budget.seconds / 2
        if is_early and self._choose_steps(program) >= 2 * steps:
            steps = self._choose_steps(program)
        change_seconds, start_time = 0.0, self._budget.elapsed
        while self._can_run_round(program := self._get_program(variant), steps):
            ranked = (x for x in history.rank_candidates() if x.variant == variant)
            numbers, round_start = next(ranked, START).numbers, self._budget.elapsed
            is_new_length = history.records[-1].steps != steps
            is_change_due = 2 * change_seconds <= round_start - start_time or not program.ranges
            changed = None
            if is_change_due and not is_new_length:
                changed = self._compile_next_change(variant, steps)
            if changed is not None:
                self._run_round("settings", Candidate(changed, numbers), steps, True)
                change_seconds += self._budget.elapsed - round_start
            elif is_new_length or program.ranges:
                self._run_round("settings", Candidate(variant, numbers), steps, is_new_length)
            else:
                break  # every setting is fixed
            variant = history.find_best_variant() or {}

    def _confirm_finalists(self) -> Candidate:
        """Return the finalist with the best mean score on new seeds. `START` wins a tie."""
        history = self._history
        best = [x for x in history.rank_candidates() if x != START][:_FINALIST_COUNT]
        if not best:
            return START
        finalists, confirmed = [best[0], START, *best[1:]], history.select_stage("confirmation")
        finalists = self._eliminate_finalists(finalists) if confirmed else finalists
        finalists = [x for x in finalists if self._runner.get_program(x.variant)]
        steps = confirmed[0].steps if confirmed else self._choose_confirmation_steps(finalists)
        while True:
            while len(finalists) > 1 and not self._can_confirm(finalists, steps):
                finalists.pop()
            if len(finalists) < 2:
                break
            start_time = self._budget.elapsed
            self._runner.run_confirmation_round(finalists, steps)
            seconds = sum(self._get_program(x.variant).estimate_seconds(steps) for x in finalists)
            self._overhead_seconds = (self._budget.elapsed - start_time - seconds) / len(finalists)
            self._printer.print_progress()
            finalists = self._eliminate_finalists(finalists)
        if not history.select_stage("confirmation"):  # there was no time for it
            return history.rank_candidates()[0]
        return finalists[0]

    def _eliminate_finalists(self, finalists: list[Candidate]) -> list[Candidate]:
        """Sort the finalists of the newest round by mean score, and drop the worst but keep two."""
        history = self._history
        newest = [x.candidate for x in history.records if x.round == history.records[-1].round]
        ranked = sorted(
            (x for x in finalists if x in newest),
            key=lambda x: (history.average_confirmation_scores(x).sort_key, x == START),
            reverse=True,
        )
        return ranked[: max(len(ranked) - 1, 2)]

    def _run_round(self, stage: Stage, first: Candidate, steps: int, is_first_round: bool) -> None:
        start_time = self._budget.elapsed
        self._runner.run_search_round(stage, first, steps, is_first_round)
        seconds = _ROUND_BATCHES * self._get_program(first.variant).estimate_seconds(steps)
        if not is_first_round:  # the first round of a network also compiles its evaluation
            self._overhead_seconds = max(self._budget.elapsed - start_time - seconds, 0)
        self._printer.print_progress()

    def _compile_next_change(self, variant: Point, steps: int) -> Point | None:
        """Return `variant` with the next untried change, if there is one and time for it."""
        program = self._get_program(variant)
        allows_slower = 2 * program.estimate_run_seconds() <= self._budget.max_run_seconds
        for name, changed in self._space.iterate_changes(variant, program.ppo, allows_slower):
            if name in self._history.tried_changes or self._history.has_variant(changed):
                continue
            seconds = program.compile_seconds + 2 * program.estimate_seconds(steps)
            if not (self._can_compile(program) and self._can_run_round(program, steps, seconds)):
                break
            self._history.tried_changes.append(name)
            compiled = self._compile_variant(changed)
            if compiled and self._can_run_round(compiled, steps):
                return changed
        return None

    def _compile_variant(self, variant: Point) -> Program | None:
        """Return the program of `variant`, unless it is invalid or its final run is too slow."""
        start_time = self._budget.elapsed
        program = self._runner.get_program(variant)
        self._compile_seconds += self._budget.elapsed - start_time
        limit = max(self._budget.max_run_seconds, self._runner.root.estimate_run_seconds())
        if program and (seconds := program.estimate_run_seconds()) > limit:
            message = f"its final run needs about {seconds:.0f} s"
            self._printer.print_status(f"skipping {format_point(variant)}: {message}")
            return None
        return program

    def _get_program(self, variant: Point) -> Program:
        if (program := self._runner.get_program(variant)) is None:
            raise ValueError(f"the search cannot continue: {variant} can no longer be trained")
        return program

    def _choose_steps(self, program: Program) -> int:
        """Return the length of a trial of `program`: `total_steps`, if the time limit allows."""
        seconds = self._budget.get_search_seconds(program.estimate_run_seconds()) / _BATCH_COUNT
        return self._round_steps(seconds / program.step_seconds)

    def _choose_confirmation_steps(self, finalists: list[Candidate]) -> int:
        programs = [self._get_program(x.variant) for x in finalists]
        seconds = self._get_remaining_seconds(programs) / _MIN_CONFIRMATION_BATCHES
        seconds -= self._overhead_seconds
        steps = self._round_steps(seconds / statistics.fmean(x.step_seconds for x in programs))
        return max(steps, self._history.records[-1].steps)

    def _round_steps(self, steps: float) -> int:
        """Round `steps` to whole updates, and up to `total_steps` if it is close."""
        ppo = self._runner.root.ppo
        if steps > 0.7 * ppo.total_steps:
            return ppo.total_steps
        return min(max(math.floor(steps / ppo.batch_size), 1) * ppo.batch_size, ppo.total_steps)

    def _get_remaining_seconds(self, programs: Iterable[Program]) -> float:
        return self._budget.get_remaining_seconds(max(x.estimate_run_seconds() for x in programs))

    def _can_compile(self, similar: Program) -> bool:
        limit = _COMPILE_FRACTION * self._budget.get_search_seconds(similar.estimate_run_seconds())
        return self._compile_seconds + similar.compile_seconds / 2 <= limit

    def _can_run_round(self, program: Program, steps: int, extra_seconds: float = 0.0) -> bool:
        """Return whether a round of `program` would leave enough time for the confirmation."""
        full_seconds = program.estimate_seconds(program.ppo.total_steps) + self._overhead_seconds
        search_seconds = self._budget.get_search_seconds(program.estimate_run_seconds())
        reserved = min(
            _CONFIRMATION_FRACTION * search_seconds, _MAX_CONFIRMATION_BATCHES * full_seconds
        )
        seconds = _ROUND_BATCHES * program.estimate_seconds(steps) + self._overhead_seconds
        return seconds + extra_seconds + reserved <= self._get_remaining_seconds([program])

    def _can_confirm(self, finalists: list[Candidate], steps: int) -> bool:
        programs = [self._get_program(x.variant) for x in finalists]
        seconds = sum(x.estimate_seconds(steps) + self._overhead_seconds for x in programs)
        return seconds <= self._get_remaining_seconds(programs)
