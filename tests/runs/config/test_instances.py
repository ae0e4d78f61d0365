from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.runs.config.instances import make_instance_envs
from rlx.runs.config.schema import Config
from rlx_envs.jobshop import Instance

pytestmark = pytest.mark.usefixtures("without_curve")

KEY = jax.random.key(0)
JOB_SHOP_FILE = "1 2\n0 5 1 2\n"
SQUARE = np.array([[0, 0], [0, 0.5], [0.5, 0.5], [0.5, 0]])


def list_names(instances, env="JobShop", **env_args):
    named_envs = make_instance_envs(Config(env=env, env_args=env_args), {}, instances)
    return [Path(name).name for name, _ in named_envs]


def save_run(directory, name, **env_args):
    ppo = rlx.PPO(rlx.make(name, **env_args), network=rlx.networks.MLP(()), num_envs=4)
    return rlx.runs.save(directory, ppo, ppo.init(KEY))


def test_instance_directory_skips_system_and_documentation_files_silently(tmp_path, caplog):
    instances = ["license_01", "license_plates.txt", "licensed_orders.txt", "week.txt"]
    for name in instances:
        (tmp_path / name).write_text(JOB_SHOP_FILE)
    for name in (
        "Thumbs.db",
        "desktop.ini",
        ".DS_Store",
        "~$week.xlsx",
        "README.txt",
        "README_en.txt",
        "LICENSE",
        "LICENSE-APACHE.txt",
    ):
        (tmp_path / name).write_bytes(b"\xd0\xcf\0")
    (tmp_path / "__MACOSX").mkdir()
    assert list_names(tmp_path) == instances
    assert not caplog.text
    (tmp_path / "march").mkdir()
    assert list_names(tmp_path) == instances
    assert f"skipping the subdirectory {tmp_path / 'march'}" in caplog.text


def test_instance_directory_with_only_broken_link_is_rejected(tmp_path, caplog):
    (tmp_path / "week.txt").symlink_to(tmp_path / "missing.txt")
    with pytest.raises(ValueError, match="no instances in the directory"):
        list_names(tmp_path)
    assert "week.txt: it is a broken link" in caplog.text


def test_compare_skips_its_csv_in_instance_directory(tmp_path, caplog):
    run = save_run(tmp_path / "run", "JobShop", jobs=1, machines=2)
    (directory := tmp_path / "shops").mkdir()
    (directory / "week.txt").write_text(JOB_SHOP_FILE)
    for _ in range(2):
        result = rlx.runs.compare(run, instances=directory, csv=directory / "results.csv")
        assert result.returns["policy"].tolist() == [-7]
    assert f"skipping {directory / 'results.csv'}" in caplog.text


def test_make_instance_envs_logs_each_warning_once(tmp_path, caplog):
    for name in ("a.txt", "b.txt"):
        (tmp_path / name).write_text(JOB_SHOP_FILE)
    list_names(tmp_path, jobs=3)
    assert caplog.text.count("determines the size") == 1


@pytest.mark.parametrize("index", [0, 3])
def test_make_instance_envs_names_index_of_invalid_npz_entry(tmp_path, index):
    path, numbers = tmp_path / "set.npz", np.zeros((5, 4, 2))
    numbers[index, 1, 0] = 2.5
    np.savez(path, machine=np.zeros_like(numbers), duration=numbers)
    with pytest.raises(ValueError, match=rf"set\.npz {index}: duration\[1, 0\] is 2\.5"):
        list_names(path)
    np.savez(path, demands=numbers[..., 0])
    with pytest.raises(ValueError, match=rf"set\.npz {index}: demands\[1\] is 2\.5"):
        list_names(path, "jumanji:CVRP-v1", num_nodes=3)


def test_load_accepts_dict_of_arrays_as_instance(tmp_path):
    path = save_run(tmp_path / "run", "jumanji:TSP-v1", num_cities=4)
    run = rlx.runs.load(path, instance={"coordinates": SQUARE})
    state = rlx.evaluate(run.env, run.policy(), KEY, 1).final_states
    np.testing.assert_array_equal(state.coordinates[0], SQUARE)


def test_load_accepts_named_tuple_as_instance(tmp_path):
    path = save_run(tmp_path / "run", "JobShop", jobs=1, machines=2)
    instance = Instance(machine=np.array([[1, 0]]), duration=np.array([[3, 4]]))
    assert rlx.runs.load(path, instance=instance).env.instance.duration.tolist() == [[3, 4]]


class SignEnv(rlx.Env):
    """Action 0 or 1 sets the state to -1 or 1. The third step's reward is `instance` times that."""

    instance: float = 1.0
    action_space = rlx.spaces.Discrete(2)
    hidden_information = False

    @property
    def preset(self):
        return {"potential": lambda state: 100 * self.instance * state[1], "shaping_span": None}

    def reset(self, key):
        return jnp.zeros(2), rlx.TimeStep(jnp.zeros(1), jnp.ones(2, bool))

    def step(self, key, state, action):
        time, sign = state[0] + 1, jnp.where(state[0] == 0, 2 * action - 1, state[1])
        reward = (time == 3) * self.instance * sign
        return jnp.stack([time, sign]), rlx.TimeStep(
            jnp.zeros(1), jnp.ones(2, bool), reward, time == 3
        )


def test_compare_with_search_rebuilds_closure_potential_per_instance(tmp_path):
    sizes = {"total_steps": 16, "num_envs": 4, "rollout_length": 4}
    run = rlx.runs.train(f"{__file__}:SignEnv", tmp_path / "run", quiet=True, **sizes)
    result = rlx.runs.compare(run, instances=[-1.0, 1.0], search=2, greedy=True)
    assert result.returns["policy"].tolist() == [1, 1]
