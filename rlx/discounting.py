"""The linear recurrence behind returns, advantages and episode totals."""

from jax import Array

from rlx.backend import get_backend


def accumulate_discounted(x: Array, decay: Array, initial: Array, reverse: bool = False) -> Array:
    """Return y with y[t] = x[t] + decay[t] * y[t − 1], or y[t + 1] if `reverse` is set.

    Time is the first axis, and `initial` is the value of y before the first step.
    """

    def add_step(total: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * total
        return total, total

    return get_backend().scan(add_step, initial, (x, decay), unroll=16, reverse=reverse)[1]
