"""µRTS unit types and order types, and the bit fields that pack them into a cell."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

Integers: TypeAlias = Any
"""A Python integer, or a NumPy or JAX integer array. Arithmetic preserves which one it is."""

# Python integers, so that they are weakly typed in array expressions.
EMPTY, PILE, BASE, BARRACKS, WORKER, LIGHT, HEAVY, RANGED = range(8)
NO_OP, MOVE, HARVEST, RETURN, PRODUCE, ATTACK = range(6)

DIRECTIONS = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)], np.int32)  # up, right, down, left

# Indexed by unit type. Impossible orders also have a duration, which applies when they are issued.
HIT_POINTS, COST, PRODUCTION_TIME, PRODUCER_TYPE, MOVE_TIME, DAMAGE, ATTACK_RANGE = np.array(
    [
        (0, 0, 0, -1, 10, 0, 0),  # empty
        (1, 1, 10, -1, 10, 0, 0),  # pile
        (10, 10, 250, WORKER, 10, 0, 0),  # base
        (4, 5, 200, WORKER, 10, 0, 0),  # barracks
        (1, 1, 50, BASE, 10, 1, 1),  # worker
        (4, 2, 80, BARRACKS, 8, 2, 1),  # light
        (4, 2, 120, BARRACKS, 12, 4, 1),  # heavy
        (1, 2, 100, BARRACKS, 10, 1, 3),  # ranged
    ],
    np.int32,
).T


class BitField(NamedTuple):
    """A range of `width` bits in an int32, starting at bit `shift`."""

    shift: int
    width: int

    def get_value(self, cells: Integers) -> Integers:
        """Extract this field from `cells`."""
        return (cells >> self.shift) & self.max_value

    def to_bits(self, value: Integers) -> Integers:
        """Return `value` shifted into this field. Add the results to combine several fields."""
        return value << self.shift

    @property
    def max_value(self) -> int:
        """The largest value that fits in this field."""
        return (1 << self.width) - 1
