"""Classical ordering rules. Their default parameters are tuned for the default `Inventory`."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import rlx
from rlx_envs.inventory.stock import sell_oldest_first


def order_to_base_stock(
    key: Array,
    obs: dict[str, Array],
    mask: rlx.spaces.Bounds,
    factor: ArrayLike = 0.8,
    offset: ArrayLike = 36.1,
) -> Array:
    """Raise the stock plus the open orders to `factor` × the total forecast + `offset`."""
    position = obs["stock"].sum() + obs["orders"].sum()
    return jnp.clip(factor * obs["forecast"].sum() + offset - position, *mask)


def order_to_projected_stock(
    key: Array,
    obs: dict[str, Array],
    mask: rlx.spaces.Bounds,
    factor: ArrayLike = 1.1,
    offset: ArrayLike = 14.8,
) -> Array:
    """Raise the stock on the day of delivery to `factor` × that day's forecast + `offset`.

    The projection assumes that demand equals its forecast, and subtracts the stock that expires.
    """
    stock = obs["stock"]
    for demand, delivery in zip(obs["forecast"][:-1], jnp.append(obs["orders"], 0), strict=True):
        stock = jnp.append(sell_oldest_first(stock, demand)[1:], delivery)
    return jnp.clip(factor * obs["forecast"][-1] + offset - stock.sum(), *mask)
