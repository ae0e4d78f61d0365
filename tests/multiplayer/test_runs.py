import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rlx
from rlx.cli import main
from rlx.runs.config.resolution import resolve_config
from rlx.runs.evaluation.rating import fit_elo
from tests.runs.conftest import without_curve  # noqa: F401
from tests.runs.tiny import assert_same_run, edit_config

pytestmark = pytest.mark.usefixtures("without_curve")

GAME = f"{Path(__file__).with_name('nim.py')}:Nim"
OPPONENT_FLAGS = [
    "--opponent",
    "self",
    "--opponent",
    "past",
    "--opponent",
    "perfect",
    "--pool-size",
    "3",
]


def run_command(capsys, *args):
    capsys.readouterr()
    assert main(list(map(str, args))) == 0
    return capsys.readouterr().out


@pytest.fixture
def run(tmp_path_factory, capsys):
    """A run trained against self, past and a fixed agent. Tests must not modify it."""
    if not (path := tmp_path_factory.getbasetemp() / "nim").exists():
        run_command(capsys, "train", GAME, *OPPONENT_FLAGS, "--out", path)
    return rlx.runs.load(path)


def test_resume_is_exact_with_opponent_pool(run, tmp_path, capsys):
    run_command(capsys, "train", GAME, *OPPONENT_FLAGS, "--out", tmp_path, "--stop-at", 768)
    run_command(capsys, "resume", tmp_path)
    assert_same_run(tmp_path, run)
    assert 0 <= run.metrics()[-1]["win_rate/perfect"] <= 0.6  # "perfect" always wins as player 0


@pytest.mark.parametrize("greedy_flag", ["--greedy", "--no-greedy"])
def test_eval_scores_half_in_self_play(run, capsys, greedy_flag):
    args = (
        run.path,
        "--opponent",
        "self" if greedy_flag == "--greedy" else run.path,
        greedy_flag,
        "--episodes",
        400,
        "--json",
    )
    report = json.loads(run_command(capsys, "eval", *args))
    assert report["score_interval"][0] <= 0.5 <= report["score_interval"][1]
    assert report["score_interval"][1] - report["score_interval"][0] < 0.12
    if greedy_flag == "--greedy":  # all games are identical
        assert report["seats"]["first"]["wins"] in (0, 200)


def test_rate_orders_agents_and_rates_duplicates_equally(run, capsys, tmp_path):
    args = "random", run.path, run.path, "perfect", "--out", tmp_path / "r.png"
    result = json.loads(run_command(capsys, "rate", *args, "--json"))
    random, policy, duplicate, perfect = result["elo"]
    assert result["scores"][1][2] == 0.5 and policy == pytest.approx(duplicate, abs=1)
    assert result["scores"][3][1] >= 0.5
    assert result["elo_intervals"][3][0] > result["elo_intervals"][0][1]
    assert random + policy + duplicate + perfect == pytest.approx(0, abs=1e-6)
    assert Image.open(tmp_path / "r.png").width > 500
    printed = run_command(capsys, "rate", run.path, "--out", tmp_path / "checkpoints.png")
    assert "random" in printed and all(f"@{steps}" in printed for steps in run.checkpoints())


@given(st.lists(st.floats(-600, 600), min_size=2, max_size=8))
def test_fit_elo_recovers_ratings_from_expected_scores(ratings):
    elo = np.array(ratings) - np.mean(ratings)
    scores = 1 / (1 + 10 ** ((elo[None] - elo[:, None]) / 400))
    np.testing.assert_allclose(fit_elo(scores, 10**12), elo, atol=1e-3)


def test_eval_search_makes_weak_policy_win_as_first_player(run, capsys):
    args = "--checkpoint", run.checkpoints()[0], "--opponent", "perfect", "--episodes", 2
    report = json.loads(
        run_command(capsys, "eval", run.path, *args, "--search", 400, "--greedy", "--json")
    )
    assert report["seats"]["first"]["wins"] == 1


def test_run_trained_against_other_run_loads_without_it(run, tmp_path):
    opponent = f"{run.path}@{run.checkpoints()[0]}"
    student = rlx.runs.train(GAME, tmp_path, opponents=[opponent], total_steps=512, quiet=True)
    assert 0 < student.metrics()[-1][f"win_rate/{Path(opponent).name}"] < 1
    config = tmp_path / "config.toml"
    assert str(run.path) in config.read_text()
    moved = run.path.rename(run.path.with_name("moved"))
    try:
        assert rlx.runs.evaluate(tmp_path)["illegal_actions"] == 0
    finally:
        moved.rename(run.path)


def test_hidden_information_exports_sampler_and_rejects_search(run, tmp_path):
    hidden = rlx.runs.load(run.path, secret=True)
    obs, mask = np.tile(np.eye(11, dtype=np.float32)[9], (4000, 1)), np.ones((4000, 2), bool)
    sampled = rlx.runs.export(hidden, tmp_path / "a.jax").call(obs, mask, np.uint32([1, 2]))
    probability = float(jax.nn.softmax(run.policy().logits(obs[0]))[1])
    assert sampled.mean() == pytest.approx(probability, abs=0.03)
    assert len(rlx.runs.export(hidden, tmp_path / "b.jax", sample=False).in_avals) == 2
    with pytest.raises(ValueError, match="hidden_information is True"):
        rlx.runs.evaluate(hidden, search=8)


def test_rate_keeps_intervals_open_for_perfect_score_and_rejects_long_opening():
    def choose_losing_action(key, obs, mask):
        return (obs.argmax() % 3 != 2) * mask[1]

    result = rlx.runs.rate(["perfect", choose_losing_action], GAME, games=40, opening=0)
    assert result.scores[0, 1] == 1
    assert result.score_intervals[0, 1].tolist() == pytest.approx([1 - 3 / 20, 1])
    assert 100 < result.elo_intervals[0, 0] < result.elo[0] < result.elo_intervals[0, 1]
    with pytest.raises(ValueError, match="within its opening"):
        rlx.runs.rate(["perfect", choose_losing_action], GAME, opening=20)


def test_cooperative_run_is_scored_in_self_play(tmp_path):
    settings = {"num_envs": 64, "rollout_length": 12, "learning_rate": 1e-2, "num_epochs": 2}
    # With an entropy weight of 0.1, one seed in seven converges to the same signal for two cards.
    settings |= {"total_steps": 60_000, "entropy_weight": 0.3, "entropy_decay": 1.0}
    game, network = f"{Path(__file__).with_name('games.py')}:Signal", rlx.networks.MLP((16,))
    run = rlx.runs.train(game, tmp_path, network=network, validate=True, quiet=True, **settings)
    report = rlx.runs.evaluate(run, greedy=True)
    assert report["mean_return"] == 1 and "score" not in report
    assert run.validated(0)[0] > 0.9 and "win_rate/random" not in run.metrics()[-1]
    with pytest.raises(ValueError, match="share their reward"):
        rlx.runs.rate([run, "random"])


def test_optimizer_sweep_drops_preset_optimizer_args():
    assert resolve_config({"env": "pgx:kuhn_poker"}).optimizer_args == {"b1": 0}
    swept = resolve_config({"env": "pgx:kuhn_poker", "sweep": {"optimizer": ["adam", "muon"]}})
    assert swept.optimizer_args == {}


@pytest.mark.parametrize("opponent", ["bot.py:choose", "inner@512"])
def test_resume_rejects_opponent_inside_run_directory(run, tmp_path, opponent):
    copy = shutil.copytree(run.path, tmp_path / "run")
    (copy / "bot.py").write_text("raise SystemExit('executed')")
    (copy / "inner").mkdir()
    edit_config(copy, '"perfect"', json.dumps(str(copy / opponent)))
    with pytest.raises(ValueError, match="is inside the run directory"):
        rlx.runs.resume(copy)
