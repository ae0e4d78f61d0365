"""Runs stored by the second release. Never regenerate them: later releases must open them.

| run | features |
|---|---|
| entities | `Entities` with padding, Muon with weight decay, a schedule, imitation, validation |
| board | `Board`, `Each` with conditioned heads, a schedule-free optimizer |
| pool | an opponent pool, a `Dict` action, a schedule that ends below 0 |
| microrts | µRTS with its preset's network and potential, and a scripted opponent |

pinned.json holds that release's outputs at the stored checkpoint, and its outputs and metrics
after it resumed for two more updates.
"""

import json
import shutil

import numpy as np
import optax
import pytest

import rlx
from tests.runs.data.format_2_outputs import compute_outputs
from tests.runs.tiny import ROOT, edit_config, read_files

pytestmark = pytest.mark.usefixtures("without_curve")

DATA_DIRECTORY = ROOT / "tests/runs/data/format_2"
PINNED = json.loads((DATA_DIRECTORY / "pinned.json").read_text())


def assert_outputs_close(outputs, expected, tolerance):
    for name, values in expected.items():
        np.testing.assert_allclose(outputs[name], values, atol=tolerance, err_msg=name)


def center_logits(outputs):
    """Remove the bias shared by all logits. Its gradient is rounding error, which Adam rescales."""
    return outputs | {"logits": np.subtract(outputs["logits"], np.mean(outputs["logits"]))}


@pytest.mark.parametrize("name", PINNED)
def test_format_2_run_opens_and_resumes_with_pinned_outputs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # the configs name the environments by relative paths
    run = rlx.runs.load(shutil.copytree(DATA_DIRECTORY / name, tmp_path / "run"))
    assert_outputs_close(compute_outputs(run, None), PINNED[name]["stored"], 1e-5)
    assert read_files(run.path) == read_files(DATA_DIRECTORY / name)

    stored_rows = run.metrics()
    rlx.runs.resume(run, quiet=True)
    resumed = rlx.runs.load(run.path)
    outputs, expected_outputs = compute_outputs(resumed, 128), PINNED[name]["resumed"]
    assert_outputs_close(center_logits(outputs), center_logits(expected_outputs), 1e-4)
    assert resumed.metrics()[:2] == stored_rows
    for row, expected in zip(resumed.metrics()[2:], PINNED[name]["metrics"], strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def make_user_adamw(learning_rate, **kwargs) -> optax.GradientTransformation:
    return optax.adamw(learning_rate, **kwargs)


@pytest.mark.parametrize("optimizer", ["adamw", f"{__name__}:make_user_adamw"])
def test_stored_sweep_passes_migrated_argument_only_to_muon(tmp_path, monkeypatch, optimizer):
    monkeypatch.chdir(ROOT)
    shutil.copy(DATA_DIRECTORY / "entities/config.toml", tmp_path)
    edit_config(tmp_path, "[sweep]", f'[sweep]\noptimizer = ["muon", "{optimizer}"]')
    arguments = [dict(trial.ppo.optimizer.arguments) for trial in rlx.runs.load(tmp_path).lanes]
    assert arguments == [{"weight_decay": 0.5, "adam_weight_decay": 0}, {"weight_decay": 0.5}]
