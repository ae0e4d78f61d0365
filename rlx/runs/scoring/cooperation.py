"""Scoring an agent: against random opponents, or as all players of a cooperative game."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np

from rlx.env import Env
from rlx.episodes import start_episode, step_episode
from rlx.errors import TrainingError
from rlx.policy.agents import AgentLike, get_default_opponent
from rlx.policy.evaluation import Evaluation, evaluate

_RANDOM_EPISODE_COUNT = 32
_RANDOM_LENGTH_FACTOR = 10  # random episodes need not terminate, so their length is limited

Evaluator = Callable[..., Evaluation]
"""Called as `evaluator(agent, opponent=...)`. Without an opponent, `agent` is every player."""


class Scores(NamedTuple):
    """The result of `score_agents`.

    Attributes:
        evaluations: One evaluation for each agent.
        is_cooperative: None if the game does not declare it and all returns were 0.
    """

    evaluations: list[Evaluation]
    is_cooperative: bool | None


def score_agents(env: Env, agents: Sequence[AgentLike], evaluator: Evaluator) -> Scores:
    """Call `evaluator` for each of `agents`, with the default opponent of `env`.

    In a cooperative game the agent controls all players, and `returns` is their mean. A game that
    does not declare `is_cooperative` counts as cooperative if all players have equal returns in
    every episode: against random opponents, in self-play, and with only random agents. Self-play
    is needed because a random partner may never receive a sparse reward.
    """

    def evaluate_agents(opponent: str | None) -> list[Evaluation]:
        return [evaluator(agent, opponent=opponent) for agent in agents]

    if env.num_players > 1 and env.is_cooperative:
        return Scores([_use_team_returns(x) for x in evaluate_agents(None)], True)
    against_random = evaluate_agents(get_default_opponent(env))
    if _is_competitive(env, against_random):
        return Scores(against_random, False)
    self_play = evaluate_agents(None)
    evaluations = [*against_random, *self_play]
    with suppress(TrainingError):
        max_steps = _RANDOM_LENGTH_FACTOR * max(int(x.lengths.max()) for x in evaluations)
        evaluations.append(
            evaluate(env, "random", jax.random.key(0), _RANDOM_EPISODE_COUNT, max_steps=max_steps)
        )
    if has_unequal_returns(evaluations):
        return Scores(against_random, False)
    if any(np.any(x.seat_returns) for x in evaluations):
        return Scores(self_play, True)
    return Scores(against_random, None)


def detect_cooperation(
    env: Env, agents: Sequence[AgentLike], evaluator: Evaluator, evaluation: Evaluation
) -> bool | None:
    """Return `Scores.is_cooperative`. Skip `evaluator` if `env` or `evaluation` determines it."""
    if _is_competitive(env, [evaluation]):
        return False
    return bool(env.is_cooperative) or score_agents(env, agents, evaluator).is_cooperative


def concatenate_evaluations(evaluations: Iterable[Evaluation]) -> Evaluation:
    """Concatenate the episodes of `evaluations`, without their keys and final states."""
    removed: dict[str, Any] = {"keys": None, "final_states": None}
    return jax.tree.map(lambda *x: np.concatenate(x), *(x._replace(**removed) for x in evaluations))


def has_unequal_returns(evaluations: Iterable[Evaluation]) -> bool:
    """Return whether two players had different returns in any episode of `evaluations`."""
    return any(np.ptp(np.asarray(x.seat_returns), axis=-1).any() for x in evaluations)


def _is_competitive(env: Env, evaluations: Iterable[Evaluation]) -> bool:
    if env.num_players == 1 or env.is_cooperative is not None:
        return env.num_players == 1 or not env.is_cooperative
    return has_unequal_returns(evaluations) or _has_zero_sum_reward(env)


def _has_zero_sum_reward(env: Env) -> bool:
    def compute_reward(key: jax.Array) -> jax.Array:
        return step_episode(env, key, start_episode(env, key), env.action_space.no_action)[1].reward

    return jax.eval_shape(compute_reward, jax.random.key(0)).shape == ()


def _use_team_returns(evaluation: Evaluation) -> Evaluation:
    team_returns = np.asarray(evaluation.seat_returns).mean(-1, np.float64)
    return evaluation._replace(returns=team_returns.astype(np.float32))
