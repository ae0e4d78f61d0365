"""PPO presets for the games of the suites, and for the environments that gain from one."""

from typing import Any

from rlx.defaults import get_default_preset
from rlx.networks import MLP, Board, Entities
from rlx.ppo.optimizers import FactorySpec

_WIDE_MLP = {
    "network": MLP((256, 256), "relu"),
    "total_steps": 2_000_000,
    "num_envs": 128,
    "rollout_length": 32,
    "num_epochs": 2,
    "learning_rate": 1e-3,
    "learning_rate_decay": 1.0,
}
_MINATAR = _WIDE_MLP | {
    "network": MLP((64, 64), "relu"),
    "optimizer": "muon",
    "total_steps": 5_000_000,
    "num_minibatches": 8,
    "learning_rate": 1e-2,
    "gae_lambda": 0.8,
    "entropy_weight": 0.05,
    "entropy_decay": 1.0,
    "normalize_obs": False,
}
# With an observation centered on the agent, these games need far fewer steps.
_EGOCENTRIC = {
    "total_steps": 2_000_000,
    "num_minibatches": 4,
    "gae_lambda": 0.9,
    "entropy_weight": 0.01,
}
_ITEMS = {
    "optimizer": "muon",
    "total_steps": 2_000_000,
    "num_envs": 128,
    "rollout_length": 20,
    "num_epochs": 1,
    "learning_rate": 5e-3,
    "gamma": 1.0,
    "gae_lambda": 0.8,
    "entropy_decay": 1.0,
}
# Normalization would amplify the advantages as the policy improves, relative to the entropy bonus.
_ROUTING = _ITEMS | {
    "total_steps": 5_000_000,
    "num_envs": 256,
    "gae_lambda": 0.9,
    "normalize_advantages": False,
    "entropy_weight": 0.004,
    "value_weight": 4.0,
}
# With a low entropy weight, self-play collapses to a few move sequences.
_SELF_PLAY = {"gamma": 1.0, "normalize_advantages": False, "entropy_weight": 0.1}
_BOARD_GAME = {
    "optimizer": FactorySpec("muon", (("weight_decay", 0.03), ("adam_weight_decay", 0.0))),
    "num_envs": 256,
    "rollout_length": 16,
    "num_epochs": 1,
    "num_minibatches": 8,
    "learning_rate": 2e-2,
    "gae_lambda": 0.7,
    "entropy_decay": 0.5,
}
# Momentum makes self-play oscillate around a mixed equilibrium, and entropy damps the oscillation.
_POKER = {
    "network": MLP((64, 64), "relu"),
    "optimizer": FactorySpec("adam", (("b1", 0.0),)),
    "num_envs": 512,
    "rollout_length": 8,
    "num_epochs": 1,
    "num_minibatches": 2,
    "total_steps": 10_000_000,
    "learning_rate": 5e-4,
}
# A Python step costs more than its gradient, so each sample is used in several epochs.
_HOST_BOARD_GAME = {
    "network": MLP((64, 64), "relu"),
    "optimizer": "muon",
    "num_envs": 64,
    "rollout_length": 32,
    "learning_rate": 1e-2,
    "learning_rate_decay": 1.0,
    "gamma": 1.0,
    "gae_lambda": 0.7,
    "entropy_weight": 0.2,
    "normalize_advantages": False,
    "normalize_obs": False,
}

# The settings that the tuned presets and the games of a suite share.
_SUITE_BASES: dict[str, dict[str, Any]] = {
    "pgx": _WIDE_MLP,
    "jumanji": _WIDE_MLP | {"normalize_obs": True},
    # Self-play oscillates around a mixed strategy without entropy and learning rate decay.
    "pettingzoo": {
        "total_steps": 300_000,
        "normalize_obs": True,
        "learning_rate": 1e-3,
        "learning_rate_decay": 1.0,
        "entropy_weight": 0.05,
    },
}

_ENVIRONMENTS: dict[tuple[str, str], dict[str, Any]] = {
    ("gymnax", "Breakout-MinAtar"): _EGOCENTRIC
    | {"network": Board(kernels=(), actions="-", focus=1)},
    ("gymnax", "Asterix-MinAtar"): _EGOCENTRIC
    | {"network": Board(kernels=(), actions="-", focus=0)},
    ("pgx", "2048"): {  # Muon needs fewer steps, but on a CPU no less time
        "network": MLP((128, 64), "relu"),
        "total_steps": 10_000_000,
        "learning_rate": 3e-3,
        "gae_lambda": 0.5,
        "entropy_decay": 1.0,
    },
    ("pgx", "tic_tac_toe"): {
        "network": MLP((64, 64), "relu"),
        "total_steps": 3_000_000,
        "rollout_length": 16,
        "learning_rate": 5e-3,
        "gae_lambda": 0.5,
        "entropy_weight": 0.35,  # keeps exploring rare openings
    },
    ("pgx", "connect_four"): _BOARD_GAME
    | {
        "network": Board(32, (1,), 64, reach=3),
        "total_steps": 10_000_000,
        "gamma": 0.95,
        "gae_lambda": 0.4,
        "entropy_weight": 0.3,
    },
    ("pgx", "othello"): _BOARD_GAME
    | {
        "network": Board(32, (1, 1), 64, reach=2),
        "total_steps": 8_000_000,
        "entropy_weight": 0.15,
    },
    ("pgx", "hex"): _BOARD_GAME
    | {
        "network": Board(16, (1,), 64, reach=2),
        "total_steps": 4_000_000,
        "entropy_weight": 0.05,
    },
    ("pgx", "kuhn_poker"): _POKER | {"network": MLP((32,), "relu"), "entropy_decay": 0.2},
    ("pgx", "leduc_holdem"): _POKER
    | {
        "optimizer": FactorySpec("muon", (("beta", 0.0),)),
        "total_steps": 20_000_000,
        "num_minibatches": 4,
        "entropy_weight": 0.25,
        "entropy_decay": 0.65,
    },
    ("pettingzoo", "tictactoe"): _HOST_BOARD_GAME | {"total_steps": 300_000},
    ("pettingzoo", "connect_four"): _HOST_BOARD_GAME
    | {"network": MLP((128, 128), "relu"), "total_steps": 1_000_000, "gamma": 0.95},
    ("jumanji", "TSP"): _ROUTING
    | {
        "network": Entities(
            layout="coordinates[city] action_mask[city] position->city trajectory->city",
            padding="action_mask",
            coordinates="coordinates",
        ),
    },
    ("jumanji", "CVRP"): _ROUTING
    | {
        "network": Entities(
            layout="coordinates[node] demands[node] unvisited_nodes[node] action_mask[node] "
            "position->node trajectory->node",
            padding="unvisited_nodes",
            coordinates="coordinates",
        ),
        "total_steps": 4_000_000,
    },
    ("jumanji", "Knapsack"): _ITEMS | {"network": Entities(rounds=1)},
    ("jumanji", "BinPack"): _ITEMS
    | {
        "network": Entities(
            width=16,
            rounds=1,
            layout="ems.x1[space] ems.x2[space] ems.y1[space] ems.y2[space] ems.z1[space] "
            "ems.z2[space] ems_mask[space] items.x_len[item] items.y_len[item] items.z_len[item] "
            "items_mask[item] items_placed[item] action_mask[space,item]",
            actions="space item",
            padding="ems_mask items_mask",
        ),
        "total_steps": 400_000,
        "num_envs": 64,
    },
    ("jumanji", "GraphColoring"): _ITEMS
    | {
        "network": Entities(
            layout="adj_matrix[node,node] colors[node]->colour action_mask[colour] "
            "current_node_index->node",
            actions="colour",
        ),
        "total_steps": 1_000_000,
    },
    ("jumanji", "Minesweeper"): _ITEMS
    | {
        "network": Board(16, (3, 3), 32, categories=(-1, 8), ignore="action_mask"),
        "total_steps": 1_200_000,
        "gamma": 0.8,
        "gae_lambda": 0.5,
    },
    ("jumanji", "Sudoku"): _ITEMS
    | {
        "network": Board(16, (1,), 32, ignore="board"),
        "total_steps": 1_500_000,
        "num_envs": 64,
        "rollout_length": 40,
        "learning_rate": 2e-2,
        "gae_lambda": 1.0,  # the reward is terminal, and the critic cannot predict it
        "entropy_weight": 0.0,
        "value_weight": 0.1,
    },
    ("jumanji", "Tetris"): _ITEMS
    | {
        "network": Board(8, (3,), actions="- columns", ignore="action_mask step_count"),
        "num_epochs": 2,
        "learning_rate": 1e-2,
        "gamma": 0.95,
    },
    ("jumanji", "Snake"): _ITEMS
    | {
        "network": Board(kernels=(), actions="-", focus=1, ignore="action_mask step_count"),
        "total_steps": 1_000_000,
        "gamma": 0.99,
    },
}

# Tuned for a large batch. They take fewer steps than a scaled preset would.
_ACCELERATOR_PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("gymnax", "Breakout-MinAtar"): {
        "total_steps": 6_000_000,
        "num_envs": 4096,
        "rollout_length": 16,
        "num_epochs": 1,
        "num_minibatches": 16,
    },
}


def get_accelerator_preset(suite: str, name: str) -> dict[str, Any]:
    """Return `Env.accelerator_preset` for the environment that `suite` calls `name`."""
    return dict(_ACCELERATOR_PRESETS.get((suite, name), {}))


def get_preset(suite: str, name: str, num_players: int = 1) -> dict[str, Any]:
    """Return the arguments of `rlx.PPO` for the environment that `suite` calls `name`."""
    family = _MINATAR if "minatar" in name.lower() else {}
    players = _SELF_PLAY if num_players > 1 else {}
    tuned = family | players | _ENVIRONMENTS.get((suite, name), {})
    if tuned or suite == "pettingzoo":
        return _SUITE_BASES.get(suite, {}) | tuned
    return get_default_preset(on_host=suite == "gymnasium")
