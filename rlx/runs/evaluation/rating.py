"""Elo ratings of agents from a round robin."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations, permutations
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from rlx.env import Env
from rlx.errors import require_integer
from rlx.policy.agents import AgentLike, requires_sampling
from rlx.policy.evaluation import MAX_STEPS
from rlx.policy.policy import Policy
from rlx.policy.search import Searcher
from rlx.registry import make
from rlx.runs.agents import (
    AgentSource,
    find_run_reference,
    label_agents,
    load_agent,
    require_same_game,
)
from rlx.runs.evaluation.episodes import evaluate_in_batches
from rlx.runs.run import load
from rlx.runs.scoring.cooperation import Evaluator, detect_cooperation
from rlx.runs.scoring.statistics import compute_round_scores, compute_score_interval

_MAX_AGENTS = 64
_ELO_PER_LOGIT = 400 / np.log(10)
_RESAMPLE_COUNT = 1000
_MAX_DEFAULT_OPENING = 4


class Ratings(NamedTuple):
    """The result of a round robin, with the agents in their input order.

    Attributes:
        names: The label of each agent.
        elo: The ratings, [agents], with a mean of 0.
        elo_intervals: Their 95% confidence intervals, [agents, 2].
        scores: The score in [0, 1] of the row's agent against the column's, [agents, agents].
        score_intervals: Their 95% confidence intervals, [agents, agents, 2].
        games: The number of games for each pair.
        opening: The number of random actions that started each game.
        greedy: Whether policies took their most probable action.
    """

    names: list[str]
    elo: np.ndarray
    elo_intervals: np.ndarray
    scores: np.ndarray
    score_intervals: np.ndarray
    games: int
    opening: int
    greedy: bool


def rate(
    players: Sequence[AgentSource] | Mapping[str, AgentSource],
    env: Env | str | None = None,
    *,
    env_args: Mapping[str, Any] | None = None,
    games: int = 400,
    opening: int | None = None,
    greedy: bool | None = None,
    search: int = 0,
    checkpoints: bool = False,
    seed: int = 0,
    max_steps: int = MAX_STEPS,
) -> Ratings:
    """Rate `players` in a round robin, in which all pairs play the same openings in every order.

    Args:
        players: Runs, `DIR@STEPS`, policies, functions or names, or a dictionary of them by label.
        env: The game, or its name. By default, that of the first run.
        env_args: Arguments of the game, which override those of the runs.
        games: The number of games for each pair, rounded up so that all player orders are equally
            frequent.
        opening: The number of random actions that start a game. By default a quarter of the length
            of a random game, up to 4; with hidden information 0, since the deal is random.
        greedy: Whether policies take their most probable action. By default True, unless the game
            has hidden information.
        search: The number of search simulations for each action of a policy.
        checkpoints: Rate every checkpoint of each run. For a single run this is always done, and
            the agent "random" is added.
        seed: The seed of the games.
        max_steps: A game with more steps is an error.

    Returns:
        The ratings and pairwise scores, with confidence intervals.
    """
    env, agents_by_label = _load_agents(label_agents(players), env, env_args or {}, checkpoints)
    names, num_players = list(agents_by_label), env.num_players
    agents = [
        Searcher.of(env, agent, search) if search and isinstance(agent, Policy) else agent
        for agent in agents_by_label.values()
    ]
    # With two players, the match (a, b) is also the match (b, a).
    make_pairs, matches_per_pair = (combinations, 1) if num_players == 2 else (permutations, 2)
    games_per_round = num_players * matches_per_pair
    round_count = -(-require_integer("games", games, 2 * games_per_round) // games_per_round)
    if opening is None:
        opening = 0 if requires_sampling(env) else _choose_opening_length(env, max_steps)
    greedy = not requires_sampling(env) if greedy is None else greedy
    options: dict[str, Any] = {"greedy": greedy, "opening": opening, "max_steps": max_steps}
    evaluator: Evaluator = partial(
        evaluate_in_batches, env, episodes=round_count * num_players, seed=seed, **options
    )
    margins = np.zeros((len(agents), len(agents), round_count * num_players))
    for a, b in make_pairs(range(len(agents)), 2):
        evaluation = evaluator(agents[a], opponent=agents[b])
        if evaluation.illegal_actions.any():
            raise ValueError(f"an illegal action occurred in {names[a]} against {names[b]}")
        # A random opening may prevent a shared reward, so cooperation is tested without one.
        if (a, b) == (0, 1) and detect_cooperation(
            env, agents, partial(evaluator, opening=None), evaluation
        ):
            raise ValueError(
                "the game is cooperative: the players share their reward, so there is no winner. "
                "Use rlx eval instead, or declare is_cooperative = False if it has a winner"
            )
        margins[a, b] += evaluation.margins / matches_per_pair
        margins[b, a] -= evaluation.margins / matches_per_pair
    scores, game_count = compute_round_scores(margins, num_players), round_count * games_per_round
    resampled_elo = fit_elo(_resample_scores(scores, games_per_round), game_count * 10**6)
    return Ratings(
        names=names,
        elo=fit_elo(scores.mean(-1), game_count),
        elo_intervals=np.percentile(resampled_elo, [2.5, 97.5], axis=0).T,
        scores=scores.mean(-1),
        score_intervals=np.array([[compute_score_interval(x) for x in row] for row in scores]),
        games=game_count,
        opening=opening,
        greedy=greedy,
    )


def fit_elo(scores: np.ndarray, game_count: int) -> np.ndarray:
    """Return the maximum-likelihood Bradley-Terry ratings [..., n] for `scores` [..., n, n].

    One draw is added to the `game_count` games of each pair, so that all ratings are finite.

    >>> fit_elo(np.array([[0.5, 10 / 11], [1 / 11, 0.5]]), 10**9).round().tolist()
    [200.0, -200.0]
    """
    scores = (game_count * scores + 0.5) / (game_count + 1)
    logits = np.zeros(scores.shape[:-1])
    for _ in range(60):  # Newton's method; adding 1 to the Hessian fixes the mean at 0
        expected = expit(logits[..., :, None] - logits[..., None, :])
        slopes = expected * (1 - expected)
        hessian = slopes.sum(-1)[..., None] * np.eye(scores.shape[-1]) - slopes + 1
        step = np.linalg.solve(hessian, (scores - expected).sum(-1)[..., None])[..., 0]
        logits += step / np.maximum(np.abs(step).max(-1, keepdims=True), 1)
    return _ELO_PER_LOGIT * logits


def _resample_scores(scores: np.ndarray, games_per_round: int) -> np.ndarray:
    """Return Bayesian bootstrap means of `scores` [n, n, rounds], including the added draw.

    All pairs get the same weight for a round, because they share its opening.
    """
    rng = np.random.default_rng(0)
    weights = games_per_round * rng.exponential(size=(_RESAMPLE_COUNT, scores.shape[-1]))
    wins = np.einsum("abr,sr->sab", scores, weights)
    wins += rng.gamma(0.5, size=wins.shape)
    return wins / (wins + wins.swapaxes(1, 2))


def _choose_opening_length(env: Env, max_steps: int) -> int:
    lengths = evaluate_in_batches(env, "random", 32, 0, max_steps=max_steps).lengths
    return min(int(lengths.mean() / 4), _MAX_DEFAULT_OPENING)


def _load_agents(
    sources: list[tuple[str, AgentSource]],
    env: Env | str | None,
    env_args: Mapping[str, Any],
    all_checkpoints: bool,
) -> tuple[Env, dict[str, AgentLike]]:
    """Return the game, and the agents of the labeled `sources` under unique labels."""
    env_name = env if isinstance(env, str) else None
    game = make(env, **env_args) if isinstance(env, str) else env
    if len(sources) == 1 and find_run_reference(game, sources[0][1]):
        sources, all_checkpoints = [("random", "random"), *sources], True
    expanded = []
    for label, source in sources:
        if not (reference := find_run_reference(game, source)):
            expanded.append((label, source))
            continue
        run = load(reference[0], **env_args)
        require_same_game(run, env_name := env_name or run.config.env)
        game = game or run.lanes[run.best()].ppo.env
        if all_checkpoints and reference[1] is None:
            expanded += [(f"{label}@{x}", run.policy(checkpoint=x)) for x in run.checkpoints()]
        else:
            expanded.append((label, run.policy(checkpoint=reference[1])))
    if game is None:
        raise ValueError("env is required, because none of the agents is a run directory")
    if game.num_players == 1:
        raise ValueError("ratings need a game, but env has 1 player: use rlx eval --baseline")
    if not 2 <= len(expanded) <= _MAX_AGENTS:
        raise ValueError(f"ratings need from 2 to {_MAX_AGENTS} agents, not {len(expanded)}")
    agents: dict[str, AgentLike] = {}
    for number, (label, source) in enumerate(expanded, 1):
        agents[f"{label} #{number}" if label in agents else label] = load_agent(game, source)
    return game, agents
