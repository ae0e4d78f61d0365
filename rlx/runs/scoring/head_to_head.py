"""Comparing two trials of a game by matches, since self-play returns do not measure strength."""

from functools import partial

import jax

from rlx.policy.agents import AgentLike
from rlx.policy.evaluation import Evaluation, evaluate
from rlx.runs.config.trials import Trial
from rlx.runs.scoring.cooperation import has_unequal_returns, score_agents

_GAME_COUNT = 512


def is_stronger(candidate: tuple[Trial, AgentLike], opponent: tuple[Trial, AgentLike]) -> bool:
    """Return whether `candidate` outscores `opponent` in seeded games, in every player order."""
    is_same_game = _get_swept_env_args(candidate[0]) == _get_swept_env_args(opponent[0])
    if is_same_game and not candidate[0].ppo.env.is_cooperative:
        evaluation = _play_games(*candidate, opponent[1])
        if has_unequal_returns([evaluation]) and (difference := evaluation.margins.mean()):
            return bool(difference > 0)
    # Teammates have equal returns, and a policy may be incompatible with another trial's game.
    return _compute_score(*candidate) > _compute_score(*opponent)


def _get_swept_env_args(trial: Trial) -> dict[str, object]:
    return {key: value for key, value in trial.point.items() if key.startswith("env.")}


def _play_games(trial: Trial, agent: AgentLike, opponent: AgentLike | None) -> Evaluation:
    return evaluate(trial.ppo.env, agent, jax.random.key(0), _GAME_COUNT, opponent=opponent)


def _compute_score(trial: Trial, agent: AgentLike) -> float:
    (evaluation,), _ = score_agents(trial.ppo.env, [agent], partial(_play_games, trial))
    return float(evaluation.returns.mean())
