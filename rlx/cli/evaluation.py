"""The commands that measure policies: `eval` and `rate`."""

from json import dumps, loads
from pathlib import Path
from typing import Annotated, Any

import tyro

import rlx
from rlx.cli.arguments import AgentNames, ExplicitFlags, KeyValuePairs, parse_pairs
from rlx.cli.selection import PolicySelection


def evaluate_run(
    policy: PolicySelection,
    episodes: int = 100,
    greedy: bool = False,
    mask: bool = True,
    baseline: AgentNames = (),
    instances: tuple[Path, ...] = (),
    best_of: int = 1,
    csv: Path | None = None,
    opponent: str | None = None,
    opponent_checkpoint: int | None = None,
    opening: int | None = None,
    search: int = 0,
    seed: int = 0,
    max_steps: int = 100_000,
    json: bool = False,
) -> None:
    """Run complete episodes with the policy of each trial, and report their returns.

    Args:
        episodes: The number of episodes for each trial.
        greedy: Take the most probable action instead of sampling.
        mask: With --no-mask, the policy acts without its action mask.
        baseline: Compare with a named agent of the environment, random, a run, or
            my_file.py:function.
        instances: Evaluate on these instance files, directories of them, or .npz files of arrays.
        best_of: Run this many episodes on each instance, and report the best feasible one.
        csv: Write the results of each agent on each instance or episode to this file.
        opponent: In a game, the opponent: an agent, or self. By default, the random agent.
            --greedy also applies to an opponent that is a policy.
        opponent_checkpoint: The step count of the opponent's checkpoint. Without --opponent, the
            opponent is that checkpoint of this run.
        opening: The number of random actions that start an episode. In a game, each opening is
            repeated with the policy as each player.
        search: The number of search simulations for each action of the policy.
        seed: The seed of the episodes.
        max_steps: An episode with more steps is an error.
        json: Print one JSON object.
    """
    from rlx.runs.report import tables

    options: dict[str, Any] = {
        "episodes": episodes,
        "greedy": greedy,
        "search": search,
        "checkpoint": policy.checkpoint,
        "seed": seed,
        "max_steps": max_steps,
    }
    if baseline or instances or csv or best_of != 1:
        if opponent or opponent_checkpoint is not None or opening or not mask:
            raise ValueError(
                "--opponent, --opening and --no-mask cannot be combined with --baseline, "
                "--instances, --best-of or --csv"
            )
        run, index = policy.load_best_trial(quiet=json)
        comparison = rlx.runs.compare(
            run,
            baseline,
            instances=instances or None,
            best_of=best_of,
            lane=index,
            csv=csv,
            **options,
        )
        if json:
            report = {"players": comparison.summary(), "instances": comparison.names}
            arrays = {"returns": comparison.returns, "feasible": comparison.feasible}
            print(dumps(report | arrays, default=lambda array: array.tolist()))
        else:
            print(tables.format_comparison(comparison, bool(instances), run.env))
            if csv:
                print(f"Wrote {csv}")
        return
    run, indices = policy.load_trials()
    agent, label = _load_opponent(run, indices, opponent, opponent_checkpoint)
    report = rlx.runs.evaluate(
        run, use_mask=mask, lanes=indices, opponent=agent, opening=opening, **options
    )
    if json:  # a swept value may be infinite, which JSON can hold only as a string
        print(dumps(loads(dumps(report), parse_constant=str)))
    else:
        print(tables.format_evaluation(report, label, run.env))


def _load_opponent(
    run: "rlx.runs.Run", indices: list[int], name: str | None, checkpoint: int | None
) -> tuple[Any, str]:
    """Return the opponent and its label. Without `name`, `checkpoint` refers to `run`."""
    from rlx.runs.agents import find_run_reference, require_same_game

    reference = find_run_reference(run.env, name)
    if not reference and checkpoint is None:
        return name, name or "a random-legal player"
    path, steps = reference or (name, None)
    opponent_run = rlx.runs.load(path, **run.env_args) if path else run
    require_same_game(opponent_run, run.config.env)
    index = opponent_run.best(None if path else indices)
    steps = steps if checkpoint is None else checkpoint
    policy = opponent_run.policy(index, steps)
    steps = opponent_run.get_default_checkpoint(index) if steps is None else steps
    return policy, f"{opponent_run.path} ({opponent_run.lanes[index]}) at {steps:,} steps"


def rate_agents(
    agents: Annotated[tyro.conf.Positional[list[str]], tyro.conf.arg(metavar="AGENT...")],
    env: str | None = None,
    env_arg: KeyValuePairs = (),
    checkpoints: bool = False,
    games: int = 400,
    opening: int | None = None,
    greedy: bool = True,
    search: int = 0,
    seed: int = 0,
    max_steps: int = 100_000,
    out: Path | None = None,
    json: bool = False,
    explicit_flags: ExplicitFlags = frozenset(),
) -> None:
    """Run a round robin, print Elo ratings with confidence intervals and scores, and plot them.

    Args:
        agents: Run directories, DIR@STEPS, random, named agents of the game, or
            my_file.py:function.
        env: The game. By default, that of the first run.
        env_arg: An argument of the game, which overrides the value used in training.
        checkpoints: Rate every checkpoint of each run. For a single run this is the default, and
            the random agent is added.
        games: The number of games for each pair of agents.
        opening: The number of random actions that start a game. By default up to 4, and 0 in a
            game with hidden information.
        greedy: Policies take their most probable action. In a game with hidden information they
            sample by default.
        search: The number of search simulations for each action of a policy.
        seed: The seed of the games.
        max_steps: A game with more steps is an error.
        out: The image file. By default, ratings.png in the first run directory, or else in the
            working directory.
        json: Print one JSON object.
    """
    from rlx.runs.agents import find_run_reference
    from rlx.runs.report.tables import format_ratings
    from rlx.runs.storage.outputs import resolve_output_path

    references = filter(None, (find_run_reference(None, agent) for agent in agents))
    path = out or Path(next(references, ".")[0], "ratings.png")
    path = resolve_output_path(path if path.suffix or not path.name else path.with_suffix(".png"))
    ratings = rlx.runs.rate(
        agents,
        env,
        env_args=parse_pairs(env_arg),
        games=games,
        opening=opening,
        greedy=greedy if "greedy" in explicit_flags else None,
        search=search,
        checkpoints=checkpoints,
        seed=seed,
        max_steps=max_steps,
    )
    if json:
        print(dumps(ratings._asdict(), default=lambda array: array.tolist()))
    else:
        print(format_ratings(ratings))
    rlx.runs.plot_ratings(ratings, path)  # after printing, so that a write error loses no result
    if not json:
        print(f"Wrote {path}")
