"""The output of a run: a header for each group of trials, and the final summary."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh
from rich.console import Console

from rlx.backend import get_backend
from rlx.errors import format_number
from rlx.ppo.constraints.violation import is_limit_met
from rlx.ppo.metrics import FEASIBLE_RATE, WIN_RATE_PREFIX
from rlx.runs.config.schema import Config
from rlx.runs.config.trials import TrialGroup
from rlx.runs.engine.devices import describe_mesh
from rlx.runs.report.results import Result, summarize
from rlx.runs.report.terminal import format_cost, format_rate, make_keyed_table
from rlx.runs.run import Run
from rlx.runs.storage.files import write_csv
from rlx.runs.storage.metrics import (
    VALIDATION_FEASIBLE_RATE,
    compute_final_costs,
    get_cost_limits,
    group_by_trial,
)
from rlx.runs.storage.run_directory import CURVE_FILE, SUMMARY_FILE

TABLE_CAPTION = "Interquartile means over seeds, at the end; mean return is over all episodes."

logger = logging.getLogger("rlx")


def print_group_header(
    console: Console, config: Config, group: TrialGroup, mesh: Mesh, steps: int
) -> None:
    """Print the trials, devices and mask source of `group`, which starts at `steps`."""
    ppo, trials = group[0].ppo, str(group[0])
    if len(group) > 1:
        seeds = f"seeds {group[0].seed} to {group[-1].seed}"
        trials = f"{len(group)} trials" if config.sweep else seeds
    verb, suffix = ("Resuming", f", from step {steps:,}") if steps else ("Training", "")
    console.print(f"{verb} {config.env} on {describe_mesh(mesh)}: {trials}{suffix}")
    if get_backend().prefers_large_batches:
        names = "num_envs", "rollout_length", "num_epochs", "num_minibatches", "total_steps"
        settings = [f"{name}={getattr(ppo, name)}" for name in (*names, "learning_rate")]
        console.print(f"Settings on this accelerator: {', '.join(settings)}")
    regime = "" if ppo.masking == "masked" else f', with masking "{ppo.masking}"'
    console.print(
        "The environment has no mask, so every action is allowed"
        if ppo.env.mask_source is None
        else f"The mask comes from {ppo.env.mask_source}{regime}"
    )


def write_summary(run: Run, console: Console, seconds: float) -> None:
    """Write the learning curve and summary.csv to the directory of `run`, and print its results."""
    results = summarize(run)
    has_curve = bool(results) and _write_curve(run)
    if results:
        rows = list(map(_make_csv_row, results))
        header = list({key: None for row in rows for key in row})
        write_csv(run.path / SUMMARY_FILE, [header, *([*map(x.get, header)] for x in rows)])
        console.print(_format_results(results, run.config.num_trials))
    _warn_of_unmet_limits(run)
    if run.config.has_validation and (best := run.validated(index := run.best())):
        suffix = f" of trial {index}" * (run.config.num_trials > 1)
        row = next(x for x in run.metrics() if (x["lane"], x["steps"]) == (index, best[1]))
        rate = row.get(VALIDATION_FEASIBLE_RATE)
        result = format_number(best[0]) + (
            "" if rate is None else f", {format_rate(rate)} feasible"
        )
        console.print(f"Best validation return {result}, at {best[1]:,} steps{suffix}")
    if run.env.num_players > 1 and not run.env.is_cooperative:
        _print_win_rates(run, console)
    steps = max(max(run.checkpoints(group[0].number), default=0) for group in run.groups)
    curve = f", with the learning curve in {run.path / CURVE_FILE}" if has_curve else ""
    console.print(
        f"At {steps:,} steps after {seconds:.1f} s, compilation included\nWrote {run.path}{curve}"
    )


def format_results_table(results: Sequence[Result]) -> str:
    """Return `results` as a table, with a column of step counts only if they differ."""
    swept_keys = list({key: None for result in results for key in result.point})
    shows_steps = len({result.steps for result in results}) > 1
    rows: list[dict[str, Any]] = [
        {key: str(x.point.get(key, "")) for key in swept_keys}
        | ({"steps": f"{x.steps:,}"} if shows_steps else {})
        | {"seeds": x.seeds}
        | _format_constraints(x)
        | {
            "return": x.final_return,
            "95% interval": " to ".join(map(format_number, (x.low, x.high)))
            if x.seeds > 1
            else "-",
            "length": x.final_length,
            "mean return": x.mean_return,
            "illegal": "no mask" if x.illegal_actions is None else f"{x.illegal_actions:,}",
            "best lane": "-" if x.best_lane is None else x.best_lane,
        }
        for x in results
    ]
    return make_keyed_table(rows)


def _format_constraints(result: Result) -> dict[str, str]:
    rate = result.feasible_rate
    costs = {f"mean {name}": format_cost(*pair) for name, pair in result.costs.items()}
    return costs if rate is None else {"feasible": format_rate(rate)} | costs


def _make_csv_row(result: Result) -> dict[str, Any]:
    row = result.point | result._asdict()
    for name, (cost, limit) in row.pop("costs").items():
        row |= {f"final_{name}": cost, f"{name}_limit_met": is_limit_met(cost, limit)}
    return {k: x for k, x in row.items() if k != "point" and (k, x) != (FEASIBLE_RATE, None)}


def _warn_of_unmet_limits(run: Run) -> None:
    """Warn for each trial, because an average over seeds could hide one."""
    if not any(trial.ppo.active_cost_limits for trial in run.lanes):
        return
    for index, rows in group_by_trial(run.metrics()).items():
        limits = get_cost_limits(rows)
        for name, cost in compute_final_costs(rows).items():
            if math.isnan(cost):
                logger.warning("the cost limit on %s is unverified: no episode has ended", name)
            elif not is_limit_met(cost, limits[name]):
                logger.warning(
                    "the cost limit %s=%g is not met by %s, whose final mean is %s: train for "
                    "longer, or raise the limit if no policy can meet it",
                    *(name, limits[name], run.lanes[index], format_number(cost)),
                )


def _format_results(results: Sequence[Result], trial_count: int) -> str:
    if trial_count > 1:
        return f"\n{format_results_table(results)}\n{TABLE_CAPTION}"
    result, count = results[0], results[0].illegal_actions
    illegal = "no mask" if count is None else f"{count:,} illegal actions"
    if not result.seeds:
        return f"No episode has ended; {illegal}"
    constraints = "".join(f", {key} {x}" for key, x in _format_constraints(result).items())
    return (
        f"Final return {format_number(result.final_return)}, episode length "
        f"{format_number(result.final_length)}, {illegal}{constraints}"
    )


def _print_win_rates(run: Run, console: Console) -> None:
    """Print the newest win rate of the best trial against each opponent."""
    best_index = run.best()
    win_rates = {
        key.removeprefix(WIN_RATE_PREFIX): value
        for row in run.metrics()
        for key, value in row.items()
        if row["lane"] == best_index and key.startswith(WIN_RATE_PREFIX) and value is not None
    }
    if win_rates:
        console.print("Wins", ", ".join(f"{x:.0%} against {name}" for name, x in win_rates.items()))


def _write_curve(run: Run) -> bool:
    """Write the learning curve, and return False if that would overwrite a user's file."""
    from rlx.runs.report.curves import plot

    try:
        plot(run, out=run.path / CURVE_FILE, title=run.config.env.rpartition(":")[2])
    except FileExistsError:  # training has succeeded, so this is not an error
        logger.warning("%s was changed outside rlx, so it is not replaced", run.path / CURVE_FILE)
        return False
    return True
