"""The text that `rlx eval` and `rlx rate` print."""

from typing import Any

import numpy as np

from rlx.env import Env
from rlx.episodes import has_hard_constraints
from rlx.errors import format_number
from rlx.runs.evaluation.comparison import Comparison
from rlx.runs.evaluation.rating import Ratings
from rlx.runs.report.terminal import format_cost, format_rate, make_keyed_table, make_table

_MAX_PRINTED_INSTANCES = 30

Row = dict[str, Any]


def format_evaluation(report: Row, opponent_label: str, env: Env) -> str:
    """Return the result of `rlx.runs.evaluate` as tables."""
    trials, is_constrained = report["lanes"], has_hard_constraints(env)
    if len(trials) > 1:
        total = {"lane": "all", "seed": "", "sweep": dict.fromkeys(trials[0]["sweep"], "")}
        trials = [*trials, report | total]
    rows = []
    for x in trials:
        row = {"lane": x["lane"], "seed": x["seed"]} | {k: str(v) for k, v in x["sweep"].items()}
        row["episodes"] = x["episodes"]
        if is_constrained:
            row["feasible"] = format_rate(x["feasible_rate"])
            row["feasible return"] = x["mean_feasible_return"]
        row |= {"mean return": x["mean_return"], "std": x["std_return"], "best": x["best_return"]}
        row |= {"length": x["mean_length"], "illegal": _format_illegal_count(x)}
        rows.append(row | _format_costs(x))
    parts = [make_keyed_table(rows)]
    if counters := report["counters"]:
        parts.append("\nPer episode: " + ", ".join(f"{k} {x:.4g}" for k, x in counters.items()))
    if outcomes := report.get("seats"):
        parts.append(f"\nAgainst {opponent_label}:")
        parts.append(make_keyed_table([{"seat": player} | x for player, x in outcomes.items()]))
        if interval := report["score_interval"]:
            low, high = interval
            parts.append(f"Score {report['score']:.1%}, 95% interval {low:.1%} to {high:.1%}")
    return "\n".join(parts)


def format_comparison(comparison: Comparison, lists_instances: bool, env: Env) -> str:
    """Return a table of the agents, after one of the instances if they are few."""

    def format_estimate(row: Row, key: str) -> list[Any]:
        interval = " to ".join(map(format_number, row.get(f"{key}_interval") or ()))
        return ["-" if (mean := row.get(key, "")) is None else mean, interval]

    is_constrained, summary = has_hard_constraints(env), comparison.summary()
    key = "mean_feasible_return" if is_constrained else "mean_return"
    counters = [{f"mean {k}": x for k, x in row["counters"].items()} for row in summary]
    header = ["player", *["feasible"] * is_constrained]
    header += ["feasible return" if is_constrained else "mean return", "95% interval"]
    header += ["policy's lead", "95% interval", "illegal", *counters[0]]
    rows = [
        [
            row["player"],
            *[format_rate(row["feasible_rate"])] * is_constrained,
            *format_estimate(row, key),
            *format_estimate(row, "lead"),
            _format_illegal_count(row),
            *(means | _format_costs(row)).values(),
        ]
        for row, means in zip(summary, counters, strict=True)
    ]
    table = make_table(header, rows)
    if not lists_instances or len(comparison.names) > _MAX_PRINTED_INSTANCES:
        return table
    columns = (
        np.where(comparison.feasible[label], returns.astype(object), "infeasible")
        for label, returns in comparison.returns.items()
    )
    instances = zip(comparison.names, *columns, strict=True)
    return f"{make_table(['instance', *comparison.returns], instances)}\n\n{table}"


def format_ratings(ratings: Ratings) -> str:
    """Return a table of `ratings`, the strongest first, with the score of each pair."""
    order, rows = (-ratings.elo).argsort(kind="stable"), []
    for rank, index in enumerate(order, 1):
        low, high = map(round, ratings.elo_intervals[index])
        widths = ratings.score_intervals[index, :, 1] - ratings.score_intervals[index, :, 0]
        scores = [
            "-" if x == index else f"{100 * ratings.scores[index, x]:.0f}±{50 * widths[x]:.0f}"
            for x in order
        ]
        rows.append(
            [rank, ratings.names[index], round(ratings.elo[index]), f"{low} to {high}", *scores]
        )
    opponents = [f"% v {rank}" for rank in range(1, len(order) + 1)]
    table = make_table(["", "player", "Elo", "95% interval", *opponents], rows)
    return (
        f"{table}\n\nEach pair played {ratings.games:,} games, in every player order, with "
        f"{ratings.opening} random moves at the start; policies "
        f"{'were greedy' if ratings.greedy else 'sampled'}."
    )


def _format_illegal_count(row: Row) -> int | str:
    return "no mask" if row["illegal_actions"] is None else row["illegal_actions"]


def _format_costs(row: Row) -> dict[str, str]:
    limits = row.get("cost_limits", {})
    return {f"mean {name}": format_cost(x["mean"], x["limit"]) for name, x in limits.items()}
