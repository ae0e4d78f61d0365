"""The stock of a perishable product, and one day of its sales."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class InventoryState(NamedTuple):
    """The state at the start of a day, after its delivery."""

    stock: Array  # [shelf_life], by remaining days; entry 0 expires today
    orders: Array  # [lead_time - 1], by remaining days; entry 0 arrives tomorrow
    log_level: Array  # the logarithm of the factor by which the market scales the demand
    day: Array


def sell_oldest_first(stock: Array, demand: Array) -> Array:
    """Return the part of `stock` that remains after `demand`."""
    return jnp.clip(stock.cumsum() - demand, 0, stock)
