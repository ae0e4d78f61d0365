"""A run records its inputs: validation instances, and the policies of other runs."""

import json
import shutil
import tomllib
from pathlib import Path

import jax.numpy as jnp
import pytest

import rlx
from tests.runs.tiny import BATCH_SIZE, ENV, Corridor, assert_same_run, edit_config

pytestmark = pytest.mark.usefixtures("without_curve")


class ConstantReward(rlx.Env):
    reward: float

    action_space = Corridor.action_space
    preset = property(lambda self: Corridor().preset | {"total_steps": 4 * BATCH_SIZE})

    def reset(self, key):
        return 0, rlx.TimeStep({"cell": 0.0, "time": 0.0}, jnp.ones(3, bool))

    def step(self, key, state, action):
        return 0, self.reset(key)[1].replace(reward=self.reward, terminated=True)


def make_constant_reward(instance=None) -> rlx.Env:
    return ConstantReward(float(Path(instance).read_text()) if instance else 0.0)


def train_on_instances(tmp_path, instances, stop_at=2 * BATCH_SIZE):
    """Validate after each update, on instances whose returns are 10 and 20."""
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.txt").write_text("10")
    (tmp_path / "set/b.txt").write_text("20")
    options = {"validation_points": 4, "milestones": 0, "stop_at": stop_at, "quiet": True}
    paths = [tmp_path / name for name in instances]
    return rlx.runs.train(
        make_constant_reward, tmp_path / "run", validation_instances=paths, **options
    )


def get_column(run, name):
    return [row.get(name) for row in run.metrics()]


@pytest.mark.parametrize(
    ("instances", "change", "expected"),
    [
        (["set"], lambda path: (path / "b.txt").write_text("2"), 6),
        (["set"], lambda path: (path / "c.txt").write_text("0"), 10),
        (["set"], lambda path: (path / "b.txt").unlink(), 10),
        (["set/a.txt", "set/b.txt"], lambda path: (path / "b.txt").write_text("2"), 6),
    ],
)
def test_resume_revalidates_after_instances_change(instances, change, expected, tmp_path, caplog):
    run = train_on_instances(tmp_path, instances)
    change(tmp_path / "set")
    run = rlx.runs.resume(run, quiet=True)
    assert "has changed since the run was trained with it" in caplog.text
    assert get_column(run, "validation_return") == [expected] * 4
    assert get_column(run, "outdated_validation_return") == [15, 15, None, None]
    assert run.validated(0) == (expected, 4 * BATCH_SIZE)


def test_resume_revalidates_finished_run_after_each_change(tmp_path):
    run = train_on_instances(tmp_path, ["set"], stop_at=None)
    for content, expected in (("2", 6), ("20", 15)):
        (tmp_path / "set/b.txt").write_text(content)
        run = rlx.runs.resume(run, quiet=True)
        assert get_column(run, "validation_return") == [None, None, expected, expected]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_resume_accepts_moved_instance_directory(is_recorded, tmp_path, caplog):
    run = train_on_instances(tmp_path, ["set"])
    if not is_recorded:  # as the second release wrote it
        manifest = json.loads((run.path / "manifest.json").read_text())
        manifest["files"][str(tmp_path / "set")] = "folder set"
        (run.path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "moved").mkdir()
    shutil.move(tmp_path / "set", tmp_path / "moved/set")
    (tmp_path / "moved/set/.DS_Store").write_text("x")
    edit_config(run, str(tmp_path / "set"), str(tmp_path / "moved/set"))
    run = rlx.runs.resume(run, quiet=True)
    assert "changed" not in caplog.text
    assert get_column(run, "outdated_validation_return") == [None] * 4


def test_train_from_run_config_warns_about_changed_instances(tmp_path, caplog):
    run = train_on_instances(tmp_path, ["set"])
    (tmp_path / "set/b.txt").write_text("2")
    rlx.runs.train(out=tmp_path / "new", config=run.path / "config.toml", stop_at=1, quiet=True)
    assert f"{tmp_path / 'set'} has changed since {run.path} was trained" in caplog.text


@pytest.mark.parametrize("key", ["init_from", "imitate"])
def test_train_from_run_config_reproduces_run_or_rejects_changed_source(key, stopped_run, tmp_path):
    options = {key: str(stopped_run)} | (
        {"imitation_steps": BATCH_SIZE} if key == "imitate" else {}
    )
    first = rlx.runs.train(ENV, tmp_path / "first", quiet=True, **options)
    from_config = {"config": shutil.copy(first.path / "config.toml", tmp_path / "copy.toml")}
    assert_same_run(rlx.runs.train(out=tmp_path / "same", quiet=True, **from_config), first)

    rlx.runs.resume(stopped_run, stop_at=5 * BATCH_SIZE, quiet=True)
    with pytest.raises(
        ValueError, match=rf"\({key}\) has changed.* checkpoint {4 * BATCH_SIZE}, and"
    ):
        rlx.runs.train(out=tmp_path / "rejected", **from_config)
    assert not (tmp_path / "rejected").exists()
    pinned = {key: f"{stopped_run}@{4 * BATCH_SIZE}"}
    assert_same_run(
        rlx.runs.train(out=tmp_path / "pinned", quiet=True, **from_config, **pinned), first
    )
    current = rlx.runs.train(out=tmp_path / "current", quiet=True, **from_config, **options)
    sources = tomllib.loads((current.path / "config.toml").read_text())["made_with"]["sources"]
    assert sources[str(stopped_run)]["checkpoint"] == 5 * BATCH_SIZE


def test_resume_without_checkpoint_rejects_changed_source(stopped_run, tmp_path):
    run = rlx.runs.train(
        ENV, tmp_path / "run", init_from=stopped_run, stop_at=BATCH_SIZE, quiet=True
    )
    rlx.runs.resume(stopped_run, quiet=True)
    rlx.runs.resume(
        run, stop_at=2 * BATCH_SIZE, quiet=True
    )  # with a checkpoint, it needs no source
    shutil.rmtree(run.path / "checkpoints")
    with pytest.raises(ValueError, match=r"\(init_from\) has changed"):
        rlx.runs.resume(run, quiet=True)
