"""The MaskablePPO baseline of sb3-contrib. JAX is imported only for a JAX environment."""

import copy
import pkgutil
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import gymnasium
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from benchmarks.time_to_score.configs import EVALUATION_EPISODES, BaselineConfig, TrainingRun


def _make_taxi(name: str) -> gymnasium.Env:
    return ActionMasker(
        gymnasium.make(name), lambda env: env.unwrapped.action_mask(env.unwrapped.s)
    )


def _make_vec_env(name: str, env_args: dict[str, Any], num_envs: int) -> VecEnv:
    if name.startswith("gymnasium:Taxi"):
        return DummyVecEnv([partial(_make_taxi, name.removeprefix("gymnasium:"))] * num_envs)
    if name.startswith("benchmarks."):
        return DummyVecEnv([pkgutil.resolve_name(name)] * num_envs)
    import rlx
    from benchmarks.trainers.vec_env import JaxVecEnv

    return JaxVecEnv(rlx.make(name, **env_args), num_envs)


def start_training(
    env_name: str, config: BaselineConfig, seed: int, total_steps: int
) -> TrainingRun:
    """Start an unbounded run. The learning rate is constant, so `total_steps` is unused."""
    # Small networks are fastest on one thread and without argument validation.
    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    settings = dict(config.settings)
    get_vec_env = cache(partial(_make_vec_env, env_name, config.env_args))
    env = VecNormalize(
        get_vec_env(settings.pop("n_envs", 1)),
        norm_obs=settings.pop("norm_obs", False),
        norm_reward=settings.pop("norm_reward", False),
    )
    if env.norm_obs:  # with a uint8 space, the rollout buffer would round normalized values
        shape = env.observation_space.shape
        env.observation_space = gymnasium.spaces.Box(-env.clip_obs, env.clip_obs, shape)
    layers = {"net_arch": list(settings.pop("hidden", (64, 64)))}
    if settings.pop("relu", False):
        layers["activation_fn"] = torch.nn.ReLU
    model = MaskablePPO("MlpPolicy", env, seed=seed, policy_kwargs=layers, device="cpu", **settings)

    def iterate_snapshots() -> Iterator[Any]:
        while True:
            model.learn(1, reset_num_timesteps=False)
            yield copy.deepcopy((model.policy.state_dict(), vars(env).get("obs_rms")))

    def compute_score(snapshot: tuple[dict, object]) -> float:
        weights, env.obs_rms = snapshot
        model.policy.load_state_dict(weights)
        evaluation_env = get_vec_env(EVALUATION_EPISODES)
        evaluation_env.seed(1000)
        obs = evaluation_env.reset()
        returns, is_running = np.zeros(EVALUATION_EPISODES), np.ones(EVALUATION_EPISODES, bool)
        while is_running.any():
            masks = np.stack(evaluation_env.env_method("action_masks"))
            actions, _ = model.predict(env.normalize_obs(obs), action_masks=masks)
            obs, rewards, done, _ = evaluation_env.step(actions)
            returns += is_running * rewards
            is_running &= ~done
        return float(returns.mean())

    return TrainingRun(iterate_snapshots(), compute_score)
