"""Episode statistics for the policies of a run."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from rlx.env import Env
from rlx.errors import MAX_SEED, TrainingError, require_integer
from rlx.multiplayer.opponents import SELF
from rlx.policy.agents import AgentLike
from rlx.policy.evaluation import MAX_STEPS, Evaluation
from rlx.policy.evaluation import evaluate as evaluate_agent
from rlx.policy.search import Searcher
from rlx.runs.agents import AgentSource, load_agent
from rlx.runs.run import load
from rlx.runs.scoring.constraints import summarize_constraints
from rlx.runs.scoring.cooperation import Evaluator, detect_cooperation, score_agents
from rlx.runs.scoring.statistics import compute_round_scores, compute_score_interval

_MAX_EPISODES = 10_000_000
_MAX_BATCH_SIZE = 1024
_ORDINALS = dict(enumerate(("first", "second", "third", "fourth")))


def evaluate(
    run: str | os.PathLike[str],
    episodes: int = 100,
    *,
    greedy: bool = False,
    use_mask: bool = True,
    lanes: Sequence[int] | None = None,
    checkpoint: int | None = None,
    opponent: AgentSource | None = None,
    opening: int | None = None,
    search: int = 0,
    seed: int = 0,
    max_steps: int = MAX_STEPS,
) -> dict[str, Any]:
    """Evaluate the policy of each trial of `run` on the same episodes.

    Args:
        run: A `Run`, or its directory.
        episodes: The number of episodes for each trial.
        greedy: Take the most probable action instead of sampling. It also applies to `opponent`.
        use_mask: If False, the policy acts without its action mask.
        lanes: The indices of the trials to evaluate. By default, all.
        checkpoint: The step count of a checkpoint. By default, as in `Run.policy`.
        opponent: In a game, an agent or "self". By default the random agent, unless the game is
            cooperative.
        opening: The number of random actions that start an episode. In a game, each opening is
            repeated with the policy as each player.
        search: The number of search simulations for each action; see `rlx.search`.
        seed: The seed of the episodes.
        max_steps: An episode with more steps is an error.

    Returns:
        The dictionary that `rlx eval --json` prints: statistics over all trials, and under "lanes"
        those of each trial.
    """
    run = load(run)
    indices = range(run.config.num_trials) if lanes is None else lanes
    if not indices:
        raise ValueError("lanes must hold at least one trial index, or be None for all trials")
    options: dict[str, Any] = {
        "greedy": greedy,
        "use_mask": use_mask,
        "opening": opening,
        "max_steps": max_steps,
    }
    evaluations, is_cooperative = {}, {}
    for index in indices:
        policy, env = run.policy(index, checkpoint), run.lanes[index].ppo.env
        agent = Searcher.of(env, policy, search) if search else policy
        evaluator: Evaluator = partial(
            evaluate_in_batches, env, episodes=episodes, seed=seed, **options
        )
        if opponent:
            opponent_agent = load_agent(env, policy if opponent == SELF else opponent, run.env_args)
            evaluations[index] = evaluator(agent, opponent=opponent_agent)
            is_cooperative[index] = detect_cooperation(env, [agent], evaluator, evaluations[index])
        else:
            (evaluations[index],), is_cooperative[index] = score_agents(env, [agent], evaluator)
    # A trial whose returns are all 0 gives no evidence, so it follows the other trials.
    is_any_competitive = False in is_cooperative.values()
    trials = [run.lanes[index] for index in evaluations]
    has_winner = [
        trial.ppo.env.num_players > 1 and (is_any_competitive if x is None else not x)
        for trial, x in zip(trials, is_cooperative.values(), strict=True)
    ]
    has_mask = [trial.ppo.env.mask_source is not None for trial in trials]
    limits = [trial.ppo.active_cost_limits for trial in trials]
    reports = [
        {"lane": trial.number, "seed": trial.seed, "sweep": trial.point}
        | _compute_statistics([evaluations[trial.number]], has_winner[i], has_mask[i], limits[i])
        for i, trial in enumerate(trials)
    ]
    shared = {k: x for k, x in limits[0].items() if all(row.get(k) == x for row in limits)}
    total = _compute_statistics([*evaluations.values()], all(has_winner), any(has_mask), shared)
    return total | {"lanes": reports}


def evaluate_in_batches(
    env: Env, agent: AgentLike, episodes: int, seed: int, **options: Any
) -> Evaluation:
    """Call `rlx.evaluate` in batches of bounded size, and drop the final states to save memory."""
    episodes = require_integer("episodes", episodes, 1, _MAX_EPISODES)
    key, batches = jax.random.key(require_integer("seed", seed, 0, MAX_SEED)), []
    # A multiple of `num_players`, so that no round of player orders spans two batches.
    batch_size = min(episodes, max(_MAX_BATCH_SIZE // env.num_players, 1) * env.num_players)
    for index in range(-(-episodes // batch_size)):
        batch = evaluate_agent(env, agent, jax.random.fold_in(key, index), batch_size, **options)
        batch = batch._replace(keys=jax.random.key_data(batch.keys), final_states=None)
        batches.append(jax.device_get(batch))
    evaluation = jax.tree.map(lambda *arrays: np.concatenate(arrays)[:episodes], *batches)
    if (opening := options.get("opening")) and evaluation.lengths.max() <= opening:
        raise ValueError(f"every episode ended within its opening of {opening} random actions")
    for name, totals in evaluation.counters.items():
        if not np.isfinite(totals).all():
            raise TrainingError(f"non-finite {name} in an episode")
    return evaluation


def count_illegal_actions(evaluation: Evaluation, has_mask: bool) -> int | None:
    """Return the number of illegal actions, or None if there is no mask that could detect one."""
    return int(evaluation.illegal_actions.sum()) or (0 if has_mask else None)


def _compute_statistics(
    evaluations: list[Evaluation], has_winner: bool, has_mask: bool, limits: dict[str, float]
) -> dict[str, Any]:
    merged = jax.tree.map(lambda *arrays: np.concatenate(arrays), *evaluations)
    returns = np.asarray(merged.returns, np.float64)
    feasible = np.asarray(merged.feasible)
    statistics: dict[str, Any] = {
        "episodes": len(returns),
        "mean_return": float(returns.mean()),
        "std_return": float(returns.std()),
        "best_return": float(returns[feasible == feasible.any()].max()),
        "worst_return": float(returns.min()),
        "mean_length": float(merged.lengths.mean()),
        "illegal_actions": count_illegal_actions(merged, has_mask),
    }
    constraints = summarize_constraints(returns, feasible, merged.counters, limits)
    statistics |= {k: x for k, x in constraints.items() if k not in statistics}
    if not has_winner:
        return statistics
    leads, num_players = np.asarray(merged.leads), merged.seat_returns.shape[-1]
    outcomes = {"wins": leads > 0, "draws": leads == 0, "losses": leads < 0}
    scores = compute_round_scores(np.stack([x.margins for x in evaluations]), num_players).ravel()
    return statistics | {
        "seats": {
            _ORDINALS.get(player, f"seat {player}"): {
                name: int(occurred[merged.seats == player].sum())
                for name, occurred in outcomes.items()
            }
            for player in range(num_players)
        },
        "score": float(scores.mean()) if len(scores) else None,
        "score_interval": compute_score_interval(scores),
    }
