"""How old formats are upgraded. test_format_1.py and test_format_2.py pin their outputs."""

import dataclasses
import json
import shutil
import tomllib

import pytest

import rlx
from rlx.ppo import Settings
from rlx.runs.storage import checkpoints
from rlx.runs.storage.config_compatibility import check_config_edits
from rlx.runs.storage.manifest import read_manifest
from rlx.runs.storage.migration import configs
from rlx.runs.storage.migration.arrays import upgrade_arrays
from rlx.runs.storage.run_directory import read_config
from tests.runs.tiny import ROOT, edit_config, read_files

pytestmark = pytest.mark.usefixtures("without_curve")


@pytest.fixture
def format_1_run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # its config names the environment by a relative path
    return shutil.copytree("tests/runs/data/format_1", tmp_path / "old")


def test_setting_missing_from_format_1_takes_old_value(format_1_run, monkeypatch):
    monkeypatch.setitem(configs._ADDED, "gae_lambda", (0, 0.5))
    edit_config(format_1_run, "gae_lambda = 0.95", "")
    assert rlx.runs.load(format_1_run).config.settings["gae_lambda"] == 0.5
    monkeypatch.setattr(
        "rlx.runs.training.job.TrainingJob.train_groups", lambda job, *_, **__: job.config
    )
    repeated = rlx.runs.train(out=format_1_run.parent / "new", config=format_1_run / "config.toml")
    assert repeated.settings["gae_lambda"] == 0.5


def test_old_value_applies_only_to_revisions_before_setting_was_added(monkeypatch):
    monkeypatch.setitem(configs._ADDED, "gae_lambda", (2, 0.5))
    before, after = (configs.upgrade_config({"made_with": {"revision": n}}, 2) for n in (1, 2))
    assert before["gae_lambda"] == 0.5 and "scale_actions" not in before
    assert "gae_lambda" not in after


def test_every_setting_that_released_configs_lack_has_an_old_value():
    config = tomllib.loads((ROOT / "tests/runs/data/format_1/config.toml").read_text())
    missing = {x.name for x in dataclasses.fields(Settings) if not x.metadata["added"]} - {*config}
    # These have no effect without an option that format 1 lacks, or their default is the old value.
    assert missing == {"average_params", "pool_size", "pool_span", "validate"}


def test_manifest_without_newer_keys_detects_only_real_edits(stopped_run, caplog):
    manifest = json.loads((stopped_run / "manifest.json").read_text())
    del manifest["config"]["target_kl"], manifest["config"]["extensions"]
    (stopped_run / "manifest.json").write_text(json.dumps(manifest))
    config = read_config(stopped_run)[0]
    check_config_edits(stopped_run, config, read_manifest(stopped_run), (), True)
    assert not caplog.text
    edit_config(stopped_run, "extensions = []", 'extensions = ["reference_kl"]')
    with pytest.raises(ValueError, match=r"^extensions has changed"):
        rlx.runs.load(stopped_run)


def test_load_writes_nothing_and_resume_upgrades_only_old_checkpoints(format_1_run, monkeypatch):
    before, upgraded_updates = read_files(format_1_run), []

    def record_upgrade(arrays):
        upgraded_updates.append(int(arrays["update"][0]))
        return upgrade_arrays(arrays)

    monkeypatch.setattr(checkpoints, "upgrade_arrays", record_upgrade)
    rlx.runs.load(format_1_run).policy()
    assert read_files(format_1_run) == before

    run = rlx.runs.resume(format_1_run, quiet=True)
    assert run.checkpoints(0) == [128, 320]
    for steps in run.checkpoints(0):
        run.policy(0, steps)
    assert set(upgraded_updates) == {4}
    # The first release rejects any format except 1.
    made_with = tomllib.loads((format_1_run / "config.toml").read_text())["made_with"]
    assert (made_with["format"], made_with["jax"]) == (2, "0.11.2")
    assert (format_1_run / "config.toml.format-1").read_bytes() == before["config.toml"]
