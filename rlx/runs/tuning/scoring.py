"""The score of a trained policy: its mean return, or in a competitive game its mean margin."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from rlx.episodes import has_hard_constraints
from rlx.multiplayer.opponents import PAST, SELF
from rlx.policy.agents import AgentLike
from rlx.policy.evaluation import Evaluation, evaluate
from rlx.policy.policy import Policy
from rlx.ppo import PPO
from rlx.runs.config.instances import make_instance_envs
from rlx.runs.config.schema import Config
from rlx.runs.scoring.constraints import measure_violation
from rlx.runs.scoring.cooperation import concatenate_evaluations, score_agents
from rlx.runs.tuning.history import Score

_BATCH_SIZE, _HOST_BATCH_SIZE = 64, 16  # episodes
_MAX_REPEATS = 16
_STEP_FRACTION = 0.1  # of a trial's steps, for its evaluation


class Scorer:
    """Scores policies on common episodes, with sampled actions.

    Attributes:
        is_competitive: Whether the score is a margin. `calibrate_evaluation` may correct it.
        is_constrained: Whether there are hard constraints or cost limits.
        fixed_opponents: The opponents in training other than the learner.
    """

    def __init__(self, config: Config, ppo: PPO) -> None:
        self._env, instances = ppo.env, config.validation_instances
        named_envs = make_instance_envs(config, {}, instances) if instances else [("", ppo.env)]
        self._envs = [env for _, env in named_envs]
        batch_size = _HOST_BATCH_SIZE if ppo.env.on_host else _BATCH_SIZE
        self._episode_count = max(batch_size // len(self._envs), ppo.env.num_players)
        self._limits = ppo.active_cost_limits
        self.is_constrained = bool(self._limits) or has_hard_constraints(ppo.env)
        self.is_competitive = ppo.env.num_players > 1 and not ppo.env.is_cooperative
        self.fixed_opponents: list[AgentLike] = [
            x.name if x.agent is None else x.agent
            for x in ppo.opponents
            if x.name not in (SELF, PAST)
        ]

    def calibrate_evaluation(self, policy: Policy, trial_steps: int) -> int:
        """Detect a cooperative game with `policy`, and return the number of episode batches."""
        evaluator = partial(self._play_episodes, seeds=[0])
        (evaluation,), is_cooperative = score_agents(self._env, [policy], evaluator)
        self.is_competitive = self._env.num_players > 1 and not is_cooperative
        repeats = _STEP_FRACTION * trial_steps / evaluation.lengths.sum()
        return int(np.clip(repeats, 1, _MAX_REPEATS))

    def compute_score(
        self, policy: Policy, seeds: Sequence[int], peers: Sequence[AgentLike]
    ) -> Score:
        """Return the score of `policy` over one batch of episodes for each of `seeds`.

        In a competitive game it plays `fixed_opponents`, or `peers` if there are none.
        """
        if not self.is_competitive:
            evaluation = self._play_episodes(policy, None, seeds)
            violation = measure_violation(evaluation, self._limits)
            return Score(float(evaluation.seat_returns.mean(dtype=float)), violation)
        opponents = self.fixed_opponents or peers
        margins = [self._play_episodes(policy, x, seeds).margins for x in opponents]
        return Score(float(np.mean(margins)))

    def _play_episodes(
        self, policy: AgentLike, opponent: AgentLike | None, seeds: Sequence[int]
    ) -> Evaluation:
        keys = [jax.random.key(np.uint32(seed % 2**32)) for seed in seeds]
        return concatenate_evaluations(
            evaluate(env, policy, key, self._episode_count, opponent=opponent)
            for env in self._envs
            for key in keys
        )
