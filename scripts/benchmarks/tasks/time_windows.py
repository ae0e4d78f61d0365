"""The traveling salesman problem with time windows. Every instance has a feasible tour."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx

_DEPOT = np.array([0.5, 0.5], np.float32)


class Tour(NamedTuple):
    """An instance and a partial tour."""

    points: Array  # [customers, 2]
    windows: Array  # [customers, 2], the earliest and the latest time of service
    pending: Array
    position: Array
    time: Array


class TimeWindows(rlx.Env):
    """Each action drives to a customer and waits for its window. The cost is the distance.

    The mask allows the customers that can be reached in time. If some are pending and none is
    allowed, the episode is infeasible.
    """

    customers: int = rlx.static(20)
    width: float = 4.0  # a window extends up to this far on each side of a reference tour's visit
    detour: float = 0.5  # the noise in the reference tour's choice of the nearest neighbor
    reward_scale: float = 1.0

    @property
    def action_space(self) -> rlx.spaces.Discrete:
        return rlx.spaces.Discrete(self.customers)

    def reset(self, key: Array) -> tuple[Tour, rlx.TimeStep]:
        count = self.customers
        uniform = jax.random.uniform(key, (4 + count, count))
        points, (before, after), noise = uniform[:2].T, uniform[2:4], uniform[4:]

        def visit_next(tour: Tour, noise: Array) -> tuple[Tour, None]:
            distance = _compute_distances(tour)
            index = jnp.where(tour.pending, distance + self.detour * noise, jnp.inf).argmin()
            time, is_chosen = tour.time + distance[index], jnp.arange(count) == index
            windows = jnp.where(is_chosen[:, None], time, tour.windows)
            return Tour(points, windows, tour.pending & ~is_chosen, points[index], time), None

        start = Tour(points, 0 * points, jnp.ones(count, bool), jnp.array(_DEPOT), jnp.float32(0))
        visits = jax.lax.scan(visit_next, start, noise)[0].windows
        tour = start._replace(windows=visits + self.width * jnp.stack([-before, after + 1e-4], 1))
        return tour, _observe(tour)

    def step(self, key: Array, tour: Tour, action: Array) -> tuple[Tour, rlx.TimeStep]:
        distance = _compute_distances(tour)[action]
        time = jnp.maximum(tour.time + distance, tour.windows[action, 0])
        pending = tour.pending.at[action].set(False)
        tour = tour._replace(pending=pending, position=tour.points[action], time=time)
        ts, is_complete = _observe(tour), ~pending.any()
        distance += is_complete * jnp.linalg.norm(tour.position - _DEPOT)
        return tour, ts.replace(
            reward=-self.reward_scale * distance,
            terminated=is_complete,
            infeasible=~is_complete & ~ts.mask.any(),
        )


def _compute_distances(tour: Tour) -> Array:
    return jnp.linalg.norm(tour.points - tour.position, axis=-1)


def _observe(tour: Tour) -> rlx.TimeStep:
    distance = _compute_distances(tour)
    features = jnp.hstack([tour.points, tour.windows - tour.time, distance[:, None]])
    obs = {"customers": jnp.where(tour.pending[:, None], features, 0), "position": tour.position}
    return rlx.TimeStep(obs, tour.pending & (tour.time + distance <= tour.windows[:, 1]))


def solve_by_cheapest_insertion(
    points: np.ndarray, windows: np.ndarray, by_deadline: bool
) -> float:
    """Return the length of the tour from cheapest feasible insertion, or NaN if it finds none.

    Each step inserts the cheapest of all customers, or if `by_deadline` the most urgent one.
    """
    nodes = np.vstack([points, _DEPOT])
    distances = np.linalg.norm(nodes[:, None] - nodes, axis=-1).tolist()
    limits, depot = windows.tolist(), len(points)

    def compute_length(route: list[int]) -> float:
        time = length = 0.0
        for previous, customer in zip([depot, *route], route, strict=False):
            length += distances[previous][customer]
            time = max(time + distances[previous][customer], limits[customer][0])
            if time > limits[customer][1]:
                return np.inf
        return length + distances[route[-1]][depot]

    route: list[int] = []
    pending = np.argsort(windows[:, 1]).tolist()
    while pending:
        route = min(
            (
                [*route[:index], customer, *route[index:]]
                for customer in (pending[:1] if by_deadline else pending)
                for index in range(len(route) + 1)
            ),
            key=compute_length,
        )
        if compute_length(route) == np.inf:
            return np.nan
        pending = [customer for customer in pending if customer not in route]
    return compute_length(route)
