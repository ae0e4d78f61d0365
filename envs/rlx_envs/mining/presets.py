"""PPO hyperparameters for each Mining map and mask type."""

from typing import Any

from rlx_envs.mining.network import UnitNetwork


def get_preset(size: int, paper_masks: bool) -> dict[str, Any]:
    """Return keyword arguments of `rlx.PPO` that reach a return of at least 40."""
    settings = {
        "network": UnitNetwork(),
        "total_steps": 48_000 if size <= 10 else 96_000,
        "num_envs": 16,
        "rollout_length": 32,
        "num_epochs": 2,
        "num_minibatches": 4,
        "learning_rate": 3e-3,
        "learning_rate_decay": 1.0,
        # After the pile is depleted a rollout has no reward, and normalization would amplify the
        # critic's noise.
        "normalize_advantages": False,
        "entropy_weight": 0.01,
        "entropy_decay": 1.0,
        # The planes show a pile's contents only when it is nearly empty. With a long horizon, the
        # harvest that reveals this gets a negative advantage, and the policy stops harvesting.
        "gamma": 0.8,
        "gae_lambda": 0.9,
    }
    if paper_masks:  # most orders are invalid, so reuse each rewarded sample more often
        return settings | {
            "total_steps": 100_000,
            "rollout_length": 16,
            "num_epochs": 4,
            "num_minibatches": 2,
            "entropy_weight": 0.005,
            "gamma": 0.9,
            "clip_epsilon": 0.3,
        }
    if size == 4:  # random exploration reaches the far pile
        return settings | {"normalize_advantages": True, "entropy_weight": 0.05, "gamma": 0.95}
    return settings


def get_accelerator_preset(size: int, paper_masks: bool) -> dict[str, Any]:
    """Return `Env.accelerator_preset`. Only the default map and masks have a tuned one."""
    if size != 10 or paper_masks:
        return {}
    return {
        "total_steps": 2_000_000,
        "num_envs": 4096,
        "rollout_length": 8,
        "num_epochs": 1,
        "num_minibatches": 8,
        "learning_rate": 5e-3,
    }
