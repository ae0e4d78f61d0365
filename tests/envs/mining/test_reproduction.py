"""The measures and report of scripts/reproduce_masking.py, and the configs in configs/."""

import json
import math
from pathlib import Path

import jax
import numpy as np
import pytest

import rlx
from papers import masking as reproduce_masking
from papers import masking_published as published
from papers import masking_report as report
from papers.masking_measures import COUNTERS, compute_measures, compute_recent_mean
from rlx.runs.config.building import build_trainer
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.schema import read_toml
from rlx_envs.mining import Mining
from tests.envs.mining.recordings import KEY

CONFIGS = sorted((Path(__file__).parents[3] / "configs").glob("mining-*.toml"))


def make_metric_rows(*episodes_and_returns):
    return [
        {"steps": 100_000 * index, "episodes": episodes, "episode_return": mean, "approx_kl": 0.01}
        | {f"episode_{name}": mean and 2.0 for name in COUNTERS.values()}
        for index, (episodes, mean) in enumerate(episodes_and_returns, 1)
    ]


def test_compute_recent_mean_covers_last_ten_episodes():
    means = compute_recent_mean(
        make_metric_rows((4, 1.0), (0, None), (6, 6.0), (4, 11.0), (16, 3.0)), "return"
    )
    np.testing.assert_array_equal(means, [np.nan, np.nan, 4, 8, 3])


def test_compute_measures_reports_times_as_training_percentages():
    measures = compute_measures(
        make_metric_rows((5, 0.0), (5, 0.2), (5, 40.0), (5, 40.0), (5, 30.0))
    )
    assert (measures["t_first"], measures["t_solve"], measures["return"]) == (40, 80, 35)
    assert math.isnan(compute_measures(make_metric_rows((10, 39.9)))["t_solve"])


def test_format_cell_reports_unsolved_seed_count():
    seeds = [{"t_solve": 4.0}, {"t_solve": math.nan}, {"t_solve": 6.0}]
    assert report.format_cell(10, "masking", seeds, "t_solve") == "5.0%, 2 of 3 (10%)"
    assert report.format_cell(4, "penalty -1", seeds[1:2], "t_solve") == "never"


def test_study_reports_finished_runs_without_training(tmp_path):
    study = reproduce_masking.Study(maps=(10,), out=tmp_path)
    study.output_directory.mkdir()
    seeds = [compute_measures(make_metric_rows((10, 1.0), (10, 40.0)))]
    results = {"strategies": dict.fromkeys(published.RESULTS["return"], seeds), "device": "cpu"}
    for regime in reproduce_masking.REGIMES:
        (study.output_directory / f"10x10-{regime}.json").write_text(json.dumps(results))
    reproduce_masking.main(study)
    assert "40.00 (25.93)" in (study.output_directory / "table.md").read_text()
    assert (study.output_directory / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("size", "features"), [(4, 144), (10, 1152), (16, 4608), (24, 800)])
def test_paper_network_has_expected_feature_count(size, features):
    ppo = rlx.PPO(Mining(size, "paper"), **published.get_settings(size))
    obs = np.zeros((1, size, size, 27), np.float32)
    params = jax.eval_shape(lambda: ppo.network.init(KEY, obs, ppo.env.action_space))
    assert [leaf.shape for leaf in jax.tree.leaves(params)].count((features, 128)) == 2


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_shipped_config_builds(path):
    assert isinstance(build_trainer(resolve_config(read_toml(path))).env, Mining)
