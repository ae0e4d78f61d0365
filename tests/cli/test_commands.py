import io
import json

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from rich.console import Console

import rlx
from rlx.cli import main
from rlx.cli.arguments import parse_pairs, parse_sweep_values
from rlx.runs.config.schema import merge_layers
from rlx.runs.report.terminal import ProgressBar
from tests.runs.test_export import make_untrained_run
from tests.runs.tiny import ENV, SOURCE, Corridor, Linear, assert_same_run, run_python


def test_help_and_list_do_not_import_jax():
    code = "import sys, rlx.cli as c; c.main(['-h']); c.main(['list']); print('jax' in sys.modules)"
    lines = run_python("-c", code).stdout.splitlines()
    assert "Mining-10x10" in lines and lines[0].startswith("usage") and lines[-1] == "False"


def test_train_creates_new_directory_and_prints_summary(
    run_command, finished_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/Corridor").mkdir(parents=True)
    (tmp_path / "c.toml").write_text("log_points = 4\nseed = 5\nnormalize_obs = false")
    printed = run_command("train", ENV, "--config", "c.toml", "--seed", "0", "--normalize-obs")

    assert_same_run(tmp_path / "runs/Corridor-2", finished_run)
    final = finished_run.metrics()[-1]["episode_return"]
    for phrase in ("seed 0", "100%", "steps/s", f"Final return {final:.4g}", "0 illegal actions"):
        assert phrase in printed
    assert Image.open("runs/Corridor-2/curve.png").width > 500
    assert "Final return" in run_command("resume", "runs/Corridor-2")


def test_train_passes_explicit_flags_as_options(monkeypatch):
    received = {}
    monkeypatch.setattr("rlx.runs.train", lambda **options: received.update(options))
    monkeypatch.setattr("rlx.cli.training.configure_cpu_devices", lambda config: None)
    flags = (
        "--total_steps=1e6 --no-normalize-reward --value-clip 2 --masking none --env-arg a=b "
        "--network-arg hidden=8,8 --sweep env.c=x,y --sweep gamma=0.5,1 --potential none "
        "--extension a --extension b --extension-arg weight=0.5 --target-kl 0.02"
    )
    assert main(["train", "Env", *flags.split()]) == 0
    assert received == {
        **{"env": "Env", "out": None, "config": None, "stop_at": None, "quiet": False},
        **{"total_steps": 1e6, "normalize_reward": False, "value_clip": 2, "masking": "none"},
        **{"env_args": {"a": "b"}, "network_args": {"hidden": (8, 8)}, "potential": "none"},
        **{
            "optimizer_args": {},
            "schedule_args": {},
            "cost_limits": {},
            "extension_args": {"weight": 0.5},
            "target_kl": 0.02,
            "extensions": ["a", "b"],
        },
        "sweep": {"env.c": ["x", "y"], "gamma": (0.5, 1)},
    }


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("train", "env is required"),
        ("train Minig-10x10", "did you mean 'Mining-10x10'"),
        ("train ENV --learning-rat 1", "did you mean '--learning-rate'"),
        ("train ENV --masking maskd", "masking must be one of masked"),
        ("train ENV --gamma high", "gamma must be a number"),
        ("train ENV --num-envs 0", "num_envs must be"),
        ("train ENV --num-envs 1e12", "lower num_envs"),
        ("train ENV --env-arg prize", "expected KEY=VALUE"),
        ("train ENV --env-arg price=1", "did you mean 'prize'"),
        ("train ENV --config nowhere.toml", "nowhere.toml"),
        ("train ENV --config RUN/curve.png", "is not TOML"),
        ("train ENV --out RUN", "already contains a run"),
        ("train ENV --network mlp --network-arg hidden=8x8", "check the network's arguments"),
        ("export RUN --out RUN/config.toml", "config.toml exists"),
        ("resume nowhere", "not a run directory"),
        ("eval RUN --episodes 0", "episodes must be"),
        ("eval RUN --seed 1e30", "seed must be an integer from 0 to"),
        ("play RUN --seed 1e30", "seed must be an integer from 0 to"),
        ("audit ENV --bonus math:pi --seed 1e30", "seed must be an integer from 0 to"),
        ("eval RUN --seed abc", "seed must be an integer, not 'abc'"),
        ("play RUN --episodes 2.5", "episodes must be an integer, not 2.5"),
        ("train ENV --stop-at soon", "stop_at must be an integer"),
        ("train ENV --sweep seed=1,2", "seeds are not swept"),
        ("train ENV --potential=", "unknown potential ''"),
        ("check ENV --max-steps 1e30", "max_steps must be"),
        ("check ENV --seed 1e30", "seed must be"),
        ("train ENV --seed 1e30", "seeds must stay below"),
        ("eval RUN --max-steps 1e30", "max_steps must be"),
        ("eval RUN --env-arg prize=abc", "prize of Corridor must be a number"),
        ("export RUN --out x.pt", "would not be in .pt format"),
        ("export RUN --out gs://bucket/x.jax", "is a URL"),
        ("play RUN --out s3://bucket/x.gif", "is a URL"),
        ("plot RUN --out gs://bucket/x.png", "is a URL"),
        ("eval RUN --checkpoint 1", "choose from [96, 160, 256, 320]"),
        ("eval RUN --where seed=4", "no trial matches"),
        ("eval RUN --opponent RUN", "opponent requires a game"),
        ("export RUN --lane 1", "--lane 1 is not among the selected trials [0]"),
        ("plot RUN --metric entrpy", "did you mean 'entropy'"),
        ("list gymnaks", "did you mean 'gymnax'"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    finished_run, tmp_path, monkeypatch, capsys, args, message
):
    monkeypatch.chdir(tmp_path)
    modification_times = {path: path.stat().st_mtime_ns for path in finished_run.path.rglob("*")}
    arguments = [
        ENV if arg == "ENV" else arg.replace("RUN", str(finished_run.path)) for arg in args.split()
    ]
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("rlx: error: ") and message in line
    assert modification_times == {
        path: path.stat().st_mtime_ns for path in finished_run.path.rglob("*")
    }
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (rlx.runs.Interrupted(15, "saved"), 143, "rlx: stopped and saved"),
        (KeyboardInterrupt(), 130, "rlx: stopped"),
        (rlx.TrainingError("NaN"), 1, f"rlx: error: NaN ({__file__}, line "),
    ],
)
def test_main_maps_exception_to_exit_status(monkeypatch, capsys, error, status, line):
    def raise_error():
        raise error

    monkeypatch.setattr("rlx.cli.training.resume_run", raise_error)
    assert main(["resume"]) == status
    assert capsys.readouterr().err.startswith(line)


@pytest.mark.parametrize(
    ("source", "message", "line"),
    [
        ("x = 1\ndef f(:", "SyntaxError: invalid syntax", 2),
        ("\n\nimport not_installed", "No module named 'not_installed'", 3),
        ("import rlx\nclass E(rlx.Env):\n action_space = rlx.spaces.Discrete(2)", "reset(key)", 2),
        ("import rlx\ndef E():\n return rlx.Env(misspelled)", "NameError: name 'misspelled'", 3),
    ],
)
def test_error_in_user_file_prints_one_line_with_location(
    tmp_path, monkeypatch, capsys, source, message, line
):
    monkeypatch.setattr("rlx.cli.training.configure_cpu_devices", lambda config: None)
    (file := tmp_path / "my-env.py").write_text(source)
    assert main(["train", f"{file}:E", "--out", str(tmp_path / "run")]) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed and printed.endswith(f"({file}, line {line})")


def test_parse_pairs_reads_constants_case_insensitively():
    pairs = parse_pairs(["a=FALSE", "b=tRue", "c=none", "d=NONE", "e=true,False", "f=nones"])
    assert list(pairs.values()) == [False, True, None, None, (True, False), "nones"]
    sweep = parse_pairs(["masking=none,masked"], parse_sweep_values)
    assert merge_layers({"sweep": sweep})["sweep"] == {"masking": ("none", "masked")}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("eval --json --env-arg prize=inf", "non-finite reward"),
        ("eval --max-steps 2", "not ended after 2 steps"),
        ("play --max-steps 2", "not ended after 2 steps"),
    ],
)
def test_failed_episode_exits_with_status_1(finished_run, capsys, args, message):
    command, *flags = args.split()
    assert main([command, str(finished_run.path), *flags]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_eval_omits_illegal_action_count_without_mask(run_command, finished_run, monkeypatch):
    assert "The mask comes from ts.mask" in run_command("check", ENV, "--episodes", 2)
    monkeypatch.setattr(Corridor, "mask_source", None)
    assert run_command("eval", finished_run.path).splitlines()[-1].endswith("no mask")
    report = rlx.runs.evaluate(finished_run, episodes=1e2)
    assert (report["episodes"], report["illegal_actions"]) == (100, None)


def test_eval_imports_class_from_training_script_without_retraining(run_command, tmp_path):
    script = tmp_path / "my-script.py"
    script.write_text(f"""{SOURCE.read_text()}
if __name__ == "__main__":
    run = rlx.runs.train(Corridor(), {str(tmp_path / "run")!r}, log_points=4, quiet=True)
    assert type(run.env) is Corridor
""")
    assert (process := run_python(script)).returncode == 0, process.stderr
    report = json.loads(run_command("eval", tmp_path / "run", "--json", "--greedy"))
    assert report["mean_return"] == pytest.approx(0.8)


def test_eval_aggregates_selected_trials(run_command, swept_run):
    report = json.loads(run_command("eval", swept_run.path, "--json", "--greedy"))
    # Three steps to the right are best: two cost 0.1, and the last wins the prize.
    assert (report["episodes"], report["mean_length"], report["illegal_actions"]) == (1200, 3, 0)
    assert [report["mean_return"], report["best_return"]] == pytest.approx([2.8, 4.8])
    assert [lane["seed"] for lane in report["lanes"]] == [0, 1, 2] * 4

    selection = "--where", "env.prize=5", "--where", "seed=1", "--env-arg", "prize=9.0"
    table = run_command("eval", swept_run.path, "--greedy", *selection).splitlines()
    assert [line.split()[0] for line in table[3:]] == ["4", "10", "all"] and "8.8" in table[-1]


def test_eval_no_mask_counts_illegal_actions(run_command, finished_run):
    report = json.loads(
        run_command("eval", finished_run.path, "--json", "--no-mask", "--episodes", 1030)
    )
    assert report["illegal_actions"] == 7 * 1030


def test_play_writes_best_episode_of_eval(run_command, finished_run, tmp_path):
    early_checkpoint = finished_run.path, "--checkpoint", 96
    report = json.loads(run_command("eval", *early_checkpoint, "--json"))
    assert report["worst_return"] < report["best_return"] == pytest.approx(0.8)
    assert "Return 0.8 in 3 steps" in run_command(
        "play", *early_checkpoint, "--out", tmp_path / "a.b.gif"
    )
    assert Image.open(tmp_path / "a.b.gif").n_frames == 4
    assert (tmp_path / "a.b.txt").read_text() == "3"


def test_export_selects_best_trial_and_prints_usage(run_command, swept_run, tmp_path):
    printed = run_command(
        "export", swept_run.path, "--where", "env.prize=1", "--out", tmp_path / "p"
    )
    assert f"Using trial {swept_run.best([0, 1, 2, 6, 7, 8])} " in printed
    assert "action = policy.call(obs, mask)" in printed and "mask: bool[batch,3]" in printed


def test_plot_compares_runs(run_command, finished_run, swept_run, tmp_path):
    printed = run_command("plot", finished_run.path, swept_run.path, "--out", tmp_path / "both.svg")
    assert printed.count(str(swept_run.path)) == 4 and (tmp_path / "both.svg").exists()
    (axes,) = rlx.runs.plot(finished_run, swept_run, metric="entropy").axes
    assert len(axes.lines) == 5
    np.testing.assert_allclose(
        axes.lines[0].get_ydata(), [r["entropy"] for r in finished_run.metrics()]
    )


def test_progress_bar_is_drawn_on_terminal():
    console = Console(file=io.StringIO(), force_terminal=True, force_interactive=True, width=90)
    with ProgressBar(console, trial_count=2, start_steps=0, total_steps=100) as bar:
        bar.show_progress(25, 1.5)
        bar.show_progress(50, None)
    assert "━" in console.file.getvalue() and "50 steps  return 1.5" in console.file.getvalue()


class FirstWins(rlx.Env):
    """A game of one step: player 0 wins, or draws with action 0."""

    action_space = rlx.spaces.Discrete(3)
    num_players = 2

    def reset(self, key):
        return (), rlx.TimeStep({"cell": 0.0, "time": 0.0}, jnp.ones(3, bool))

    def step(self, key, state, action):
        return (), self.reset(key)[1].replace(reward=jnp.sign(action), terminated=True, player=1)


def test_eval_reports_outcomes_by_player_index(run_command, tmp_path):
    run = make_untrained_run(tmp_path, env=f"{__file__}:FirstWins", network=Linear(trap_bias=100.0))
    outcomes = json.loads(run_command("eval", run.path, "--json", "--episodes", 600))["seats"]
    assert outcomes["first"] == {"wins": 300, "draws": 0, "losses": 0}
    assert outcomes["second"]["wins"] == 0 and 70 < outcomes["second"]["draws"] < 130

    for opponent in (("--opponent", run.path), ("--opponent-checkpoint", 1)):
        lines = run_command("eval", run.path, *opponent).splitlines()
        assert lines[-2].split() == ["second", "0", "0", "50"] and "Score 50.0%" in lines[-1]
