import dataclasses
import shutil
import tomllib
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlx
from rlx.runs.config.building import build_trainer
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.schema import Config, merge_layers, read_toml
from rlx.runs.storage import run_directory
from tests.runs.tiny import ENV, SOURCE, Corridor, Linear

RUN_NAME = "stopped"  # the directory of the fixture `stopped_run`
CANONICAL_TOML = (
    f'env = "{ENV}"\ntotal_steps = 1000\nlearning_rate = 0.5\n[sweep]\n"env.prize" = [1, 2]\n'
)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CANONICAL_TOML,
        CANONICAL_TOML.replace("\n", "\r\n"),
        CANONICAL_TOML.replace("\n", "\r"),
        "# Größe\n\n" + CANONICAL_TOML.replace(" = ", "\t=\t").replace("\n", "  \n\n").rstrip(),
        CANONICAL_TOML.replace("1000", "1e3").replace("learning_rate", "learning-rate"),
        CANONICAL_TOML.replace('"env.prize"', "env.prize"),
    ],
)
def test_read_toml_accepts_encodings_and_spellings(tmp_path, text):
    (tmp_path / "c.toml").write_bytes(text.encode())
    config = resolve_config(read_toml(tmp_path / "c.toml"))
    assert config == resolve_config(tomllib.loads(CANONICAL_TOML))
    assert config.settings["total_steps"] == 1000 and config.sweep == {"env.prize": (1, 2)}


def test_resolve_config_prefers_options_to_file_to_preset():
    file = {"env": ENV, "num_envs": 8, "gamma": 0.5, "sweep": {"gae_lambda": [0.1, 0.2]}}
    config = resolve_config(file, {"gamma": 0.7, "gae_lambda": 0.3})
    expected = {"rollout_length": 8, "num_envs": 8, "gamma": 0.7, "gae_lambda": 0.3}
    assert expected.items() <= config.settings.items() and not config.sweep
    assert build_trainer(config).network == Linear(trap_bias=100.0)
    other = resolve_config(file, {"network": "mlp", "network_args": {"hidden": 8}})
    assert build_trainer(other).network == rlx.networks.MLP(hidden=(8,))


def test_stored_config_ignores_later_preset(finished_run, monkeypatch):
    preset = {"network": rlx.networks.MLP(), "potential": "cell", "value_clip": 1.0, "gamma": 0.1}
    monkeypatch.setattr(Corridor, "preset", preset)
    assert resolve_config(read_toml(finished_run.path / "config.toml")) == finished_run.config
    assert rlx.runs.load(finished_run.path).lanes[0].ppo == finished_run.lanes[0].ppo


def test_resolve_config_stores_objects_by_name():
    config = resolve_config(
        {"env": Corridor(prize=2.0), "potential": Corridor().potentials["cell"]}
    )
    assert (config.env, config.env_args["prize"]) == (ENV, 2.0)
    assert config.potential == f"{SOURCE}:compute_potential"
    with pytest.raises(ValueError, match="stores the potential by name"):
        resolve_config({"env": ENV, "potential": lambda state: 0.0})


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ({}, {"sweep": {"env.slip": [0, 0.3]}, "env_args": {"reward": "step"}}),
        ({"sweep": {"env": {"slip": [0, 0.3]}}}, {"env_args": {"reward": "step"}}),
    ],
)
def test_resolve_config_applies_arguments_and_sweeps_to_instance(file, options):
    env = rlx.make("GridWorld-10x10", slip=0.1, reward="goal")
    for instance in (env, env.replace()):  # the copy is stored by its class and fields
        config = resolve_config(file, options, {"env": instance})
        assert (config.sweep, config.env_args["reward"]) == ({"env.slip": (0, 0.3)}, "step")


def test_resolve_config_overrides_file_only_with_non_default_fields():
    file = {"env_args": {"prize": 5, "poison_age": 9}, "network": "mlp"}
    file |= {"network_args": {"hidden": [8]}, "sweep": {"network.activation": ["relu", "tanh"]}}
    network = rlx.networks.MLP(activation="relu")
    config = resolve_config(file, {"network": network}, {"env": Corridor(prize=2.0)})
    assert (config.env_args["prize"], config.env_args["poison_age"]) == (2, 9)
    assert config.network_args["hidden"] == (8,) and config.num_trials == 2
    assert build_trainer(resolve_config({}, {"env": ENV, "network": Linear()})).network == Linear(
        trap_bias=0.0
    )


def test_resolve_config_stores_name_passed_to_make():
    config = resolve_config({"env": rlx.make("gymnax:CartPole-v1", gravity=1.6)})
    assert (config.env, config.env_args) == ("gymnax:CartPole-v1", {"gravity": 1.6})


def make_corridor(prize, poison_age=-1):
    return Corridor(prize, poison_age)


def test_resolve_config_stores_factory_and_rejects_lambda():
    config = resolve_config(
        {}, {"env_args": {"poison_age": 4}}, {"env": partial(make_corridor, 3.0)}
    )
    assert build_trainer(config).env == Corridor(3.0, 4) and config.env.endswith(
        "test_config:make_corridor"
    )
    with pytest.raises(ValueError, match="class or def"):
        resolve_config({"env": lambda: Corridor()})


def test_build_trainer_takes_unnamed_components_from_preset(monkeypatch):
    class Local(Linear):
        pass

    preset = {"network": Local(trap_bias=3.0), "potential": lambda state: 7.0}
    monkeypatch.setattr(Corridor, "preset", preset)
    ppo = build_trainer(resolve_config({"env": ENV}))
    assert ppo.network == Local(trap_bias=3.0) and ppo.potential(None) == 7.0


TOML_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3).map(tuple),
    max_leaves=5,
)


@given(st.dictionaries(st.text(), TOML_VALUES, max_size=3))
def test_config_round_trips_through_toml(env_args):
    config = Config.from_layer(merge_layers({"env": ENV, "env_args": env_args}))
    assert Config.from_layer(merge_layers(tomllib.loads(config.to_toml({})))) == config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"ppo": {"gamma": 0.9}}, "at the top of the file"),
        ({"gamma": True}, "gamma must be a number"),
        ({"num_envs": 2.5}, "num_envs must be an integer"),
        ({"total_steps": float("inf")}, "total_steps must be an integer"),
        ({"seeds": 0}, "seeds must be at least 1"),
        ({"seeds": 10**9}, "at most 100,000 trials"),
        ({"num_minibatches": 5}, "must divide"),
        ({"network": "mpl"}, "did you mean 'mlp'"),
        ({"network_args": {"trap_bais": 1}}, "did you mean 'trap_bias'"),
        ({"network_args": {"trap_bias": "high"}}, "trap_bias of Linear must be a number"),
        ({"potential": "cel"}, "did you mean 'cell'"),
        ({"sweep": {"gama": [1]}}, "did you mean 'gamma'"),
        ({"sweep": {"prize": [1]}}, "did you mean 'env.prize'"),
        ({"sweep": {"gamma": [0.5, 2]}}, "gamma must be between 0 and 1"),
        ({"sweep": {"gamma": 0.5}}, "needs a list"),
        ({"sweep": {"gamma": [1, 1.0]}}, "repeats a value"),
        ({"rollout_length": 2**40}, "GiB.*lower num_envs or rollout_length"),
        ({"seeds": 1000, "memory_limit": 1e-5}, "use fewer seeds"),
    ],
)
def test_train_rejects_invalid_options_before_writing(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        rlx.runs.train(ENV, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_train_leaves_directory_unused_after_compile_error(tmp_path, monkeypatch):
    monkeypatch.setattr("rlx.runs.engine.memory.compile_to_fit", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rlx.runs.train(ENV, tmp_path, quiet=True)
    run_directory.require_unused_directory(tmp_path)


def test_load_rejects_newer_format(stopped_run):
    config = stopped_run / "config.toml"
    config.write_text(config.read_text().replace("format = 2", "format = 3"))
    with pytest.raises(ValueError, match="upgrade rlx"):
        rlx.runs.load(stopped_run)


@pytest.mark.parametrize(
    ("changes", "cwd"),
    [
        ({"env": f"{RUN_NAME}/stored.py:Env"}, "."),
        ({"env": "stored:Env"}, RUN_NAME),
        ({"env": f"gymnasium:{RUN_NAME}.stored:Env-v0"}, "."),
        ({"env_args": {"id": f"{RUN_NAME}.stored:Env-v0"}}, "."),
        ({"network": f"{RUN_NAME}.stored:Net"}, "."),
        ({"potential": "link.py:f"}, "."),
        ({"extensions": ("link.py:Penalty",)}, "."),
        ({"sweep": {"potential": ("stored.py:f",)}}, RUN_NAME),
    ],
)
def test_load_and_resume_reject_code_inside_run_directory(stopped_run, monkeypatch, changes, cwd):
    (stopped_run / "stored.py").write_text("raise SystemExit('executed')")
    (stopped_run.parent / "link.py").symlink_to(stopped_run / "stored.py")
    run_directory.write_config(
        stopped_run, dataclasses.replace(run_directory.read_config(stopped_run)[0], **changes)
    )
    monkeypatch.chdir(stopped_run.parent / cwd)
    for open_run in (rlx.runs.load, rlx.runs.resume):
        with pytest.raises(ValueError, match="never executed"):
            open_run(stopped_run)


@pytest.mark.parametrize("component", ["env", "network"])
def test_load_rejects_arbitrary_callable(stopped_run, component):
    changes = {component: "os:mkdir", f"{component}_args": {"path": str(stopped_run / "called")}}
    run_directory.write_config(
        stopped_run, dataclasses.replace(run_directory.read_config(stopped_run)[0], **changes)
    )
    with pytest.raises(ValueError, match="os:mkdir is not"):
        rlx.runs.load(stopped_run)
    assert not (stopped_run / "called").exists()


@pytest.mark.parametrize("name", ["user_corridor.py:Corridor", "user_corridor_2:Corridor"])
def test_resolve_config_makes_user_files_absolute(tmp_path, monkeypatch, name):
    source = shutil.copy(SOURCE, tmp_path / f"{name.split(':')[0].removesuffix('.py')}.py")
    source.write_text(source.read_text().replace("    prize:", "    notes: str = ''\n    prize:"))
    (tmp_path / "table.txt").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(SOURCE.parent)  # so that sys.path is restored afterwards
    config = resolve_config({"env": name, "env_args": {"notes": "table.txt"}})
    assert (config.env, config.network) == (f"{source}:Corridor", f"{source}:Linear")
    assert config.env_args == {"notes": str(tmp_path / "table.txt")}


def test_resolve_config_treats_bare_name_as_path_only_if_env_reads_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop").write_text("2 2\n0 1 1 2\n1 3 0 4\n")
    (tmp_path / "goal").touch()
    shop = resolve_config({"env": "JobShop", "env_args": {"instance": "shop"}})
    grid = resolve_config({"env": "GridWorld-10x10", "env_args": {"reward": "goal"}})
    assert (shop.env_args["instance"], grid.env_args["reward"]) == (str(tmp_path / "shop"), "goal")
