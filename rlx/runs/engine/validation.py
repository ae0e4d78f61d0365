"""Evaluation on held-out episodes during training, and again after the instances have changed."""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rlx.episodes import has_hard_constraints
from rlx.errors import MAX_SEED, TrainingError
from rlx.multiplayer.opponents import PAST, SELF
from rlx.policy.agents import AgentLike, requires_sampling
from rlx.policy.evaluation import MAX_STEPS, Evaluation, evaluate
from rlx.ppo.metrics import WIN_RATE_PREFIX
from rlx.runs.config.instances import make_instance_envs
from rlx.runs.config.schema import Config
from rlx.runs.config.trials import Trial, TrialGroup
from rlx.runs.scoring.constraints import measure_violation
from rlx.runs.scoring.cooperation import concatenate_evaluations, score_agents
from rlx.runs.storage.arrays import Arrays, restore_policy
from rlx.runs.storage.manifest import find_changed_files, read_manifest
from rlx.runs.storage.metrics import (
    METRICS_FILE,
    OUTDATED_VALIDATION_RETURN,
    VALIDATION_FEASIBLE_RATE,
    VALIDATION_RETURN,
    VALIDATION_VIOLATION,
    MetricRow,
    get_next_boundary,
    read_metrics,
    replace_validation_results,
)
from rlx.runs.storage.run_directory import open_checkpoint_store

_DEFAULT_VALIDATION_COUNT = 20
# An evaluation step costs at most a third of a training step, so the overhead stays near 5%.
_TRAINING_STEPS_PER_VALIDATION_STEP = 6
_RANDOM_WIN_RATE = f"{WIN_RATE_PREFIX}random"
_SCHEDULE_ARRAY = "validation_due"
_INSTANCE_KEYS = ("validation_instances", "env", "sweep")  # "env" includes each "env.NAME"

logger = logging.getLogger("rlx")


class Validator:
    """Scores the policy of each trial, always on the same episodes.

    In a game it also measures the win rate against the random agent, since self-play returns do
    not measure strength.
    """

    def __init__(self, config: Config, group: TrialGroup) -> None:
        self._config, self._group, self._ppo = config, group, group[0].ppo
        self._earliest_update = 0
        self._has_hard_constraints = has_hard_constraints(self._ppo.env)
        instances, trials = config.validation_instances, {repr(x.point): x for x in group}
        self._envs_by_point = {
            key: [env for _, env in make_instance_envs(config, trial.point, instances)]
            if instances
            else [trial.ppo.env]
            for key, trial in trials.items()
        }

    def get_next_update(self, update: int) -> int:
        """Return the first update after `update` to validate at, at the latest the final one."""
        earliest = min(max(update, self._earliest_update - 1), self._ppo.num_updates - 1)
        count = self._config.validation_points or _DEFAULT_VALIDATION_COUNT
        return get_next_boundary(earliest, self._ppo.num_updates, count)

    def score_trials(self, arrays: Arrays) -> dict[int, MetricRow]:
        """Return the metrics of each trial in the state `arrays`, with None if evaluation fails."""
        with _isolate_global_rngs():
            results = {x.number: self._score_trial(x, arrays, i) for i, x in enumerate(self._group)}
        if not self._config.validation_points:
            delay = _TRAINING_STEPS_PER_VALIDATION_STEP * max(n for _, n in results.values())
            self._earliest_update = int(arrays["update"][0]) + delay // self._ppo.batch_size
        return {index: row for index, (row, _) in results.items()}

    def get_schedule_arrays(self) -> Arrays:
        """Return the checkpoint arrays that make a resumed run validate at the same updates."""
        return {_SCHEDULE_ARRAY: np.full(len(self._group), self._earliest_update)}

    def restore_schedule(self, saved: Arrays) -> None:
        """Read the validation schedule from the checkpoint arrays `saved`."""
        self._earliest_update = int(saved.get(_SCHEDULE_ARRAY, [0])[0])

    def _score_trial(self, trial: Trial, arrays: Arrays, position: int) -> tuple[MetricRow, int]:
        """Return the metrics of `trial`, and the number of environment steps that they cost."""
        policy, config = restore_policy(trial.ppo, arrays, position), self._config
        count = 1 if config.validation_instances else config.validation_episodes
        envs, limits = self._envs_by_point[repr(trial.point)], trial.ppo.active_cost_limits
        # Training meets a cost limit with sampled actions, and may need to randomize to do so.
        greedy = not (requires_sampling(trial.ppo.env) or limits)

        def evaluate_on_all_envs(agent: AgentLike, opponent: str | None) -> Evaluation:
            key = jax.random.key(MAX_SEED)
            return concatenate_evaluations(
                evaluate(env, agent, key, count, greedy=greedy, opponent=opponent) for env in envs
            )

        names = [VALIDATION_RETURN] if config.has_validation else []
        win_rate_names = [_RANDOM_WIN_RATE] if _needs_win_rate(trial) else []
        try:
            (evaluation,), is_cooperative = score_agents(envs[0], [policy], evaluate_on_all_envs)
        except TrainingError as error:
            logger.warning("%s could not be validated: %s", trial, error)
            return dict.fromkeys(names + win_rate_names), count * MAX_STEPS
        if is_cooperative is False:  # None means that the game is not known to have a winner
            names += win_rate_names
        samples = {VALIDATION_RETURN: evaluation.returns, _RANDOM_WIN_RATE: evaluation.leads > 0}
        if self._has_hard_constraints:
            names.append(VALIDATION_FEASIBLE_RATE)
            samples[VALIDATION_FEASIBLE_RATE] = evaluation.feasible
        row = {name: float(f"{np.asarray(samples[name], float).mean():.7g}") for name in names}
        if self._has_hard_constraints or limits:
            row[VALIDATION_VIOLATION] = measure_violation(evaluation, limits)
        return row, count * int(evaluation.lengths.reshape(len(envs), -1).max(1).sum())


def make_validator(config: Config, group: TrialGroup) -> Validator | None:
    """Return the validator of `group`, or None if there is nothing to measure."""
    return Validator(config, group) if config.has_validation or _needs_win_rate(group[0]) else None


def _needs_win_rate(trial: Trial) -> bool:
    """Return whether `trial` is a competitive game whose training logs no fixed opponent."""
    env = trial.ppo.env
    has_fixed_opponent = any(x.name not in (SELF, PAST) for x in trial.ppo.opponents)
    return env.num_players > 1 and not (has_fixed_opponent or env.is_cooperative)


@contextmanager
def _isolate_global_rngs() -> Iterator[None]:
    """Seed the global generators, which a host environment may use, and restore them on exit."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    np.random.seed(MAX_SEED)
    random.seed(MAX_SEED)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def has_outdated_validation(path: Path, values: dict[str, Any], digests: dict[str, str]) -> bool:
    """Return whether the run in `path` was validated on files whose `digests` have changed."""
    instance_values = {key: x for key, x in values.items() if key.split(".")[0] in _INSTANCE_KEYS}
    manifest = read_manifest(path)
    return bool(
        manifest
        and find_changed_files(manifest, instance_values, digests)
        and (path / METRICS_FILE).exists()
        and any(VALIDATION_RETURN in row for row in read_metrics(path))
    )


def revalidate_checkpoints(
    path: Path, groups: Sequence[TrialGroup], validators: Sequence[Validator | None]
) -> None:
    """Score the remaining validated checkpoints in `path` again, and mark old scores outdated."""
    logger.warning(
        "the validation instances have changed, so the remaining checkpoints are validated again, "
        "and metrics.jsonl keeps the earlier scores as %s",
        OUTDATED_VALIDATION_RETURN,
    )
    validated = {(x["lane"], x["steps"]) for x in read_metrics(path) if VALIDATION_RETURN in x}
    results = {}
    for index, (group, validator) in enumerate(zip(groups, validators, strict=True)):
        for steps, arrays in open_checkpoint_store(path, index).iterate_newest_first():
            if validator and any((trial.number, steps) in validated for trial in group):
                for trial_index, row in validator.score_trials(arrays).items():
                    results[trial_index, steps] = row
    replace_validation_results(path, results)
