"""Selecting the best trial of a run."""

import csv
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.runs.scoring import head_to_head
from rlx.runs.storage.checkpoints import CheckpointStore
from tests.runs.tiny import ROOT, edit_config, read_final_arrays


class Nim(rlx.Env):
    """Players take 1 or 2 of 6 stones, and the last stone wins. Player 1 can force a win."""

    action_space = rlx.spaces.Discrete(2)
    num_players = 2

    def reset(self, key):
        return self._make_timestep(6, 0)

    def step(self, key, state, action):
        return self._make_timestep(state[0] - action - 1, 1 - state[1])

    def _make_timestep(self, stones, player):
        obs, mask, done = jax.nn.one_hot(stones, 7), jnp.arange(2) < stones, stones == 0
        return (stones, player), rlx.TimeStep(obs, mask, 1.0 * done, done, player=player)


@pytest.fixture(scope="module")
def game_run(tmp_path_factory):
    """A run in which trials 0 and 1 are nearly untrained, and trials 2 and 3 are trained."""
    return rlx.runs.train(
        f"{__file__}:Nim",
        tmp_path_factory.mktemp("game"),
        network_args={"hidden": []},
        seeds=2,
        sweep={"learning_rate": [1e-6, 0.1]},
        total_steps=6400,
        num_envs=16,
        rollout_length=8,
        num_epochs=1,
        num_minibatches=1,
        log_points=2,
        milestones=1,
        quiet=True,
    )


def rewrite_checkpoint(run, change):
    """Apply `change` to the arrays of the newest checkpoint of `run`."""
    store, arrays = CheckpointStore(run / "checkpoints"), read_final_arrays(run)
    steps = store.list_steps()[-1]
    shutil.rmtree(store.path / str(steps))
    store.save_checkpoint(steps, change(arrays))


def test_best_ranks_game_trials_by_matches_not_by_return(game_run):
    untrained, trained = rlx.runs.summarize(game_run)
    assert untrained.final_return > trained.final_return + 0.5
    assert game_run.best() == trained.best_lane == rlx.runs.load(game_run.path).best()
    assert game_run.policy().logits(np.eye(7)[[4, 5]]).argmax(-1).tolist() == [
        0,
        1,
    ]  # leaves 3 stones
    with (game_run.path / "summary.csv").open() as file:
        assert [row["best_lane"] for row in csv.DictReader(file)][1] == str(game_run.best())


@pytest.mark.parametrize("strong_index", range(4))
def test_best_finds_strongest_trial_at_any_index_in_three_matches(
    game_run, tmp_path, strong_index, monkeypatch
):
    path, matches = shutil.copytree(game_run.path, tmp_path / "run"), []
    order = np.where(np.arange(4) == strong_index, 3, 0)
    rewrite_checkpoint(path, lambda arrays: {name: x[order] for name, x in arrays.items()})
    monkeypatch.setattr(
        "rlx.runs.run.is_stronger",
        lambda *agents: matches.append(1) or head_to_head.is_stronger(*agents),
    )
    assert rlx.runs.load(path).best() == strong_index and len(matches) == 3
    assert rlx.runs.summarize(path)[strong_index // 2].best_lane == strong_index


def test_summarize_omits_best_trial_if_game_code_is_missing(game_run, tmp_path):
    path = shutil.copytree(game_run.path, tmp_path / "run")
    edit_config(path, "test_best.py", "gone.py")
    assert [result.best_lane for result in rlx.runs.summarize(path)] == [None, None]


def test_policy_defaults_to_trial_with_highest_return(swept_run):
    best = int(np.argmax([row["episode_return"] for row in swept_run.metrics()[-12:]]))
    assert swept_run.best() == best > 0
    expected = read_final_arrays(swept_run)["params.Dense_0.kernel"][best]
    np.testing.assert_array_equal(swept_run.policy().params["Dense_0"]["kernel"], expected)


def test_best_selects_failed_trial_only_if_all_failed(swept_run, tmp_path):
    path = shutil.copytree(swept_run.path, tmp_path / "run")
    error_codes = np.where(np.arange(12) == 1, 0, 3).astype(
        np.int32
    )  # trial 1 has the lower reward
    rewrite_checkpoint(path, lambda arrays: arrays | {"fault": error_codes})
    run = rlx.runs.load(path)
    assert run.best() == 1
    assert run.best([0, 4]) == 4


def test_best_skips_trial_without_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    path = shutil.copytree("tests/runs/data/kinds_1/two_programs", tmp_path / "run")
    rows = rlx.runs.read_metrics(path)
    rows = [row | {"episodes": 1, "episode_return": -1.0 * row["lane"]} for row in rows]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert rlx.runs.load(path).best() == 0
    shutil.rmtree(path / "checkpoints/64")
    run = rlx.runs.load(path)
    assert run.best() == 1 and run.checkpoints() == [64]
