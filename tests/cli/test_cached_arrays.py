"""User code that creates a JAX array on first use, and caches it."""

import pytest

import rlx
from rlx.cli import main

pytestmark = pytest.mark.usefixtures("without_curve")

SOURCE = """
import functools
import jax.numpy as jnp
import rlx

@functools.cache
def get_rewards():
    return jnp.ones(2) + 2

class Bandit(rlx.Env):
    action_space = rlx.spaces.Discrete(2)

    def reset(self, key):
        return 0, rlx.TimeStep(jnp.zeros(1), jnp.ones(2, bool))

    def step(self, key, state, action):
        return 0, self.reset(key)[1].replace(reward=self.get_reward(action), terminated=True)

    def get_reward(self, action):
        return 0.0

class CachingBandit(Bandit):
    def get_reward(self, action):
        return get_rewards()[action]

def compute_potential(state):
    return get_rewards()[state]
"""
FLAGS = ["--total-steps=8", "--num-envs=2", "--rollout-length=4", "--devices=1", "--quiet"]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "caching-bandit.py").write_text(SOURCE)
    return tmp_path / "caching-bandit.py"


def test_train_accepts_env_with_cached_array(source, tmp_path):
    assert main(["train", f"{source}:CachingBandit", f"--out={tmp_path}/run", *FLAGS]) == 0
    assert rlx.runs.read_metrics(tmp_path / "run")[0]["episode_return"] == 3


def test_train_reports_tracer_leak_in_one_line_with_file(source, tmp_path, capsys):
    flags = [f"--potential={source}:compute_potential", f"--out={tmp_path}/run", *FLAGS]
    assert main(["train", f"{source}:Bandit", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert str(source) in line and "create it with NumPy" in line
