"""Pairs of trajectories with the same endpoints, on which a potential-based bonus has equal sums.

Along any trajectory, γ Φ(s') − Φ(s) sums to γ^T Φ(end) − Φ(start). So two trajectories from one
state have the same discounted bonus if they reach one state at the same time, or both terminate.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rlx.types import Action


class Trajectory(NamedTuple):
    """A sequence of actions, the bonus of each, and the discounted sum of the bonuses."""

    actions: list[Action]
    bonuses: list[float]
    total: float


class TrajectoryPair(NamedTuple):
    """Two trajectories with the same endpoints and different discounted bonuses.

    Attributes:
        lead_in: The common prefix: the actions from the reset to the state where they diverge.
        richer: The trajectory with the higher total.
        poorer: The trajectory with the lower total. If either is empty, the other is a cycle.
        ended: Whether both terminate. Otherwise they reach the same state.
    """

    lead_in: list[Action]
    richer: Trajectory
    poorer: Trajectory
    ended: bool


@dataclass(eq=False, slots=True)
class Node:
    """The last step of a trajectory from `root`. `weight` is the discount of the next step."""

    root: Hashable
    parent: "Node | None" = None
    action: Action = None
    bonus: float = 0.0
    discount: float = 1.0
    depth: int = 0
    elapsed: float = 0.0
    weight: float = 1.0
    total: float = 0.0

    def get_path(self) -> list["Node"]:
        """Return the steps from the root to this node."""
        path, node = [], self
        while node.parent:
            path.append(node)
            node = node.parent
        return path[::-1]


@dataclass
class TrajectoryTree:
    """The first trajectory to each state and time, and the other steps that merge into it."""

    nodes: dict[Hashable, Node] = field(default_factory=dict)
    merges: dict[Hashable, tuple[Node, Node]] = field(default_factory=dict)

    def add_root(self, state: Hashable) -> Node:
        """Return the empty trajectory at the initial `state`."""
        return self.nodes.setdefault((state, state, 0.0, False), Node(state))

    def add_step(
        self, parent: Node, action: Action, bonus: float, discount: float, time: float, state: bytes
    ) -> Node:
        """Record a step from `parent` to `state`, and return the first node that reached it.

        `discount` is 0 on termination, and `time` is the discounted duration of the step.
        """
        elapsed, weight = parent.elapsed + time, parent.weight * discount
        total, depth = parent.total + parent.weight * bonus, parent.depth + 1
        new = Node(parent.root, parent, action, bonus, discount, depth, elapsed, weight, total)
        key = (parent.root, state, elapsed, weight < 0) if discount else (parent.root,)
        old = self.nodes.setdefault(key, new)
        if (old.parent, old.action, old.bonus) != (parent, action, bonus):
            self.merges[parent, str(action), bonus, old] = new, old
        return old

    def find_mismatches(self, tolerance: float) -> Iterator[TrajectoryPair]:
        """Yield the merges whose totals differ by over `tolerance` per step, earliest first."""
        for new, old in sorted(self.merges.values(), key=lambda pair: pair[0].depth):
            assert new.parent
            if abs(new.total - old.total) <= tolerance * abs(new.parent.weight):
                continue
            paths = new.get_path(), old.get_path()
            prefix = [a.action for a, b in zip(*paths, strict=False) if a is b]
            (lower, lower_variance), (higher, higher_variance) = sorted(
                (_summarize_steps(path[len(prefix) :]) for path in paths), key=lambda x: x[0].total
            )
            if higher.total - lower.total > tolerance * math.sqrt(lower_variance + higher_variance):
                yield TrajectoryPair(prefix, higher, lower, ended=not new.discount)


def _summarize_steps(steps: list[Node]) -> tuple[Trajectory, float]:
    """Return the trajectory of `steps`, and the relative variance of its rounding error."""
    weight, total, variance = 1.0, 0.0, 0.0
    for step in steps:
        total, variance = total + weight * step.bonus, variance + weight**2
        weight *= step.discount
    return Trajectory([x.action for x in steps], [x.bonus for x in steps], total), variance
