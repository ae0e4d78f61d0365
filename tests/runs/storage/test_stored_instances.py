"""Runs of revision 0 keep their outputs where the handling of their inputs has changed."""

import json
import shutil

import jax
import pytest

import rlx
from rlx.runs.config.schema import read_toml
from rlx.runs.storage.migration.configs import REVISION, upgrade_config
from tests.runs.tiny import ROOT, edit_config


def test_stored_entities_run_detects_padding_after_normalization(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    path = shutil.copytree(ROOT / "tests/runs/data/format_2/entities", tmp_path / "run")
    assert not rlx.runs.load(path).policy().network.raw_padding


def test_upgrade_config_migrates_subclass_of_entities():
    document = read_toml(ROOT / "tests/runs/data/format_2/entities/config.toml")
    migrated = upgrade_config(document | {"network": "networks.py:Subclass"}, 2)
    assert migrated["network_args"]["raw_padding"] is False


def test_stored_run_opens_with_due_date_column_in_instance(tmp_path):
    table = tmp_path / "orders.csv"
    table.write_text("job,operation,machine,duration,due\na,1,x,5,9\na,2,y,2,9\n")
    env = rlx.make("JobShop", instance=str(table), strict_instance=False)
    ppo = rlx.PPO(env, network=rlx.networks.MLP(()), num_envs=4)
    path = rlx.runs.save(tmp_path / "run", ppo, ppo.init(jax.random.key(0)))
    manifest = json.loads((path / "manifest.json").read_text())
    del manifest["config"]["env.strict_instance"]
    (path / "manifest.json").write_text(json.dumps(manifest))
    edit_config(path, "strict_instance = false\n", "")
    with pytest.raises(ValueError, match="the column 'due'"):
        rlx.runs.load(path)
    edit_config(path, f"revision = {REVISION}\n", "")
    assert rlx.runs.load(path).env.instance.duration.tolist() == [[5, 2]]
    with pytest.raises(ValueError, match="the column 'due'"):  # as a new instance
        rlx.runs.load(path, instance=str(table))
    with pytest.raises(ValueError, match="the column 'due'"):
        rlx.runs.compare(path, instances=[table])
