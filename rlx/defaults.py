"""The default preset. `scripts/benchmark.py defaults` measures it and its ablations."""

from typing import Any

from rlx.networks import MLP


def get_default_preset(on_host: bool = False, is_competitive: bool = False) -> dict[str, Any]:
    """Return the arguments of `rlx.PPO` for an environment without a preset of its own."""
    return {
        "network": MLP((64, 64), "relu"),
        "total_steps": 250_000 if on_host else 1_000_000,
        "num_envs": 16 if on_host else "auto",  # a Python instance may need much memory
        "rollout_length": "auto",
        "num_minibatches": "auto",
        "num_epochs": 2,
        "normalize_obs": True,
        "center_values": True,
        "optimizer": "muonw",
        "learning_rate": 0.01,
        "learning_rate_decay": 1.0,
        "kl_limit": 0.012,
        "gae_lambda": 0.85,
        # Without entropy, self-play collapses to a few move sequences or oscillates.
        "entropy_weight": 0.1 if is_competitive else 0.01,
        "entropy_decay": 0.0 if is_competitive else 1.0,
        "entropy_floor": 0.95,
    }
