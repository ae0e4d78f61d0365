"""Comparing a run's policy with baselines, on the same episodes or on a set of instances."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from rlx.env import Env
from rlx.episodes import has_hard_constraints
from rlx.errors import require_integer
from rlx.policy.agents import AgentLike
from rlx.policy.evaluation import MAX_STEPS, Evaluation
from rlx.policy.search import Searcher
from rlx.runs.agents import AgentSource, label_agents, load_agent
from rlx.runs.config.import_paths import PRESET
from rlx.runs.config.instances import Instances, enable_strict_instance, make_instance_envs
from rlx.runs.config.trials import apply_sweep_point
from rlx.runs.evaluation.episodes import count_illegal_actions, evaluate_in_batches
from rlx.runs.run import load
from rlx.runs.scoring.constraints import summarize_constraints
from rlx.runs.scoring.cooperation import concatenate_evaluations, score_agents
from rlx.runs.scoring.statistics import compute_mean_interval
from rlx.runs.storage.files import write_csv
from rlx.runs.storage.outputs import resolve_output_path, stage_outputs
from rlx.shaping import make_pytree_function

_POLICY_LABEL = "policy"


class Comparison(NamedTuple):
    """The result of `compare`. The run's policy has the label "policy".

    Attributes:
        names: The name of each instance or episode.
        returns: The returns of each agent, [len(names)], by label.
        illegal_actions: The count for each agent, or None if the environment has no mask.
        feasible: Whether each of those returns is from a feasible episode, by label.
        counters: The episode sums of `env.counters`, [len(names)], by label and then by name.
        cost_limits: The limits with which the policy was trained.
    """

    names: list[str]
    returns: dict[str, np.ndarray]
    illegal_actions: dict[str, int | None]
    feasible: dict[str, np.ndarray]
    counters: dict[str, dict[str, np.ndarray]]
    cost_limits: dict[str, float]

    def summary(self) -> list[dict[str, Any]]:
        """Return each agent's mean return, and as "lead" the policy's mean paired difference to it.

        Each mean has a 95% Student's t interval, which is None for a single instance. The lead is
        over the instances on which both are feasible, because an infeasible episode ends early.
        """
        return list(map(self._summarize_agent, self.returns))

    def _summarize_agent(self, label: str) -> dict[str, Any]:
        returns, feasible = self.returns[label], self.feasible[label]
        row = {"player": label} | _estimate_mean("mean_return", returns)
        if label != _POLICY_LABEL:
            differences = self.returns[_POLICY_LABEL] - returns
            row |= _estimate_mean("lead", differences[feasible & self.feasible[_POLICY_LABEL]])
        row["illegal_actions"] = self.illegal_actions[label]
        others = summarize_constraints(returns, feasible, self.counters[label], self.cost_limits)
        others |= _estimate_mean("mean_feasible_return", returns[feasible])
        return row | {key: value for key, value in others.items() if key not in row}


def compare(
    run: str | os.PathLike[str],
    baselines: Sequence[AgentSource] | Mapping[str, AgentSource] = (),
    *,
    instances: Instances | None = None,
    best_of: int = 1,
    episodes: int = 100,
    greedy: bool = False,
    search: int = 0,
    lane: int | None = None,
    checkpoint: int | None = None,
    seed: int = 0,
    csv: str | os.PathLike[str] | None = None,
    max_steps: int = MAX_STEPS,
) -> Comparison:
    """Evaluate the policy of `run` and each of `baselines` on the same instances or episodes.

    Args:
        run: A `Run`, or its directory.
        baselines: Agents, or a dictionary of them by label: run directories, functions or names.
        instances: Values for the environment's `instance` argument: a list of files or arrays,
            a .npz file, or a dictionary of arrays with a leading instance axis. If None, all
            agents run the same `episodes` seeded episodes.
        best_of: Run this many episodes on each instance, and report the best: a feasible one if
            there is any, with the highest return.
        episodes: The number of episodes, if `instances` is None.
        greedy: Policies take the most probable action instead of sampling.
        search: The number of search simulations for each action of the run's policy.
        lane: The index of the trial. By default, `run.best()`.
        checkpoint: The step count of a checkpoint. By default, as in `Run.policy`.
        seed: The seed of the episodes.
        csv: A file for the results, with one row for each instance or episode.
        max_steps: An episode with more steps is an error.

    Returns:
        The return of each agent on each instance or episode.
    """
    run, csv_path = load(run), resolve_output_path(csv, ".csv") if csv else None
    if require_integer("best_of", best_of, 1) > 1 and (greedy or instances is None):
        raise ValueError(f"best_of={best_of} needs instances and greedy=False")
    lane = run.best() if lane is None else lane
    policy, trial = run.policy(lane, checkpoint), run.lanes[lane]
    searcher = Searcher.of(trial.ppo.env, policy, search) if search else None
    agents: dict[str, AgentLike] = {_POLICY_LABEL: searcher or policy}
    for label, source in label_agents(baselines):
        if label in agents:
            raise ValueError(f"two agents have the label {label!r}: pass baselines as a dictionary")
        agents[label] = load_agent(trial.ppo.env, source, run.env_args)

    named_envs, episode_count = [("", trial.ppo.env)], episodes
    if instances is not None:
        env_args = enable_strict_instance(run.config, run.env_args)
        named_envs = make_instance_envs(run.config, trial.point, instances, env_args)
        episode_count = best_of

    def bind_potential(agent: AgentLike, env: Env) -> AgentLike:
        """Give the search the preset potential of `env`, which may be a closure over it."""
        uses_preset = apply_sweep_point(run.config, trial.point).potential == PRESET
        if not (searcher and agent is searcher and uses_preset):
            return agent
        potential = make_pytree_function(env.preset["potential"])
        return searcher.replace(policy=policy.replace(potential=potential))

    def evaluate_on_all_envs(agent: AgentLike, opponent: str | None) -> Evaluation:
        options = {"greedy": greedy, "max_steps": max_steps, "opponent": opponent}
        return concatenate_evaluations(
            evaluate_in_batches(env, bind_potential(agent, env), episode_count, seed, **options)
            for _, env in named_envs
        )

    scores = score_agents(named_envs[0][1], list(agents.values()), evaluate_on_all_envs)
    evaluations = dict(zip(agents, scores.evaluations, strict=True))
    names = [name for name, _ in named_envs]
    if instances is None:
        names = [f"episode {index}" for index in range(int(episodes))]
    has_mask = trial.ppo.env.mask_source is not None
    best = {label: _select_best_episodes(x, len(names)) for label, x in evaluations.items()}
    comparison = Comparison(
        names,
        {label: np.array(x.returns, float) for label, x in best.items()},
        {label: count_illegal_actions(x, has_mask) for label, x in evaluations.items()},
        {label: np.array(x.feasible) for label, x in best.items()},
        {label: jax.tree.map(np.float64, x.counters) for label, x in best.items()},
        trial.ppo.active_cost_limits,
    )
    if csv_path:
        with stage_outputs(csv_path, "eval") as staged_path:
            write_csv(staged_path, _make_csv_rows(comparison, has_hard_constraints(trial.ppo.env)))
    return comparison


def _select_best_episodes(evaluation: Evaluation, instance_count: int) -> Evaluation:
    """Return the best of each instance's consecutive episodes, by feasibility and then return."""
    keys = [x.reshape(instance_count, -1) for x in (evaluation.returns, evaluation.feasible)]
    indices = np.lexsort(keys)[:, -1] + np.arange(instance_count) * keys[0].shape[1]
    return jax.tree.map(lambda x: x[indices], evaluation)


def _make_csv_rows(comparison: Comparison, includes_feasible: bool) -> list[Sequence[Any]]:
    columns = list(comparison.returns.items())
    columns += [(f"{k} feasible", x) for k, x in comparison.feasible.items() if includes_feasible]
    for label, counters in comparison.counters.items():
        columns += [(f"{label} {name}", totals) for name, totals in counters.items()]
    values = (
        [int(x) if isinstance(x, bool) else float(f"{x:.9g}") for x in column.tolist()]
        for _, column in columns
    )
    return [
        ["instance", *(name for name, _ in columns)],
        *zip(comparison.names, *values, strict=True),
    ]


def _estimate_mean(name: str, values: np.ndarray) -> dict[str, Any]:
    mean = float(values.mean()) if len(values) else None
    return {name: mean, f"{name}_interval": compute_mean_interval(values)}
