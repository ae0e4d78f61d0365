"""The settings of Huang and Ontañón (arXiv 2006.14171), and the results of their logged runs."""

from typing import Any

import rlx

STEPS = 500_000
MAPS = (4, 10, 16, 24)
PENALTIES = (0.0, 0.01, 0.1, 1.0)

RESULTS: dict[str, dict[str, tuple[float, ...]]] = {  # by measure and strategy, one for each map
    "return": {
        "masking": (40, 40, 40, 40),
        "naive masking": (59.75, 40, 40, 38.5),
        "mask removed": (33.53, 25.93, 17.32, 17.37),
        "penalty 0": (30.25, 0.25, 1, 0.5),
        "penalty -0.01": (40, 0.5, 1, 0.5),
        "penalty -0.1": (30, 0, 0.75, 0.25),
        "penalty -1": (0, 0, 0.25, 0),
        "off-policy, mask removed": (39.9, 39.3, 38.7, 35.2),  # Hou et al., Appl. Sci. 13(14) 8283
    },
    "t_solve": {"masking": (8, 10, 11, 15), "naive masking": (11, 13, 26, 48)},
    "KL": {"masking": (0.005, 0.007, 0.008, 0.005), "naive masking": (0.114, 0.325, 0.139, 0.077)},
}


def get_settings(size: int) -> dict[str, Any]:
    """Return the paper's network and settings for the map `size`, with a positive entropy bonus."""
    trunks: dict[int, dict[str, Any]] = {
        4: {"channels": (16,), "kernels": (2,)},
        10: {"channels": (16, 32), "kernels": (3, 3)},
        16: {"channels": (16, 32), "kernels": (3, 3)},
        24: {"channels": (16, 32), "kernels": (3, 2), "pool": 2},
    }
    return {
        "network": rlx.networks.CNN(**trunks[size], hidden=(128,), activation="relu"),
        "num_envs": 1,
        "rollout_length": 2048,
        "num_minibatches": 8,
        "num_epochs": 10,
        "gamma": 0.99,
        "gae_lambda": 0.97,
        "clip_epsilon": 0.2,
        "value_clip": 0.2,
        "max_grad_norm": 0.5,
        "learning_rate": 3e-4,
        "learning_rate_decay": 1.0,
        "entropy_weight": 0.01,
        "entropy_decay": 0.0,
        "normalize_obs": True,
        "normalize_advantages": True,
        "normalize_reward": False,
    }
