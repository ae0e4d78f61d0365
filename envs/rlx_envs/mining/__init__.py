"""The µRTS harvesting task of Huang and Ontañón (arXiv 2006.14171), on its four maps."""

from rlx_envs.mining.env import Masks, Mining
from rlx_envs.mining.network import CellNetwork, UnitNetwork

__all__ = [
    "CellNetwork",
    "Mining",
    "UnitNetwork",
    "mining_4x4",
    "mining_10x10",
    "mining_16x16",
    "mining_24x24",
]


def mining_4x4(masks: Masks = "full", totals: bool = False, packed: bool = False) -> Mining:
    """Create `Mining` on the 4x4 map. See `Mining` for the arguments."""
    return Mining(4, masks, totals, packed)


def mining_10x10(masks: Masks = "full", totals: bool = False, packed: bool = False) -> Mining:
    """Create `Mining` on the 10x10 map. See `Mining` for the arguments."""
    return Mining(10, masks, totals, packed)


def mining_16x16(masks: Masks = "full", totals: bool = False, packed: bool = False) -> Mining:
    """Create `Mining` on the 16x16 map. See `Mining` for the arguments."""
    return Mining(16, masks, totals, packed)


def mining_24x24(masks: Masks = "full", totals: bool = False, packed: bool = False) -> Mining:
    """Create `Mining` on the 24x24 map. See `Mining` for the arguments."""
    return Mining(24, masks, totals, packed)
