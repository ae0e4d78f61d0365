"""A signal that arrives before the first update."""

import signal

import chex
import jax
import pytest

import rlx
from rlx.runs.training import job
from tests.runs.tiny import BATCH_SIZE, ENV, assert_same_run

pytestmark = pytest.mark.usefixtures("without_curve")


def train_with_early_signal(path, signal_number, monkeypatch, **options):
    """Return the `Interrupted` of a run that gets a signal just before imitation would begin."""
    compute_arrays = job.compute_warm_start_arrays

    def send_signal_first(*args):
        signal.raise_signal(signal_number)
        return compute_arrays(*args)

    with monkeypatch.context() as patch, pytest.raises(rlx.runs.Interrupted) as raised:
        patch.setattr(job, "compute_warm_start_arrays", send_signal_first)
        rlx.runs.train(ENV, path, quiet=True, **options)
    return raised.value


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_during_imitation_saves_cloned_policy(signal_number, tmp_path, monkeypatch):
    options = {"imitate": "random", "imitation_steps": 2 * BATCH_SIZE}
    error = train_with_early_signal(tmp_path / "run", signal_number, monkeypatch, **options)
    assert str(error).startswith("saved") and error.signal == signal_number
    run = rlx.runs.load(tmp_path / "run")
    assert run.checkpoints() == [0]
    expected = run.lanes[0].ppo.imitate(jax.random.key(0), "random", 2 * BATCH_SIZE)
    chex.assert_trees_all_close(run.policy().params, expected.params, atol=1e-6)

    uninterrupted = rlx.runs.train(ENV, tmp_path / "uninterrupted", quiet=True, **options)
    monkeypatch.delattr(rlx.PPO, "imitate")
    assert_same_run(rlx.runs.resume(run, quiet=True), uninterrupted)
    assert run.checkpoints() == [3 * BATCH_SIZE, 5 * BATCH_SIZE, 8 * BATCH_SIZE, 10 * BATCH_SIZE]


def test_signal_before_first_checkpoint_reports_no_save(finished_run, tmp_path, monkeypatch):
    error = train_with_early_signal(tmp_path / "run", signal.SIGTERM, monkeypatch, log_points=4)
    assert str(error).startswith("had no progress to save")
    assert_same_run(rlx.runs.resume(tmp_path / "run", quiet=True), finished_run)
