import shutil

import pytest

import rlx
from rlx.runs.storage.outputs import DIGEST_FILE, stage_outputs
from tests.runs.tiny import Corridor

COMMANDS = {
    "week.jax": lambda run, directory: rlx.runs.export(run, directory / "week.jax"),
    "week.svg": lambda run, directory: rlx.runs.plot(run, out=directory / "week.svg"),
    "week.txt": lambda run, directory: rlx.runs.play(run, directory / "week"),  # with week.gif
}


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def write_output(path, command, text="new"):
    with stage_outputs(path, command) as staged:
        staged.write_text(text)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_replaces_only_its_outputs(finished_run, tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(FileExistsError, match=name):
        COMMANDS[name](finished_run, tmp_path)
    assert read_directory(tmp_path) == {name: b"user data"}
    (tmp_path / name).unlink()
    for _ in range(2):
        COMMANDS[name](finished_run, tmp_path)
    assert (tmp_path / name).read_bytes() != b"user data"


def test_stage_outputs_keeps_modified_and_foreign_files(tmp_path):
    file = tmp_path / "a.png"
    write_output(file, "play", "first")
    write_output(file, "play", "second")
    with pytest.raises(FileExistsError):
        write_output(file, "plot")
    assert file.read_text() == "second"
    copy = shutil.copy(file, tmp_path / "copy.png")
    (tmp_path / "link.png").symlink_to(tmp_path / "nowhere")
    file.write_text("modified")
    for path in (file, copy, tmp_path / "link.png"):
        with pytest.raises(FileExistsError):
            write_output(path, "play")
    assert (file.read_text(), copy.read_text()) == ("modified", "second")


def test_play_failure_leaves_earlier_outputs_intact(finished_run, tmp_path, monkeypatch):
    files = rlx.runs.play(finished_run, tmp_path / "a.gif").files
    before = read_directory(tmp_path)
    assert files == [tmp_path / "a.gif", tmp_path / "a.txt"]

    def write_partial_output(self, state, stem):
        stem.with_suffix(".txt").write_text("partial")
        raise OSError("disk full")

    monkeypatch.setattr(Corridor, "write_result", write_partial_output)
    with pytest.raises(OSError, match="disk full"):
        rlx.runs.play(finished_run, tmp_path / "a.gif", fps=1)
    assert read_directory(tmp_path) == before


def test_stage_outputs_replaces_default_outputs_of_format_1(stopped_run):
    (stopped_run / DIGEST_FILE).unlink()
    defaults = {"play.csv": "play", "policy.jax": "export", "curve.png": "plot"}
    for name in (*defaults, "notes.png"):
        (stopped_run / name).write_text("old")
    with pytest.raises(FileExistsError):
        write_output(stopped_run / "policy.jax", "export")

    config = stopped_run / "config.toml"
    config.write_text(config.read_text().replace("format = 2", "format = 1"))
    for name, command in defaults.items():
        write_output(stopped_run / name, command)
        assert (stopped_run / name).read_text() == "new"
    with pytest.raises(FileExistsError):
        write_output(stopped_run / "notes.png", "plot")
