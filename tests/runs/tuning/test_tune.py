"""Whole searches. A simulated clock makes them independent of the machine's speed."""

import csv
import json
import math
import shutil
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import rlx
from rlx.backend import get_backend
from rlx.cli import main
from rlx.registry import load_object
from rlx.runs.engine.compiled import CompiledGroup
from rlx.runs.tuning import budget, launch, program
from rlx.runs.tuning.history import START, History
from tests.runs.tiny import assert_same_run

SOURCE = Path(__file__).with_name("problems.py").resolve()
BANDIT = f"{SOURCE}:Bandit"
FIXED = {"num_envs": 4, "num_epochs": 1, "normalize_advantages": True}  # so that no variant is left
COMPILE_SECONDS, UPDATE_SECONDS = 5.0, 0.1

pytestmark = pytest.mark.usefixtures("without_curve")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A clock that advances only when a program is compiled or updates. It may send a SIGTERM."""
    clock = SimpleNamespace(now=0.0, signal_time=math.inf, compile_count=0)
    compile_programs, start_updates = CompiledGroup._compile_programs, CompiledGroup.start_updates

    def compile_with_delay(self, *args):
        clock.now += COMPILE_SECONDS
        clock.compile_count += 1
        compile_programs(self, *args)

    def update_with_delay(self, state, count):
        clock.now += UPDATE_SECONDS * count
        if clock.now > clock.signal_time:
            clock.signal_time = math.inf
            signal.raise_signal(signal.SIGTERM)
        return start_updates(self, state, count)

    monkeypatch.setattr(CompiledGroup, "_compile_programs", compile_with_delay)
    monkeypatch.setattr(CompiledGroup, "start_updates", update_with_delay)
    for module in ("rlx.cli", *(x.__name__ for x in (budget, launch, program))):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(type(get_backend()), "tuning_batch_size", 2)
    return clock


def read_history(path):
    return History.from_directory(Path(path, "tuning"))


def evaluate_run(run, **options):
    return rlx.evaluate(run.env, run.policy(), jax.random.key(0), 64, **options).returns.mean()


def test_tune_improves_poor_start_within_limit_and_writes_ordinary_run(tmp_path, clock, capsys):
    flags = "--num-envs 4 --num-epochs 1 --normalize-advantages --gamma 0.9 --seconds 100"
    assert main(["tune", BANDIT, *flags.split(), "--out", str(tmp_path / "tuned")]) == 0
    assert 80 <= clock.now <= 110
    assert clock.compile_count == 2  # all trials share one, and the final run has the other
    assert "the starting settings score 0.2" in capsys.readouterr().out
    run = rlx.runs.load(tmp_path / "tuned")
    assert evaluate_run(run) > 0.9
    assert (run.checkpoints(0)[-1], run.lanes[0].ppo.gamma) == (960, 0.9)
    config = tmp_path / "tuned/tuning/best.toml"
    assert_same_run(run, rlx.runs.train(out=tmp_path / "again", config=config, quiet=True))

    with (tmp_path / "tuned/tuning/trials.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert (float(rows[0]["learning_rate"]), rows[0]["status"]) == (1e-4, "complete")
    seeds = {
        stage: {x["seed"] for x in rows if x["stage"] == stage}
        for stage in ("settings", "confirmation")
    }
    assert seeds["confirmation"] and seeds["confirmation"].isdisjoint(seeds["settings"])
    assert str(run.lanes[0].seed) not in {x["seed"] for x in rows}
    statuses = [x["status"] for x in rows if x["stage"] == "settings"]
    assert statuses.count("pruned") == statuses.count("complete") > 5
    assert (tmp_path / "tuned/tuning/trials.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(FileExistsError, match="already contains a tuned run"):
        rlx.runs.tune(BANDIT, run, gamma=0.9, **FIXED)


def test_tune_continues_after_signal_with_remaining_time(tmp_path, clock):
    arguments = {"seconds": 100, "quiet": True, **FIXED}
    clock.signal_time = 30
    with pytest.raises(rlx.runs.Interrupted, match="repeat the command"):
        rlx.runs.tune(BANDIT, tmp_path, **arguments)
    saved = read_history(tmp_path).records
    assert len(saved) >= 8
    with pytest.raises(FileExistsError, match=r"a search with gamma=0\.99, not 0\.5"):
        rlx.runs.tune(BANDIT, tmp_path, gamma=0.5, **arguments)
    for command in (rlx.runs.resume, partial(rlx.runs.train, BANDIT)):
        with pytest.raises(FileExistsError, match="contains an unfinished search"):
            command(tmp_path)
    assert evaluate_run(rlx.runs.tune(BANDIT, tmp_path, **arguments)) > 0.9
    assert read_history(tmp_path).records[: len(saved)] == saved
    assert 80 <= clock.now <= 115


def test_tune_shortens_trials_if_total_steps_exceed_time_limit(tmp_path, clock):
    run = rlx.runs.tune(BANDIT, tmp_path, seconds=100, total_steps=9600, quiet=True, **FIXED)
    assert 80 <= clock.now <= 110
    assert read_history(tmp_path).records[0].steps < 9600 / 5
    assert run.checkpoints(0)[-1] == 9600


@pytest.mark.parametrize(
    "options", [{}, {"env_args": {"is_hard": False}, "cost_limits": {"fuel": 0.3}}]
)
def test_tune_prefers_satisfied_constraints_to_higher_return(tmp_path, options):
    env = f"{SOURCE.parents[1] / 'constrained.py'}:Cliff"
    # Without learning, the return is 1: the optimum with the hard constraint, and more than 0.3.
    (tmp_path / "start.toml").write_text("learning_rate = 1e-9")
    arguments = {"config": tmp_path / "start.toml", "ranges": {"learning_rate": [1e-9, 0.1]}}
    run = rlx.runs.tune(env, tmp_path / "run", seconds=60, **options, **arguments, **FIXED)
    assert run.lanes[0].ppo.learning_rate == 0.1
    assert read_history(run).average_confirmation_scores(START).violation > 0.25


def test_tune_treats_diverged_trials_as_poor(tmp_path):
    ranges = {"learning_rate": [0.05, 1e30]}
    run = rlx.runs.tune(BANDIT, tmp_path, seconds=50, ranges=ranges, quiet=True, **FIXED)
    records = read_history(tmp_path).records
    assert {x.candidate.numbers["learning_rate"] for x in records if x.status == "failed"} == {1e30}
    assert run.lanes[0].ppo.learning_rate == 0.05


def test_tune_keeps_starting_settings_if_nothing_beats_them(tmp_path):
    (tmp_path / "start.toml").write_text("learning_rate = 0.1")
    arguments = {"config": tmp_path / "start.toml", "ranges": {"learning_rate": (1e-6, 1e-5)}}
    run = rlx.runs.tune(BANDIT, tmp_path / "run", seconds=50, quiet=True, **arguments, **FIXED)
    assert run.lanes[0].ppo.learning_rate == 0.1
    assert read_history(run).list_confirmation_scores(START)


def test_tune_chooses_among_programs(tmp_path):
    # With the low rate of the preset, only the number of gradient steps matters.
    ranges = {"num_epochs": [1, 16], "learning_rate": (9e-4, 1e-3)}
    options = {"num_envs": 4, "normalize_advantages": True, "quiet": True}
    run = rlx.runs.tune(BANDIT, tmp_path, seconds=60, ranges=ranges, **options)
    assert run.lanes[0].ppo.num_epochs == 16


def test_tune_raises_if_every_trial_fails(tmp_path):
    with pytest.raises(rlx.TrainingError, match=r"none of 12 trials finished: .*non-finite"):
        rlx.runs.tune(BANDIT, tmp_path, env_args={"prize": math.nan}, quiet=True, **FIXED)


def test_tune_ranks_game_by_play(tmp_path):
    run = rlx.runs.tune(f"{SOURCE}:HigherCard", tmp_path, seconds=100, quiet=True, **FIXED)
    assert evaluate_run(run, opponent="random") > 0.55  # the best is 0.75, and random play has 0
    assert max(x.value for x in read_history(run).list_confirmation_scores(START)) < -0.3


def test_tune_python_environment_closes_instances_of_each_trial(tmp_path):
    env_class = load_object(f"{SOURCE}:PythonBandit")
    options = {"network": f"{SOURCE}:Table", "total_steps": 480, "rollout_length": 8, **FIXED}
    run = rlx.runs.tune(f"{SOURCE}:PythonBandit", tmp_path, seconds=40, quiet=True, **options)
    assert len(read_history(run).records) > 10
    assert (env_class.open_count, env_class.max_open_count) == (0, 4)


def test_tune_rejects_code_named_by_history_inside_run_directory(tmp_path, clock):
    clock.signal_time = 15
    with pytest.raises(rlx.runs.Interrupted):
        rlx.runs.tune(BANDIT, tmp_path, seconds=100, quiet=True, **FIXED)
    file = tmp_path / "tuning/history.json"
    history = json.loads(file.read_text())
    for record in history["records"]:
        record["candidate"][0] = {"network": f"{shutil.copy(SOURCE, tmp_path)}:Table"}
    file.write_text(json.dumps(history))
    with pytest.raises(ValueError, match="code stored in a run is never executed"):
        rlx.runs.tune(BANDIT, tmp_path, seconds=100, quiet=True, **FIXED)


def test_train_rejects_code_that_best_config_names_inside_run_directory(tmp_path):
    (tmp_path / "tuning").mkdir()
    file = tmp_path / "tuning/best.toml"
    file.write_text(f"env = '{shutil.copy(SOURCE, tmp_path)}:Bandit'")
    with pytest.raises(ValueError, match="code stored in a run is never executed"):
        rlx.runs.train(out=tmp_path.with_name("other"), config=file)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seconds 0", "seconds must be a finite number above 0"),
        ("--seconds soon", "seconds must be a finite number above 0"),
        ("--range learning_rat=0:1", "did you mean 'learning_rate'"),
        ("--range gamma=0.9:0.5", "low < high"),
        ("--range gamma=0.5:2", "gamma must be between 0 and 1"),
        ("--range gamma=low,high", "gamma must be a number"),
        ("--range num_epochs=1:8", "must be a list of choices"),
        ("--range num_minibatches=2,5", "must divide"),
        ("--range env.prize=1,2", "must solve the same task"),
        ("--range network=mlp,transformer", "unknown network 'transformer'"),
    ],
)
def test_tune_rejects_invalid_arguments_before_writing(tmp_path, capsys, flags, message):
    assert main(["tune", BANDIT, *flags.split(), "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_tune_rejects_directory_of_another_run(finished_run):
    with pytest.raises(FileExistsError, match="already contains a run"):
        rlx.runs.tune(BANDIT, finished_run)
    assert not (finished_run.path / "tuning").exists()
