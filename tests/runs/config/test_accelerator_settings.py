import jax.numpy as jnp
import pytest

import rlx
from rlx.backend import use_backend
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.schema import read_toml
from rlx.runs.storage.run_directory import read_config

pytestmark = pytest.mark.usefixtures("without_curve")


class DefaultSettingsEnv(rlx.Env):
    """Uses the default settings: num_envs=16, rollout_length=128, total_steps=100,000."""

    obs_size: int = rlx.static(1)

    action_space = rlx.spaces.Discrete(2)
    preset = property(lambda self: {})

    def reset(self, key):
        return 0, rlx.TimeStep(jnp.zeros(self.obs_size), jnp.ones(2, bool))

    def step(self, key, state, action):
        return state, self.reset(key)[1].replace(reward=action, terminated=True)


class AcceleratorPresetEnv(DefaultSettingsEnv):
    @property
    def preset(self):
        return {"num_envs": 4, "rollout_length": 4, "total_steps": 64}

    @property
    def accelerator_preset(self):
        return {"num_envs": 32, "total_steps": 256, "learning_rate": 0.01}


class OverriddenPresetEnv(AcceleratorPresetEnv):
    @property
    def preset(self):
        return {"num_envs": 1024, "rollout_length": 4, "total_steps": 10**6, "learning_rate": 0.5}


def resolve_settings(env, backend="accelerator", file=None, **options):
    with use_backend(backend):
        settings = resolve_config(file or {}, {"env": env, **options}).settings
    return settings["num_envs"], settings["total_steps"], settings["learning_rate"]


@pytest.mark.parametrize(
    ("options", "num_envs", "total_steps"),
    [
        ({}, 2048, 12_800_000),
        ({"rollout_length": 16}, 4096, 25_600_000),
        ({"num_envs": 48}, 48, 100_000),
        ({"sweep": {"num_envs": [8, 32]}}, 16, 100_000),
        ({"file": {"num-envs": 48}}, 48, 100_000),
        ({"total_steps": 5000}, 16, 5000),
        ({"total_steps": 10**7}, 128, 10**7),  # 611 updates
        ({"total_steps": 10**10}, 2048, 10**10),
        ({"imitate": "random", "imitation_steps": 400_000}, 64, 400_000),  # 49 updates
        ({"seeds": 256}, 128, 800_000),
        ({"seeds": 10_000}, 16, 100_000),
        ({"env_args": {"obs_size": 2**13}}, 256, 1_600_000),  # 1 GiB of observations
        ({"env_args": {"obs_size": 2**13}, "memory_limit": 4}, 64, 400_000),
        ({"backend": "cpu"}, 16, 100_000),
    ],
)
def test_resolve_config_scales_batch_within_explicit_options(options, num_envs, total_steps):
    assert resolve_settings(DefaultSettingsEnv, **options) == (num_envs, total_steps, 3e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (32, 256, 0.01)),
        ({"learning_rate": 0.5, "total_steps": 1000}, (32, 1000, 0.5)),
        ({"total_steps": 100}, (4, 100, 3e-4)),
        ({"imitate": "random", "imitation_steps": 1280}, (8, 128, 3e-4)),
        ({"num_envs": 8}, (8, 64, 3e-4)),
        ({"seeds": 2048}, (16, 256, 3e-4)),
        ({"backend": "cpu"}, (4, 64, 3e-4)),
    ],
)
def test_resolve_config_uses_accelerator_preset_only_if_options_allow(options, expected):
    assert resolve_settings(AcceleratorPresetEnv, **options) == expected


@pytest.mark.parametrize(
    ("options", "num_envs", "total_steps"),
    [
        ({}, 4096, 32_000_000),
        ({"total_steps": 10**7}, 512, 10**7),
        ({"total_steps": 5000}, 8, 5000),
        ({"backend": "cpu"}, 128, 1_000_000),
    ],
)
def test_default_preset_batch_follows_device_and_total_steps(options, num_envs, total_steps):
    assert resolve_settings("gymnax:CartPole-v1", **options)[:2] == (num_envs, total_steps)


def test_resolve_config_ignores_inherited_accelerator_preset():
    assert resolve_settings(OverriddenPresetEnv) == (4096, 4 * 10**6, 0.5)


def test_resolve_config_keeps_batch_of_host_environment():
    name = "gymnasium:CartPole-v1"
    assert resolve_settings(name) == resolve_settings(name, backend="cpu")


def test_accelerator_settings_are_printed_stored_and_resumed_on_cpu(tmp_path, capsys):
    network = rlx.networks.MLP(())
    with use_backend("accelerator"):
        rlx.runs.train(AcceleratorPresetEnv, tmp_path, network=network, stop_at=128)
    output = " ".join("".join(capsys.readouterr()).split())
    assert "num_envs=32" in output and "total_steps=256, learning_rate=0.01" in output
    assert read_config(tmp_path)[0].settings["num_envs"] == 32
    with use_backend("cpu"):
        assert rlx.runs.resume(tmp_path, quiet=True).checkpoints()[-1] == 256
        assert resolve_settings(
            AcceleratorPresetEnv, "cpu", read_toml(tmp_path / "config.toml")
        ) == (
            32,
            256,
            0.01,
        )
