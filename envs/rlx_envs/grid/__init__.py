"""The grid worlds of the shaping paper (Ng, Harada and Russell, ICML 1999)."""

from functools import partial

from rlx_envs.grid.world import Flags, GridState, GridWorld

grid_world_10x10 = partial(GridWorld, size=10)
grid_world_50x50 = partial(GridWorld, size=50)

__all__ = ["Flags", "GridState", "GridWorld", "grid_world_10x10", "grid_world_50x50"]
