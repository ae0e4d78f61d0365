"""Ordering a perishable product, with a service level and a storage limit."""

from rlx_envs.inventory.env import Inventory
from rlx_envs.inventory.rules import order_to_base_stock, order_to_projected_stock
from rlx_envs.inventory.stock import InventoryState

__all__ = ["Inventory", "InventoryState", "order_to_base_stock", "order_to_projected_stock"]
