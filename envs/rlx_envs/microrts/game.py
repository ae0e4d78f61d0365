"""The game state, the bit packing of units and orders, and board operations."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

import rlx
from rlx_envs.rts import units as u
from rlx_envs.rts.units import BitField, Integers

# The bit fields of a unit. An empty cell is 0.
UNIT_TYPE = BitField(0, 3)
OWNER = BitField(3, 2)  # 0 for neutral, else the player index plus 1
HEALTH = BitField(5, 8)
LOAD = BitField(13, 17)  # resources in a pile or carried by a worker
WALL = 1 << 30

# The bit fields of an order. A no-op is 0, and a wait has only `TICKS` set.
ORDER_TYPE = BitField(0, 3)
DX, DY = BitField(3, 3), BitField(6, 3)  # the target offset plus MAX_RANGE
PRODUCT = BitField(9, 3)  # the unit type to produce
TICKS = BitField(12, 8)  # remaining duration
RANK = BitField(20, 11)  # issue order within a player's tick; ties are broken by cell index

MAX_RANGE = int(u.ATTACK_RANGE.max())
_WINDOW = range(-MAX_RANGE, MAX_RANGE + 1)
# The attack offsets (dx, dy), in the order of Gym-µRTS's action component.
ATTACK_OFFSETS = np.array([(dx, dy) for dy in _WINDOW for dx in _WINDOW], np.int32)
IN_RANGE = ((ATTACK_OFFSETS**2).sum(1) <= MAX_RANGE**2) & ATTACK_OFFSETS.any(1)
WAIT = TICKS.to_bits(10)  # the order that the µRTS bots give to a unit without a task

_MAX_FUSED_GATHER_SIZE = 16  # up to this many cells, a fused gather beats a separate kernel

_Tree = TypeVar("_Tree")


class Game(struct.PyTreeNode):
    """The full game state. Each board is int32 [H·W], indexed by y·W + x.

    Attributes:
        units: The packed unit or wall in each cell.
        orders: The packed pending order of each unit, or 0 if it is idle.
        born: The tick at which each unit was produced. Initial units have negative values that
            increase in map order. Only bots read it.
        stock: The resources of each player, int32 [2].
        time: The number of elapsed ticks.
        width: The board width W.
    """

    units: Array
    orders: Array
    born: Array
    stock: Array
    time: Array
    width: int = rlx.static()

    @property
    def shape(self) -> tuple[int, int]:
        """The board shape (H, W)."""
        return self.units.shape[-1] // self.width, self.width

    @property
    def cells(self) -> np.ndarray:
        """The flat index of every cell, int32 [H·W]."""
        return np.arange(self.units.shape[-1], dtype=np.int32)

    def get_coordinates(self, cells: Integers) -> tuple[Integers, Integers]:
        """Return the coordinates (x, y) of the flat indices `cells`."""
        coordinates = cells % self.width, cells // self.width
        return coordinates if isinstance(cells, np.ndarray) else prevent_fusion(coordinates)

    def get_index_offset(self, dx: Integers, dy: Integers) -> Integers:
        """Return the flat index difference of the offset (`dx`, `dy`)."""
        return dy * self.width + dx

    def get_units_at(
        self, cells: Integers, dx: Integers, dy: Integers, board: Array | None = None
    ) -> Array:
        """Return `board` (by default `units`) at (`dx`, `dy`) from `cells`, or WALL outside."""
        x, y = self.get_coordinates(cells)
        inside = (x + dx >= 0) & (x + dx < self.width) & (y + dy >= 0) & (y + dy < self.shape[0])
        board = self.units if board is None else board
        return jnp.where(inside, gather_cells(board, cells + self.get_index_offset(dx, dy)), WALL)

    def is_idle(self, player: Integers) -> Array:
        """Return whether each cell holds a unit of `player` without a pending order."""
        return (OWNER.get_value(self.units) == player + 1) & (self.orders == 0)

    def is_alive(self) -> Array:
        """Return whether each player has at least one unit, bool [2]."""
        return sum_by_player(self.units, 1) > 0


class StepState(Protocol):
    """The fields of the `rlx.SimultaneousEnv` state that potentials and bots read."""

    @property
    def game(self) -> Game: ...

    @property
    def seat(self) -> Array: ...


def make_order(order_type: Integers, dx: Integers, dy: Integers, product: Integers = 0) -> Integers:
    """Return a packed order whose duration is not set yet."""
    return (
        ORDER_TYPE.to_bits(order_type)
        + DX.to_bits(dx + MAX_RANGE)
        + DY.to_bits(dy + MAX_RANGE)
        + PRODUCT.to_bits(product)
    )


def get_target_offset(orders: Integers) -> tuple[Integers, Integers]:
    """Return the target offset (dx, dy) of each of `orders`."""
    return DX.get_value(orders) - MAX_RANGE, DY.get_value(orders) - MAX_RANGE


def claims_cell(orders: Array) -> Array:
    """Return whether each of `orders` will place a unit in its target cell."""
    return (ORDER_TYPE.get_value(orders) == u.MOVE) | (ORDER_TYPE.get_value(orders) == u.PRODUCE)


def get_cost(orders: Array) -> Array:
    """Return the resource cost of each of `orders`."""
    return select_entry(u.COST, PRODUCT.get_value(orders))


def sum_by_player(units: Array, values: Integers) -> Array:
    """Return the sum of `values` [H·W] over each player's `units`, [2]."""
    per_player = [jnp.where(OWNER.get_value(units) == owner, values, 0) for owner in (1, 2)]
    return jnp.stack(
        [fold_last_axis(jnp.add, x).sum(dtype=x.dtype) for x in prevent_fusion(per_player)]
    )


def fold_last_axis(combine: Callable[[Array, Array], Array], board: Array) -> Array:
    """Halve the last axis of `board` with `combine`, which vectorizes better than a reduction."""
    for _ in range(4):
        if board.shape[-1] % 16 == 0:
            board = combine(*jnp.split(board, 2, -1))
    return board


def select_entry(table: np.ndarray, index: Integers) -> Array:
    """Return `table[index]` for a short `table`, using comparisons, which a CPU vectorizes."""
    entries = np.asarray(table).tolist()
    result = jnp.full(jnp.shape(index), entries[0])
    for position, entry in enumerate(entries):
        if entry != entries[0]:
            result = jnp.where(index == position, entry, result)
    return result


@jax.jit
def prevent_fusion(arrays: _Tree) -> _Tree:
    """Return `arrays` unchanged, forcing XLA to materialize them on a CPU.

    XLA would otherwise fuse their computation into each gather, pad or broadcast that reads them,
    where it is not vectorized. An optimization barrier is removed before fusion, but XLA does not
    fuse across a conditional.
    """

    def apply_branch(arrays: _Tree) -> _Tree:
        taken = jax.lax.optimization_barrier(True)
        return jax.lax.cond(taken, lambda x: x, partial(jax.tree.map, jnp.zeros_like), arrays)

    return jax.lax.platform_dependent(arrays, cpu=apply_branch, default=lambda x: x)


def gather_cells(board: Array, cells: Integers) -> Array:
    """Return `board[cells]`. The result is unspecified where `cells` is out of range."""
    cells = jnp.clip(cells, 0, len(board) - 1)
    materialize = (
        prevent_fusion
        if cells.size > _MAX_FUSED_GATHER_SIZE
        else partial(jax.tree.map, jnp.asarray)
    )
    board, cells = materialize((board, cells))
    return materialize(board.at[cells].get(mode="promise_in_bounds", wrap_negative_indices=False))


def shift_board(board: Array, offsets: Iterable[int], outside: int = 0) -> list[Array]:
    """Return `board[cell + offset]` over all cells for each of `offsets`, without a gather."""
    offsets = list(offsets)
    margin = max(map(abs, offsets))
    padded = prevent_fusion(jnp.pad(prevent_fusion(board), margin, constant_values=outside))
    return [padded[margin + offset : margin + offset + len(board)] for offset in offsets]
