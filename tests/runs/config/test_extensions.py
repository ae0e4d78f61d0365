"""Extensions, `target_kl` and critic observations in a run directory."""

import shutil
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest

import rlx
from rlx.extensions import GroupBaseline, ReferenceKL
from rlx.registry import load_object
from rlx.runs.config.building import build_trainer
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.trials import group_trials, make_trials
from rlx.runs.storage.arrays import EPISODE_PREFIXES, WARM_START_PREFIXES
from tests.runs.tiny import (
    BATCH_SIZE,
    ENV,
    Corridor,
    assert_same_run,
    edit_config,
    read_final_arrays,
)

pytestmark = pytest.mark.usefixtures("without_curve")

FILE = Path(__file__).with_name("user_components.py")
COUNTER = f"{FILE}:UpdateCounter"
UpdateCounter = load_object(COUNTER)
OPTIONS = {
    "extensions": [COUNTER, ReferenceKL(), GroupBaseline(group_size=2)],
    "sweep": {"extension.increment": [1, 2.5]},
    "extension_args": {"UpdateCounter.weight": 0.25},
    "target_kl": 10.0,
    "devices": 1,
    "milestones": 0,
    "quiet": True,
}


@pytest.fixture(scope="module")
def stopped_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("extensions") / "run"
    return rlx.runs.train(ENV, path, stop_at=4 * BATCH_SIZE, **OPTIONS).path


@pytest.fixture
def extension_run(stopped_template, tmp_path):
    """A run with three extensions and two trials, stopped after 4 of 10 updates."""
    return shutil.copytree(stopped_template, tmp_path / "run")


def resolve_extensions(file, **options):
    config = resolve_config({"env": ENV} | file, options)
    return [trial.ppo.extensions for trial in make_trials(config)]


def test_resume_restores_extension_state_exactly(extension_run, tmp_path):
    resumed = rlx.runs.resume(extension_run, quiet=True)
    assert read_final_arrays(resumed)["extensions.0"].tolist() == [[10, 10], [25, 25]]
    assert {row["constant_loss"] for row in resumed.metrics()} == {0.25}
    assert resumed.find(point={"extension.increment": 2.5}) == [1] and len(resumed.groups) == 1
    assert_same_run(resumed, rlx.runs.train(ENV, tmp_path / "uninterrupted", **OPTIONS))


def test_checkpoint_classifies_extension_and_reset_group_arrays(extension_run):
    names = read_final_arrays(extension_run).keys()
    assert {"actors.reset_group.key_data", "actors.reset_group.episode_id"} <= {
        name for name in names if name.startswith(EPISODE_PREFIXES)
    }
    assert {"extensions.0", "extensions.1.frozen.params.Dense_0.kernel"} <= {
        name for name in names if name.startswith(WARM_START_PREFIXES)
    }


def test_config_stores_every_extension_field(extension_run):
    document = tomllib.loads((extension_run / "config.toml").read_text())
    assert document["extensions"] == [COUNTER, "reference_kl", "group_baseline"]
    assert document["extension_args"] == {
        "UpdateCounter.weight": 0.25,
        "UpdateCounter.increment": 1,
        "UpdateCounter.size": 2,
        "reference_kl.weight": 0.1,
        "reference_kl.reference": "None",
        "group_baseline.group_size": 2,
    }
    assert resolve_config(document) == rlx.runs.load(extension_run).config


def test_resume_accepts_edited_numeric_field_and_target_kl(extension_run, caplog):
    edit_config(extension_run, 'weight" = 0.25', 'weight" = 2.0')
    edit_config(extension_run, "target_kl = 10.0", "target_kl = 20.0")
    assert rlx.runs.resume(extension_run, quiet=True).metrics()[-1]["constant_loss"] == 2
    assert caplog.messages == [
        "target_kl has changed from 10.0 to 20.0 since the run was saved",
        "extension.UpdateCounter.weight has changed from 0.25 to 2.0 since the run was saved",
    ]


@pytest.mark.parametrize(
    ("before", "after", "key"),
    [
        ('group_size" = 2', 'group_size" = 4', "extension.group_baseline.group_size"),
        ('"reference_kl",\n    "group_baseline"', '"group_baseline", "reference_kl"', "extensions"),
    ],
)
def test_load_rejects_edited_static_field_or_extension_list(extension_run, before, after, key):
    edit_config(extension_run, before, after)
    with pytest.raises(ValueError, match=f"^{key} has changed"):
        rlx.runs.load(extension_run)


def test_load_follows_moved_extension_file(extension_run, tmp_path, caplog):
    expected = rlx.runs.load(extension_run).policy(1).params
    moved = Path(shutil.copy(FILE, tmp_path))
    edit_config(extension_run, str(FILE), str(moved))
    moved.write_text(f"{moved.read_text()}\n# modified\n")
    actual = rlx.runs.load(extension_run).policy(1).params
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert caplog.messages == [f"{moved} has changed since the run was trained with it"]
    moved.unlink()
    with pytest.raises(ValueError, match=r"unknown file .*user_components\.py"):
        rlx.runs.load(extension_run)


@pytest.mark.parametrize(
    "arguments",
    [{"weight": 0.5}, {"reference_kl.weight": 0.5}, {"reference_kl": {"weight": 0.5}}],
)
def test_extension_argument_accepts_each_spelling(arguments):
    file = {"extensions": ["reference_kl", "group_baseline"], "extension_args": arguments}
    file["num_envs"] = 8
    assert resolve_extensions(file) == [(ReferenceKL(0.5), GroupBaseline())]


def test_later_layer_overrides_extension_field_in_other_spelling():
    file = {"extensions": ["reference_kl"], "sweep": {"extension.reference_kl.weight": [1, 2]}}
    assert resolve_extensions(file, extension_args={"weight": 3}) == [(ReferenceKL(3),)]
    actual = resolve_extensions(file, sweep={"extension.weight": [4, 5]})
    assert actual == [(ReferenceKL(4),), (ReferenceKL(5),)]


def test_replaced_extension_list_keeps_only_arguments_of_remaining_extensions():
    file = {"extensions": ["reference_kl", "group_baseline"]}
    file["extension_args"] = {"weight": 3, "group_size": 2}
    actual = resolve_extensions(file, extensions=[COUNTER, "group_baseline"])
    assert actual == [(UpdateCounter(), GroupBaseline(2))]


def test_extension_instance_overrides_preset_but_file_only_with_non_default_fields(monkeypatch):
    preset = Corridor().preset | {"extensions": [UpdateCounter(size=3)]}
    monkeypatch.setattr(Corridor, "preset", preset)
    assert resolve_extensions({}) == [(UpdateCounter(size=3),)]
    assert resolve_extensions({}, extensions=[]) == [()]
    file = {"extension_args": {"weight": 3, "increment": 4}}
    actual = resolve_extensions(file, extensions=[UpdateCounter(increment=5)])
    assert actual == [(UpdateCounter(weight=3, increment=5, size=2),)]


@pytest.mark.parametrize(
    ("sweep", "group_count"),
    [({"extension.scale": [1, 2]}, 1), ({"target_kl": [1, 2]}, 1), ({"extension.size": [1, 2]}, 2)],
)
def test_sweep_shares_one_program_unless_field_is_static(sweep, group_count):
    names = [COUNTER, f"{FILE}:RequiredField"]
    arguments = {} if "extension.scale" in sweep else {"scale": 1}
    file = {"env": ENV, "extensions": names, "extension_args": arguments, "sweep": sweep}
    assert len(group_trials(make_trials(resolve_config(file)))) == group_count


def make_local_extension():
    class LocalExtension(rlx.Extension):
        pass

    return LocalExtension()


@pytest.mark.parametrize(
    ("extensions", "arguments", "message"),
    [
        (["reference_k"], {}, "did you mean 'reference_kl'"),
        (["os:mkdir"], {"path": "created"}, "os:mkdir is not a subclass of rlx.Extension"),
        ([ENV], {}, "Corridor is not a subclass of rlx.Extension"),
        (["reference_kl"], {"wieght": 1}, "did you mean 'weight'"),
        ([], {"weight": 1}, "unknown extension field 'weight'"),
        (["reference_kl"], {"weight": "high"}, "weight of ReferenceKL must be a number"),
        (["reference_kl", COUNTER], {"weight": 1}, "reference_kl.weight or UpdateCounter.weight"),
        (["reference_kl", ReferenceKL()], {}, "distinct class names"),
        ([f"{FILE}:RequiredField"], {}, "needs a value for scale"),
        ([make_local_extension()], {}, "LocalExtension has none"),
        ([UpdateCounter(weight=np.ones(2))], {}, "UpdateCounter has none"),
    ],
)
def test_train_rejects_invalid_extension(tmp_path, monkeypatch, extensions, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        rlx.runs.train(ENV, "run", extensions=extensions, extension_args=arguments)
    assert not list(tmp_path.iterdir())


def test_save_stores_named_extensions_and_restores_unnamed_ones(tmp_path):
    extensions = UpdateCounter(size=3), make_local_extension()
    ppo = build_trainer(resolve_config({"env": ENV})).replace(extensions=extensions)
    state = ppo.init(jax.random.key(0)).replace(extensions=(np.float32([1, 2, 3]), None))
    run = rlx.runs.load(rlx.runs.save(tmp_path / "run", ppo, state))
    assert run.config.extensions == (COUNTER, "unnamed")
    assert run.lanes[0].ppo.extensions == extensions[:1]
    jax.tree.map(np.testing.assert_array_equal, run.policy().params, state.params)
    assert rlx.runs.restore(run.path, ppo).extensions[0].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"rlx\.runs\.restore"):
        rlx.runs.resume(run)


def test_run_stores_critic_moments_and_warm_start_resets_reference(tmp_path):
    env, options = f"{FILE}:HiddenBonus", {"extensions": ["reference_kl"], "quiet": True}
    source = rlx.runs.train(env, tmp_path / "source", **options)
    assert source.policy().critic_moments.mean.tolist() == [7]
    assert read_final_arrays(source)["actors.position.critic_obs"].tolist() == [[[7]] * 4]
    warm = read_final_arrays(rlx.runs.train(env, tmp_path / "warm", init_from=source, **options))
    assert "critic_moments.mean".startswith(WARM_START_PREFIXES) and "critic_moments.mean" in warm
    for name, expected in read_final_arrays(source).items():
        if name.startswith("params."):
            np.testing.assert_array_equal(warm[f"extensions.0.frozen.{name}"], expected)
