"""The observation of the masking paper: five one-hot groups of planes."""

import jax.numpy as jnp
from jax import Array

from rlx_envs.mining import board as b
from rlx_envs.rts.planes import pack_planes


def compute_packed_planes(state: b.State) -> Array:
    """Return the planes of health, load, owner, unit type and order type, as int32 bits [N²]."""
    cells = b.hide_claims(state.cells)
    return pack_planes(
        *(
            field.get_value(cells)
            for field in (b.HEALTH, b.LOAD, b.OWNER, b.UNIT_TYPE, b.ORDER_TYPE)
        )
    )


def compute_totals(state: b.State) -> Array:
    """Return the resources in both piles and in the stock, divided by 10, float32 [3]."""
    return jnp.append(b.get_pile_contents(state.cells), state.stock).astype(jnp.float32) / 10
