"""Santiago Ontañón's two-player strategy game µRTS, as in Gym-µRTS (arXiv 2105.13807)."""

from rlx_envs.microrts.env import MicroRTS, event_bonus, micro_rts, micro_rts_8x8, micro_rts_16x16
from rlx_envs.microrts.game import Game
from rlx_envs.microrts.grid import cell_masks, planes, tick
from rlx_envs.microrts.maps import read_map
from rlx_envs.microrts.network import SideNetwork

__all__ = [
    "Game",
    "MicroRTS",
    "SideNetwork",
    "cell_masks",
    "event_bonus",
    "micro_rts",
    "micro_rts_8x8",
    "micro_rts_16x16",
    "planes",
    "read_map",
    "tick",
]
