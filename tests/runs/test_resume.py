import errno
import logging
import os
import signal

import numpy as np
import pytest

import rlx
from rlx.runs.storage import run_directory
from rlx.runs.storage.checkpoints import CheckpointStore
from tests.runs.tiny import BATCH_SIZE, ENV, assert_same_run, read_final_arrays, run_python

pytestmark = pytest.mark.usefixtures("without_curve")

# Sends itself SIGKILL after it writes the second checkpoint, and before it renames it.
KILL_DURING_SAVE_SCRIPT = """
import os, pathlib, signal, sys, rlx
rename, renamed = pathlib.Path.rename, []
def kill_before_second_rename(path, target):
    renamed.extend([path] * (path.name == "scratch"))
    if len(renamed) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(path, target)
pathlib.Path.rename = kill_before_second_rename
rlx.runs.resume(sys.argv[1])
"""


def test_resume_is_exact_after_kill_during_save(stopped_run, finished_run):
    assert run_python("-c", KILL_DURING_SAVE_SCRIPT, stopped_run).returncode == -signal.SIGKILL
    assert rlx.runs.load(stopped_run).checkpoints()[-1] == 5 * BATCH_SIZE
    assert (stopped_run / "checkpoints/scratch").exists()
    with (stopped_run / "metrics.jsonl").open("a") as log:
        log.write('{"lane": 0, "se')

    rlx.runs.resume(stopped_run, quiet=True)
    assert_same_run(stopped_run, finished_run)
    assert (
        rlx.runs.load(stopped_run).checkpoints()
        == finished_run.checkpoints()
        == [96, 160, 256, 320]
    )


def test_resume_leaves_finished_run_unchanged(finished_run, monkeypatch):
    expected = finished_run.metrics()
    monkeypatch.delattr("rlx.runs.engine.memory.compile_to_fit")
    assert rlx.runs.resume(finished_run, quiet=True).metrics() == expected


def test_logging_and_checkpoint_options_do_not_change_training(finished_run, tmp_path):
    rows = []
    options = {"log_points": 10, "checkpoint_seconds": 0, "milestones": 0, "tensorboard": True}
    run = rlx.runs.train(ENV, tmp_path, quiet=True, callback=rows.append, **options)

    np.testing.assert_equal(read_final_arrays(run), read_final_arrays(finished_run))
    assert len(run.checkpoints()) == 2
    assert rows == run.metrics() and len(rows) == 10
    events = b"".join(path.read_bytes() for path in tmp_path.glob("tensorboard/*/events*"))
    assert events.count(b"episode_return") == 10
    # A coarser row is the mean over the episodes of the finer rows that it spans.
    episodes = [row["episodes"] for row in rows[:3]]
    mean = np.average([row["episode_return"] for row in rows[:3]], weights=episodes)
    assert finished_run.metrics()[0]["episodes"] == sum(episodes)
    assert finished_run.metrics()[0]["episode_return"] == pytest.approx(mean, abs=1e-6)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_and_raises_interrupted(stopped_run, signal_number):
    previous_handler = signal.getsignal(signal_number)
    with pytest.raises(rlx.runs.Interrupted, match="rlx resume") as raised:
        rlx.runs.resume(
            stopped_run, quiet=True, callback=lambda _: signal.raise_signal(signal_number)
        )
    assert raised.value.signal == signal_number
    assert signal.getsignal(signal_number) is previous_handler
    assert rlx.runs.load(stopped_run).checkpoints()[-1] == 5 * BATCH_SIZE


def test_resume_falls_back_from_corrupt_checkpoint(stopped_run, finished_run, caplog):
    (stopped_run / "checkpoints/128/index.json").write_text("")
    with caplog.at_level(logging.WARNING):
        rlx.runs.resume(stopped_run, quiet=True)
    assert "128 is corrupt: falling back" in caplog.text
    assert_same_run(stopped_run, finished_run)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rollout_length = 8", "rollout_length = 16", "rollout_length has changed"),
        ("seeds = 1", "seeds = 2", "has 1 trials"),
    ],
)
def test_resume_rejects_config_that_conflicts_with_checkpoint(stopped_run, old, new, message):
    config = stopped_run / "config.toml"
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        rlx.runs.resume(stopped_run)


def test_resume_rejects_locked_directory(stopped_run):
    with (
        run_directory.lock_directory(stopped_run),
        pytest.raises(OSError, match="another process is training"),
    ):
        rlx.runs.resume(stopped_run)


def test_resume_keeps_step_counts_exact_above_int32(stopped_run):
    config = stopped_run / "config.toml"
    config.write_text(
        config.read_text()
        .replace("total_steps = 320", "total_steps = 4294967296")
        .replace("log_points = 4", "log_points = 4294967296")
    )
    update = 2**31 // BATCH_SIZE - 2
    arrays = {name: x for name, x in read_final_arrays(stopped_run).items() if "window" not in name}
    arrays["update"] = np.array([update], np.int32)
    CheckpointStore(stopped_run / "checkpoints").save_checkpoint(update * BATCH_SIZE, arrays)

    run = rlx.runs.resume(stopped_run, stop_at=2**31 + 20 * BATCH_SIZE, quiet=True)
    rows = run.metrics()[1:]
    assert [row["steps"] for row in rows] == [2**31 + n * BATCH_SIZE for n in range(-1, 21)]
    rates = [row["learning_rate"] for row in rows]
    assert rates == sorted(rates, reverse=True) and rates[0] == pytest.approx(0.05 * 0.75)
    assert run.checkpoints()[-1] == 2**31 + 20 * BATCH_SIZE


def test_resume_raises_error_of_background_save(stopped_run, monkeypatch):
    def raise_disk_full(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("rlx.runs.storage.checkpoints._sync_path", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        rlx.runs.resume(stopped_run, quiet=True)
    assert read_final_arrays(stopped_run)["update"] == 4
