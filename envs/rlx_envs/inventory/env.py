"""The `Inventory` environment."""

from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx
from rlx_envs.inventory.rules import order_to_base_stock, order_to_projected_stock
from rlx_envs.inventory.stock import InventoryState, sell_oldest_first

_WEEKDAY_FACTORS = np.array([0.7, 0.7, 0.8, 1.0, 1.4, 1.6, 0.8], np.float32)
_LEVEL_PERSISTENCE = 0.9  # the autocorrelation of `log_level` from one day to the next
_LEVEL_STD = 0.2
_FILL_RATE = 0.95  # that the preset's cost limit requires


class Inventory(rlx.Env):
    """Each step is a day: order, sell the oldest stock first, and discard what expires.

    The reward is minus the holding and waste costs. Unmet demand is lost, and has no price: the
    preset limits the counter "lost_sales" instead. The mask bounds the order so that the stock plus
    the open orders never exceed `capacity`.

    Attributes:
        shelf_life: The number of days on which a delivered unit can be sold.
        lead_time: The number of days from an order to its delivery.
        days: The length of an episode, which ends by truncation.
        mean_demand: The mean daily demand. It varies with the weekday and with a market level.
        noise: The standard deviation of the logarithm of the demand, given its forecast.
        capacity: The limit on the stock plus the open orders.
        holding_cost: The cost of each unit that is kept overnight.
        waste_cost: The cost of each unit that expires.
    """

    shelf_life: int = rlx.static(3)
    lead_time: int = rlx.static(3)
    days: int = rlx.static(56)
    mean_demand: float = rlx.static(20.0)
    noise: float = 0.4
    capacity: float = 130.0
    holding_cost: float = 0.1
    waste_cost: float = 1.0

    counters = ("lost_sales", "waste", "demand")

    def __post_init__(self) -> None:
        for name in ("shelf_life", "lead_time", "days"):
            if not (isinstance(value := getattr(self, name), int) and 1 <= value <= 10_000):
                raise ValueError(f"{name} must be an integer from 1 to 10,000, not {value!r}")
        for name in ("mean_demand", "noise", "capacity", "holding_cost", "waste_cost"):
            value = getattr(self, name)
            if isinstance(value, str) or (
                isinstance(value, Real) and not 0 <= float(value) < np.inf
            ):
                raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}")

    @property
    def action_space(self) -> rlx.spaces.Box:
        return rlx.spaces.Box(0.0, 4 * self.mean_demand, ())

    @property
    def preset(self) -> dict[str, Any]:
        limit = round((1 - _FILL_RATE) * self.mean_demand * self.days, 6)
        return super().preset | {"cost_limits": {"lost_sales": limit}}

    @property
    def named_players(self) -> dict[str, Any]:
        return {"base-stock": order_to_base_stock, "projected-stock": order_to_projected_stock}

    def reset(self, key: Array) -> tuple[InventoryState, rlx.TimeStep]:
        daily = jnp.minimum(1.2 * self.mean_demand, self.capacity / self.lead_time)
        state = InventoryState(
            stock=jnp.zeros(self.shelf_life).at[-1].set(daily),
            orders=jnp.full(self.lead_time - 1, daily, jnp.float32),
            log_level=_LEVEL_STD * jax.random.normal(key),
            day=jnp.int32(0),
        )
        return state, self._observe(state)

    def step(
        self, key: Array, state: InventoryState, action: Array
    ) -> tuple[InventoryState, rlx.TimeStep]:
        demand_noise, level_noise = jax.random.normal(key, (2,))
        factor = jnp.exp(self.noise * demand_noise - self.noise**2 / 2)
        demand = self._compute_forecast(state)[0] * factor
        remaining = sell_oldest_first(state.stock, demand)
        # Without the mask, as with masking="none", the excess of an order is not delivered.
        orders = jnp.append(state.orders, jnp.clip(action, *self._get_bounds(state)))
        info = {
            "lost_sales": jnp.maximum(demand - state.stock.sum(), 0),
            "waste": remaining[0],
            "demand": demand,
        }
        level_change = _LEVEL_STD * (1 - _LEVEL_PERSISTENCE**2) ** 0.5 * level_noise
        state = InventoryState(
            stock=jnp.append(remaining[1:], orders[0]),
            orders=orders[1:],
            log_level=_LEVEL_PERSISTENCE * state.log_level + level_change,
            day=state.day + 1,
        )
        cost = self.holding_cost * remaining[1:].sum() + self.waste_cost * remaining[0]
        ts = self._observe(state)
        return state, ts.replace(reward=-cost, truncated=state.day >= self.days, info=info)

    def _compute_forecast(self, state: InventoryState) -> Array:
        """Return the expected demand from today to the delivery of today's order."""
        offsets = np.arange(self.lead_time + 1)
        decay = (_LEVEL_PERSISTENCE**offsets).astype(np.float32)
        level = jnp.exp(decay * state.log_level - (decay * _LEVEL_STD) ** 2 / 2)
        return self.mean_demand * level * jnp.asarray(_WEEKDAY_FACTORS)[(state.day + offsets) % 7]

    def _get_bounds(self, state: InventoryState) -> rlx.spaces.Bounds:
        free_capacity = self.capacity - state.stock.sum() - state.orders.sum()
        return rlx.spaces.Bounds(0.0, jnp.maximum(free_capacity, 0))

    def _observe(self, state: InventoryState) -> rlx.TimeStep:
        obs = {
            "stock": state.stock,
            "orders": state.orders,
            "forecast": self._compute_forecast(state),
            "weekday": jnp.arange(7) == state.day % 7,
        }
        return rlx.TimeStep(obs, self._get_bounds(state))
