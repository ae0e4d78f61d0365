import shutil

import pytest

import rlx
from tests.runs.tiny import BATCH_SIZE, ENV


@pytest.fixture(scope="module", autouse=True)
def child_process_settings():
    """Environment variables with which child processes start quickly and hit the parent's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_PLATFORMS", "cpu")
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        yield


@pytest.fixture
def without_curve(monkeypatch):
    """Skip curve.png at the end of a run. It takes longer than training a small run."""
    monkeypatch.setattr("rlx.runs.report.summary._write_curve", lambda run: False)


def get_or_train_run(tmp_path_factory, name, **options):
    """Return the run `name`, and train it on first use."""
    path = tmp_path_factory.getbasetemp() / name
    if not path.exists():
        rlx.runs.train(ENV, path, log_points=4, quiet=True, **options)
    return rlx.runs.load(path)


@pytest.fixture
def finished_run(tmp_path_factory):
    """A run of 10 uninterrupted updates. Tests must not modify it."""
    return get_or_train_run(tmp_path_factory, "finished")


@pytest.fixture
def swept_run(tmp_path_factory):
    """A run of 3 seeds at each of 4 sweep points, with a potential. Tests must not modify it."""
    sweep = {"shaping_scale": [0.0, 1.0], "env.prize": [1.0, 5.0]}
    return get_or_train_run(tmp_path_factory, "swept", seeds=3, sweep=sweep, potential="cell")


@pytest.fixture
def stopped_run(tmp_path_factory, tmp_path):
    """The directory of a copy of `finished_run` after 4 updates, between two rows of metrics."""
    run = get_or_train_run(tmp_path_factory, "stopped", stop_at=4 * BATCH_SIZE)
    return shutil.copytree(run.path, tmp_path / "stopped")
