import subprocess
import sys

import jax
import pytest

import rlx
from rlx import registry
from rlx.errors import make_name_error
from rlx.registry.factories import is_environment_source

SOURCE = """
from __future__ import annotations
import rlx

class UserEnv(rlx.Env):
    slip: float = 0.0

class PathEnv(rlx.Env):
    path: str = rlx.static()

instance = UserEnv(slip=0.5)

def make_annotated(slip: float = 0.25) -> rlx.Env:
    return UserEnv(slip)

def make_unannotated(slip=0.25):
    return UserEnv(slip)

def make_non_env() -> UserEnv:
    return 3

if __name__ == "__main__":
    class Guarded(UserEnv): ...
"""


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A working directory with my_env.py, whose modules are unloaded afterwards."""
    (tmp_path / "my_env.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in ("my_env", "sibling"):
        sys.modules.pop(name, None)


def test_list_names_does_not_import_jax():
    code = (
        "import sys, rlx.registry as r; print('Flags-5x5' in r.list_names(), 'jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"


def test_make_passes_arguments_to_built_in_environment():
    assert rlx.make("GridWorld-10x10", slip=0.125).slip == 0.125


def test_make_returns_same_class_for_file_and_module(working_directory):
    by_file, by_module = (
        rlx.make("my_env.py:UserEnv", slip=0.1),
        rlx.make("my_env:UserEnv", slip=0.1),
    )
    assert by_file == by_module == rlx.make(f"{working_directory}/my_env.py:UserEnv", slip=0.1)
    assert by_file.slip == 0.1


def test_make_finds_module_in_working_directory(working_directory):
    assert rlx.make("my_env:UserEnv").slip == 0.0


def test_load_object_keeps_search_path_for_installed_module(working_directory):
    before = list(sys.path)
    registry.load_object("math:pi")
    assert sys.path == before


def test_make_replaces_fields_of_instance(working_directory):
    assert rlx.make("my_env.py:instance").slip == 0.5
    assert rlx.make("my_env.py:instance", slip=0.75).slip == 0.75


FACTORIES = """
import copy, functools, shutil
import gymnasium as gym
from shutil import rmtree
from my_env import UserEnv, make_unannotated, instance

ENV_CLASSES = {"user": UserEnv}
partial_factory = functools.partial(make_unannotated, 0.5)

def return_argument(env):
    return env

def make_wrapped():
    env = gym.make("FrozenLake-v1")
    env = gym.wrappers.TimeLimit(env, 5)
    return return_argument(env)

def make_with_local_import():
    from my_env import UserEnv as LocalEnv
    return LocalEnv()

def make_from_dict(name="user"):
    return ENV_CLASSES[name]()

def make_copy(fresh=False):
    return make_unannotated() if fresh else copy.deepcopy(instance)

def remove_directory(path):
    shutil.rmtree(path)

def run_experiment(path):
    env = UserEnv()
    shutil.rmtree(path)
    return len([env])

def make_closure(path):
    shutil.rmtree(path)
    def make_env():
        return UserEnv()
    return make_env

def wrap_non_env(path):
    return return_argument(rmtree(path))
"""


@pytest.mark.parametrize(
    "name",
    [
        "make_unannotated",
        "partial_factory",
        "make_with_local_import",
        "make_from_dict",
        "make_copy",
    ],
)
def test_make_accepts_unannotated_factory(working_directory, name):
    (working_directory / "sibling.py").write_text(FACTORIES)
    assert type(rlx.make(f"sibling:{name}")) is type(rlx.make("my_env.py:make_annotated"))


def test_make_accepts_factory_that_wraps_gymnasium_environment(working_directory):
    (working_directory / "sibling.py").write_text(FACTORIES)
    assert rlx.make("sibling.py:make_wrapped").action_space == rlx.spaces.Discrete(4)


@pytest.mark.parametrize(
    "name", ["remove_directory", "run_experiment", "make_closure", "wrap_non_env", "rmtree"]
)
def test_make_does_not_call_other_user_functions(working_directory, name):
    (working_directory / "sibling.py").write_text(FACTORIES)
    (working_directory / "kept").mkdir()
    with pytest.raises(ValueError, match="annotate it"):
        rlx.make(f"sibling.py:{name}", path="kept")
    assert (working_directory / "kept").exists()


@pytest.mark.parametrize("name", ["os:system", "subprocess:run", "shutil:rmtree", "rlx.runs:train"])
def test_is_environment_source_rejects_library_functions(name):
    assert not is_environment_source(registry.load_object(name))


@pytest.mark.parametrize("name", ["my_env.py:x", "my_env:x"])
@pytest.mark.parametrize(
    "training",
    [
        "import rlx\nrlx.runs.train(x)",
        "from rlx.runs import train as t\ndef run_training(): t(x)\nrun_training()",
    ],
)
def test_load_object_rejects_unguarded_training_script(working_directory, name, training):
    (working_directory / "my_env.py").write_text(f"x = 7\nopen('ran', 'w').close()\n{training}")
    with pytest.raises(ValueError, match="move the training under `if __name__"):
        registry.load_object(name)
    assert not (working_directory / "ran").exists()


def test_load_object_rejects_training_through_another_file(working_directory):
    (working_directory / "sibling.py").write_text(
        "import rlx\ndef run_training(): rlx.runs.train('Flags-5x5')"
    )
    (working_directory / "my_env.py").write_text("import sibling\nsibling.run_training()")
    with pytest.raises(ValueError, match="move the training under `if __name__"):
        registry.load_object("my_env.py:x")
    assert not (working_directory / "runs").exists()


def test_make_converts_none_to_string_for_string_field(working_directory):
    assert rlx.make("my_env.py:PathEnv", path=None).path == "none"


@pytest.mark.parametrize("name", ["os:mkdir", "os:makedirs", "pathlib:Path"])
def test_make_does_not_call_library_callables(working_directory, name):
    with pytest.raises(ValueError, match="is not an environment"):
        rlx.make(name, **{"name" if name == "os:makedirs" else "path": "made"})
    assert not (working_directory / "made").exists()


def test_make_accepts_traced_arguments(working_directory):
    slips = jax.numpy.array([0.25, 0.5])
    assert jax.vmap(lambda p: rlx.make("my_env.py:UserEnv", slip=p))(slips).slip.tolist() == [
        0.25,
        0.5,
    ]


@pytest.mark.parametrize("file", ["json.py", "my-env.v2.py"])
def test_load_object_accepts_any_file_name_and_sibling_imports(working_directory, file):
    (working_directory / "sub").mkdir()
    (working_directory / "sub" / "sibling.py").write_text("VALUE = 7")
    (working_directory / "sub" / file).write_text("from sibling import VALUE\nvalues = [VALUE]")
    assert registry.load_object(f"sub/{file}:values") == [7]
    assert registry.load_object(f"sub/{file}:values") is registry.load_object(f"sub/{file}:values")
    assert hasattr(sys.modules["json"], "loads")


def test_make_reads_file_with_bom_and_crlf(working_directory):
    (working_directory / "my_env.py").write_text(SOURCE, encoding="utf-8-sig", newline="\r\n")
    assert rlx.make("my_env.py:instance").slip == 0.5


def test_make_propagates_import_error_from_user_module(working_directory):
    (working_directory / "my_env.py").write_text("import not_installed_anywhere")
    with pytest.raises(ModuleNotFoundError, match="not_installed_anywhere"):
        rlx.make("my_env:UserEnv")


def test_load_object_retries_file_after_failed_import(working_directory):
    (working_directory / "a-b.py").write_text("x = 1 / 0")
    with pytest.raises(ZeroDivisionError):
        registry.load_object("a-b.py:x")
    (working_directory / "a-b.py").write_text("x = 'fixed'")
    assert registry.load_object("a-b.py:x") == "fixed"


@pytest.mark.parametrize(
    ("name", "env_args", "message"),
    [
        ("mining-10x1", {}, "did you mean 'Mining-10x10'"),
        ("zzz", {}, "choose from .*JobShop.*my_env.py:MyEnv"),
        ("gymnx:CartPole-v1", {}, "did you mean 'gymnax'"),
        ("gymnax:cartpole", {}, "did you mean 'CartPole-v1'"),
        ("gymnax:CartPole-v1", {"gravty": 1}, "did you mean 'gravity'"),
        ("gymnax:CartPole-v1", {"gravity": "high"}, "gravity must be a number"),
        ("gymnax:Catch-bsuite", {"row": 5}, "did you mean 'rows'"),
        ("pgx:connect4", {}, "did you mean 'connect_four'"),
        ("pgx:2048", {"timelimit": 5}, "did you mean 'time_limit'"),
        ("jumanji:Snake", {}, "did you mean 'Snake-v1'"),
        ("jumanji:Snake-v1", {"numrows": 5}, "did you mean 'num_rows'"),
        ("gymnasium:FrozenLake", {}, "did you mean 'FrozenLake-v1'"),
        ("gymnasium:FrozenLake-v1", {"slippery": True}, "did you mean 'is_slippery'"),
        ("GridWorld-10x10", {"slipp": 0.1}, "did you mean 'slip'"),
        ("my_en.py:UserEnv", {}, "did you mean 'my_env.py'"),
        ("my_env.py:UserEvn", {}, "did you mean 'UserEnv'"),
        ("my_env.py", {}, "name the class too"),
        ("my_env.py:UserEnv", {"slop": 1}, "did you mean 'slip'"),
        ("my_env.py:instance", {"slop": 1}, "did you mean 'slip'"),
        ("my_env.py:PathEnv", {}, "needs a value for path"),
        ("my_env.py:UserEnv", {"slip": "abc"}, "slip of UserEnv must be a number, not 'abc'"),
        (
            "my_env.py:make_unannotated",
            {"slip": "off"},
            "slip of make_unannotated must be a number",
        ),
        ("gymnasium:FrozenLake-v1", {"is_slippery": "no"}, "is_slippery .* must be true or false"),
        ("gymnasium:FrozenLake-v1", {"map_name": "5x5"}, "cannot be built from {'map_name'"),
        ("JobShop", {"jobs": "many"}, "jobs of job_shop must be a number"),
        ("my_env.py:Guarded", {}, "move it to the top level"),
        ("__main__:Missing", {}, "notebook .* write my_file.py:Missing"),
        ("my_env.py:make_non_env", {}, "but got int"),
        ("my_env.py:", {}, "expected my_module:name"),
        ("a/b:C", {}, "neither a module name nor a path"),
    ],
)
def test_make_reports_invalid_input_in_one_line(working_directory, name, env_args, message):
    with pytest.raises(ValueError, match=message) as caught:
        rlx.make(name, **env_args)
    assert "\n" not in str(caught.value)


def test_make_name_error_truncates_long_option_list():
    assert str(make_name_error("game", "zzz", map(str, range(1000)))).endswith(", ...")
