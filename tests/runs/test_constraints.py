"""Hard constraints and cost limits in run directories and commands."""

import csv
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import rlx
from rlx.cli import main
from rlx.runs.storage.metrics import find_best_validation
from tests.runs.tiny import assert_same_run, edit_config

CLIFF = f"{Path(__file__).with_name('constrained.py').resolve()}:Cliff"
LIMITED = {"cost_limits": {"fuel": 0.5}, "log_points": 10, "quiet": True}


def read_csv(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Trial 0 does not learn, so it has the higher return and fails a third of its episodes."""
    path, sweep = tmp_path_factory.mktemp("constraints") / "run", {"learning_rate": [1e-9, 0.1]}
    return rlx.runs.train(CLIFF, path, sweep=sweep, **LIMITED)


def test_summary_and_best_trial_prefer_feasible_result(swept):
    untrained, trained = rlx.runs.summarize(swept)
    assert untrained.final_return > trained.final_return
    assert untrained.feasible_rate == pytest.approx(2 / 3, abs=0.15)
    assert trained.feasible_rate > 0.95 and swept.best() == 1
    row = read_csv(swept.path / "summary.csv")[0]
    assert float(row["feasible_rate"]) == untrained.feasible_rate
    assert (float(row["final_fuel"]), 0.5) == untrained.costs["fuel"]
    assert row["fuel_limit_met"] == "False"


def test_plot_adds_feasible_rate_and_limited_cost(swept):
    axes = rlx.runs.plot(swept).axes
    assert [x.get_ylabel() for x in axes] == ["episode return", "feasible rate", "episode fuel"]
    assert [0.5, 0.5] in [list(line.get_ydata()) for line in axes[2].lines]


def test_eval_reports_feasible_rate_counters_and_limits(swept, capsys):
    assert main(["eval", str(swept.path), "--episodes", "1000", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)["lanes"][0]
    expected = {"feasible_rate": 2 / 3, "mean_fuel": 1, "mean_feasible_return": 0.5}
    assert {key: report[key] for key in expected} == pytest.approx(expected, abs=0.06)
    assert report["best_return"] == 1
    assert report["cost_limits"]["fuel"]["mean"] == report["mean_feasible_return"]
    assert report["cost_limits"]["fuel"]["limit"] == 0.5
    assert main(["eval", str(swept.path), "--episodes", "1000"]) == 0
    output = capsys.readouterr().out
    assert f"{100 * report['feasible_rate']:g}%" in output and "(limit 0.5" in output


def test_comparison_reports_feasibility_of_each_agent(swept, tmp_path, capsys):
    flags = ["--lane", "0", "--baseline", "reckless", "--baseline", "safe"]
    assert main(["eval", str(swept.path), *flags, "--csv", str(tmp_path / "a.csv"), "--json"]) == 0
    _, reckless, safe = json.loads(capsys.readouterr().out)["players"]
    assert (reckless["feasible_rate"], reckless["lead"], reckless["mean_fuel"]) == (0, None, 2)
    assert reckless["cost_limits"] == {"fuel": {"limit": 0.5, "mean": 2, "met": False}}
    assert safe["cost_limits"]["fuel"]["met"]
    rows = read_csv(tmp_path / "a.csv")
    assert {(x["policy"], x["policy feasible"], x["policy fuel"]) for x in rows} == {
        ("0.0", "1", "0.0"),
        ("1.0", "1", "1.0"),
        ("2.0", "0", "2.0"),
    }
    feasible_returns = [float(x["policy"]) for x in rows if x["policy feasible"] == "1"]
    assert safe["lead"] == pytest.approx(np.mean(feasible_returns))
    assert main(["eval", str(swept.path), *flags]) == 0
    assert "reckless" in (output := capsys.readouterr().out) and " 0% " in output


def test_best_of_selects_highest_feasible_return(swept):
    result = rlx.runs.compare(swept, ["reckless"], instances=[10.0, 20.0], best_of=100, lane=0)
    assert result.returns["policy"].tolist() == [11, 21]
    assert result.feasible["policy"].all() and not result.feasible["reckless"].any()


def test_validation_prefers_lower_violation_to_higher_return(tmp_path, without_curve):
    rows = rlx.runs.train(CLIFF, tmp_path, validate=True, **LIMITED).metrics()
    assert rows[-1]["validation_feasible_rate"] > 0.9 and "validation_violation" in rows[-1]
    candidates = [
        {"steps": steps, "validation_return": value, "validation_violation": violation}
        for steps, (value, violation) in enumerate([(1, 0), (2, 0), (9, 0.01), (1, 0)])
    ]
    assert find_best_validation(candidates)["steps"] == 1


def test_resume_is_exact_and_accepts_only_new_limit_values(tmp_path, without_curve):
    expected = rlx.runs.train(CLIFF, tmp_path / "whole", **LIMITED)
    rlx.runs.train(CLIFF, tmp_path / "run", stop_at=320, **LIMITED)
    assert_same_run(rlx.runs.resume(tmp_path / "run", quiet=True), expected)
    edit_config(tmp_path / "run", "fuel = 0.5", "fuel = 0.25")
    assert rlx.runs.load(tmp_path / "run").lanes[0].ppo.cost_limits == {"fuel": 0.25}
    edit_config(tmp_path / "run", "fuel = 0.25", "")
    with pytest.raises(ValueError, match=r"cost_limits\.fuel has changed"):
        rlx.runs.load(tmp_path / "run")


def test_swept_limits_share_program_and_unmet_limit_is_reported(tmp_path, capsys, without_curve):
    flags = ["--cost-limit", "fuel=1", "--sweep", "cost_limits.fuel=-1,5", "--out", str(tmp_path)]
    assert main(["train", CLIFF, *flags]) == 0
    output = capsys.readouterr()
    assert "cost limit fuel=-1 is not met" in output.err and "fuel=5 is not met" not in output.err
    assert "(limit -1, not met)" in output.out and "% feasible" in output.out
    run = rlx.runs.load(tmp_path)
    assert len(run.groups) == 1 and run.best() == 1


def test_none_removes_limit_of_preset():
    config = rlx.runs.config.resolution.resolve_config({}, {"env": "Inventory"})
    assert config.cost_limits == {"lost_sales": 56}
    layers = config.to_layer(), {"cost_limits": {"lost_sales": "None"}}
    ppo = rlx.runs.config.building.build_trainer(rlx.runs.config.resolution.resolve_config(*layers))
    assert ppo.all_extensions == ()


def test_save_stores_cost_limits(swept, tmp_path):
    ppo = swept.lanes[1].ppo
    path = rlx.runs.save(tmp_path / "saved", ppo, ppo.init(jax.random.key(0)))
    assert rlx.runs.load(path).lanes[0].ppo.cost_limits == {"fuel": 0.5}


def test_imitation_and_warm_start_keep_constraints(swept, tmp_path, without_curve):
    options = {"imitate": "safe", "imitation_steps": 64, "init_from": str(swept.path)}
    rows = rlx.runs.train(CLIFF, tmp_path, **options, **LIMITED).metrics()
    assert rows[0]["feasible_rate"] > 0.9 and rows[0]["cost_limit/fuel"] == 0.5
