"""Edits of a run directory, and of the files that its config names."""

import errno
import json
import random
import shutil
from statistics import fmean

import numpy as np
import pytest

import rlx
from rlx.runs.report.summary import format_results_table
from rlx.runs.storage import run_directory
from rlx.runs.training.job import TrainingJob
from tests.runs.tiny import ENV, ROOT, SOURCE, assert_same_run, edit_config, read_files

PRIZES = '"env.prize" = [\n    1.0,\n    5.0,\n]\n'
SCALES = "shaping_scale = [\n    0.0,\n    1.0,\n]\n"


def assert_edit_rejected(path, name):
    before = read_files(path)
    for open_run in (rlx.runs.load, rlx.runs.resume):
        with pytest.raises(ValueError, match=name):
            open_run(path)
    assert read_files(path) | {".lock": b""} == before | {".lock": b""}


INCOMPATIBLE_EDITS = [
    ("sweep", "1.0,\n    5.0", "5.0,\n    1.0"),
    ("sweep", SCALES + PRIZES, PRIZES + SCALES),
    ("seed", "seed = 0", "seed = 1"),
    ("seeds", "seeds = 3", "seeds = 4"),
    ("normalize_obs", "normalize_obs = true", "normalize_obs = false"),
    ("normalize_obs", "normalize_obs = true", ""),
    ("potential", 'potential = "cell"', 'potential = "None"'),
    ("num_envs", "num_envs = 4", "num_envs = 8"),
]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        *INCOMPATIBLE_EDITS,
        ("network.trap_bias", "trap_bias = 100.0", "trap_bias = 0.0"),
        ("masking", 'masking = "masked"', 'masking = "none"'),
        ("gamma", "gamma = 0.99", "gamma = 0.5"),
        ("env.poison_age", "[env_args]", "[env_args]\npoison_age = 3"),
        ("potential", 'potential = "cell"', f'potential = "{SOURCE}:compute_potential"'),
    ],
)
def test_load_and_resume_reject_incompatible_edit(swept_run, tmp_path, name, before, after):
    edit_config(path := shutil.copytree(swept_run.path, tmp_path / "run"), before, after)
    assert_edit_rejected(path, f"^{name} has changed")


@pytest.mark.parametrize(("name", "before", "after"), INCOMPATIBLE_EDITS)
def test_incompatible_edit_is_detected_without_manifest(swept_run, tmp_path, name, before, after):
    edit_config(path := shutil.copytree(swept_run.path, tmp_path / "run"), before, after)
    (path / "manifest.json").unlink()
    assert_edit_rejected(path, name)


@pytest.fixture
def format_1_run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # its config names the environment by a relative path
    return shutil.copytree("tests/runs/data/format_1", tmp_path / "old")


def test_load_rejects_removed_layer_in_format_1(format_1_run):
    edit_config(format_1_run, "hidden = [\n    4,\n]", "hidden = []")
    assert_edit_rejected(format_1_run, "^network")


def test_resume_accepts_compatible_edits(stopped_run, caplog):
    edit_config(stopped_run, "learning_rate = 0.05", "learning_rate = 0.0")
    edit_config(stopped_run, "log_points = 4", "log_points = 10")
    before = rlx.runs.load(stopped_run, prize=2.0).policy().params
    assert not caplog.text
    run = rlx.runs.resume(stopped_run, quiet=True, devices=1)
    assert caplog.messages == ["learning_rate has changed from 0.05 to 0.0 since the run was saved"]
    np.testing.assert_array_equal(run.policy().params["Dense_0"]["bias"], before["Dense_0"]["bias"])


def test_load_accepts_moved_file_and_warns_of_modified_file(
    stopped_run, finished_run, tmp_path, caplog
):
    moved = tmp_path / "moved" / SOURCE.name
    moved.parent.mkdir()
    shutil.copy(SOURCE, moved)
    edit_config(stopped_run, str(SOURCE), str(moved))
    rlx.runs.load(stopped_run)
    assert not caplog.text

    moved.write_text(f"{moved.read_text()}\n# modified\n")
    rlx.runs.load(stopped_run)
    rlx.runs.resume(stopped_run, quiet=True)
    assert caplog.messages == [f"{moved} has changed since the run was trained with it"] * 2
    assert_same_run(stopped_run, finished_run)
    rlx.runs.load(stopped_run)
    assert caplog.messages[2].startswith(f"{moved} changed while the run was stopped")


def test_load_identifies_instance_files_by_contents(tmp_path, monkeypatch, caplog):
    def write_manifest_only(job, path, is_new):
        job._write_manifest(path, job.groups[0])
        (path / "checkpoints/1").mkdir(parents=True)

    monkeypatch.setattr(TrainingJob, "train_groups", write_manifest_only)
    a, b, c, path = (tmp_path / name for name in ("a.txt", "b.txt", "c.txt", "run"))
    a.write_text("2 2\n0 1 1 2\n1 3 0 4\n")
    b.write_text("2 2\n0 5 1 6\n1 7 0 8\n")
    rlx.runs.train("JobShop", path, env_args={"instance": a})
    a.rename(c)
    edit_config(path, "a.txt", "c.txt")
    rlx.runs.load(path)
    c.write_text("2 2\n0 9 1 2\n1 3 0 4\n")
    rlx.runs.load(path, instance=b)
    assert not caplog.text

    c.rename(a)
    edit_config(path, "c.txt", "a.txt")
    rlx.runs.load(path)
    assert caplog.messages == [f"{a} has changed since the run was trained with it"]
    edit_config(path, "a.txt", "b.txt")
    assert_edit_rejected(path, "^env.instance has changed")


def test_load_uses_trial_groups_from_manifest(swept_run, monkeypatch):
    def make_singleton_groups(trials):
        return [[trial] for trial in trials]

    for module in ("storage.migration.directories", "training.job"):
        monkeypatch.setattr(f"rlx.runs.{module}.group_trials", make_singleton_groups)
    kernels = [
        run.policy(7).params["Dense_0"]["kernel"]
        for run in (rlx.runs.load(swept_run.path), swept_run)
    ]
    np.testing.assert_array_equal(*kernels)
    with pytest.raises(ValueError, match="can no longer share"):
        rlx.runs.resume(swept_run.path)


def resume_in_stages(path, *stops):
    """Resume until each of `stops` sequentially, and return the remaining checkpoints."""
    for steps in stops:
        run = rlx.runs.resume(path, stop_at=steps, quiet=True)
    return run.checkpoints()


def test_extended_run_keeps_milestones_and_final_checkpoint(finished_run, tmp_path):
    path = shutil.copytree(finished_run.path, tmp_path / "run")
    edit_config(path, "total_steps = 320", "total_steps = 416")
    edit_config(path, "milestones = 4", "milestones = 0")
    assert resume_in_stages(path, 352, 384, 416) == [96, 160, 256, 320, 384, 416]
    edit_config(path, "total_steps = 416", "total_steps = 480")
    assert resume_in_stages(path, 448, 480) == [96, 160, 256, 320, 416, 448, 480]


def test_extended_run_keeps_shaping_scale_of_earlier_policy(swept_run, tmp_path):
    path = shutil.copytree(swept_run.path, tmp_path / "run")
    (
        path / "manifest.json"
    ).unlink()  # so that this run accepts an edit that makes its shaping decay
    edit_config(path, "shaping_span = 0.4", 'shaping_span = "None"')
    edit_config(path, "shaping_decay = 0.0", "shaping_decay = 1.0")
    edit_config(path, "total_steps = 320", "total_steps = 3200")
    run = rlx.runs.load(path)
    assert [run.policy(11, steps).shaping_scale for steps in (160, 320)] == [0.5, 0.0]


def test_resume_keeps_format_1_checkpoints(format_1_run):
    assert resume_in_stages(format_1_run, 160, 320) == [128, 160, 320]


@pytest.mark.parametrize("out", ["gs://bucket/run", "s3:/bucket/run", "abfss://a@b/run"])
def test_train_and_resume_reject_url(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (lambda: rlx.runs.train(ENV, out), lambda: rlx.runs.resume(out)):
        with pytest.raises(ValueError, match=r"^\w+://.*run is a URL.* mount"):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("removes_format", [False, True])
def test_train_rejects_code_inside_run_of_template_config(stopped_run, removes_format):
    (stopped_run / "stored.py").write_text("raise SystemExit('executed')")
    edit_config(stopped_run, ENV, f"{stopped_run}/stored.py:Env")
    if removes_format:
        edit_config(stopped_run, "format = 2", "")
    with pytest.raises(ValueError, match="never executed"):
        rlx.runs.train(out=stopped_run.parent / "new", config=stopped_run / "config.toml")


@pytest.mark.parametrize("name", ["my.toml", "config.toml"])
def test_train_accepts_config_next_to_user_code(tmp_path, monkeypatch, name):
    monkeypatch.setattr(TrainingJob, "train_groups", lambda job, *_, **__: job.config)
    shutil.copy(SOURCE, tmp_path / "user_env.py")
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / name).write_text(f'env = "{tmp_path}/user_env.py:Corridor"')
    assert rlx.runs.train(out=tmp_path / "run", config=tmp_path / name).env.endswith(":Corridor")


@pytest.mark.filterwarnings("ignore:.*flock")
def test_lock_directory_reports_stale_lock_without_flock(tmp_path, monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", raise_not_implemented)
    lock_file = tmp_path / ".lock"
    lock_file.write_text("1\nanother-node\n")
    with (
        pytest.raises(OSError, match=f"{lock_file} .* remove that file"),
        run_directory.lock_directory(tmp_path),
    ):
        pass
    lock_file.unlink()
    with run_directory.lock_directory(tmp_path):
        pass


def test_resume_keeps_modified_curve_and_writes_summary(stopped_run, finished_run, caplog):
    (stopped_run / "curve.png").write_text("annotated")
    rlx.runs.resume(stopped_run, quiet=True)
    assert (stopped_run / "curve.png").read_text() == "annotated" and "curve.png" in caplog.text
    assert (stopped_run / "summary.csv").read_text() == (
        finished_run.path / "summary.csv"
    ).read_text()


def test_read_metrics_skips_invalid_lines(stopped_run, finished_run):
    (row,) = rlx.runs.read_metrics(stopped_run)
    invalid_fields = [
        {"lane": "0"},
        {"episode_return": "x"},
        {"entropy": [1]},
        {"sweep": 3},
        {"episodes": 0},
    ]
    invalid_lines = [
        {},
        [],
        3,
        None,
        "row",
        {"lane": 0, "steps": 1},
        *(row | fields for fields in invalid_fields),
    ]
    with (stopped_run / "metrics.jsonl").open("ab") as file:
        file.writelines(json.dumps(line).encode() + b"\n" for line in invalid_lines)
        file.write(b"\xff\x00\n\n" + b"[" * 100_000 + b"\n")
    assert rlx.runs.read_metrics(stopped_run) == [row]
    assert rlx.runs.summarize(stopped_run)[0].final_return == row["episode_return"]
    assert_same_run(rlx.runs.resume(stopped_run, quiet=True), finished_run)


@pytest.mark.parametrize("episode_counts", [(1, 0, 15, 2), (30, 1, 1, 0), (0, 0, 4, 0)])
def test_summarize_weights_mean_return_by_episode_count(stopped_run, episode_counts):
    (row,) = rlx.runs.read_metrics(stopped_run)
    rng = random.Random(0)
    returns = [[rng.gauss(index, 1) for _ in range(n)] for index, n in enumerate(episode_counts)]
    with (stopped_run / "metrics.jsonl").open("w") as file:
        for steps, values in zip((10, 20, 100, 110), returns, strict=True):
            mean = fmean(values) if values else None
            columns = {"episodes": len(values), "episode_return": mean, "episode_length": mean}
            file.write(json.dumps(row | columns | {"steps": steps}) + "\n")
    expected = fmean(value for values in returns for value in values)
    assert rlx.runs.summarize(stopped_run)[0].mean_return == pytest.approx(expected)


@pytest.mark.parametrize("source", ["action_masks()", None])
def test_resume_prints_mask_source(stopped_run, monkeypatch, capsys, source):
    monkeypatch.setattr(rlx.Env, "mask_source", source)
    rlx.runs.resume(stopped_run)
    printed, (result,) = capsys.readouterr().out, rlx.runs.summarize(stopped_run)
    if source:
        assert "mask comes from action_masks()" in printed and "0 illegal actions" in printed
    else:
        assert "has no mask" in printed and "illegal" not in printed
        assert result.illegal_actions is None and "no mask" in format_results_table([result])
