"""Rendering of the board and of the orders that the masks allow."""

import jax
import numpy as np

from rlx_envs.mining import board as b
from rlx_envs.mining import masks
from rlx_envs.rts import units as u
from rlx_envs.rts.drawing import HIGHLIGHT_COLOR, ORDER_COLORS, OWNER_COLORS, TEXT_COLOR, Canvas

_compute_order_masks = jax.jit(masks.compute_order_masks)


def _collect_legal_orders(
    state: b.State, paper: bool
) -> tuple[np.ndarray, dict[int, np.ndarray], np.ndarray]:
    """Return the legal sources, each source's directions per order type [4, 4], and the targets."""
    if paper:
        sources, *_, targets = map(np.asarray, masks.compute_paper_masks(state))
        return sources, {}, targets
    sources = np.asarray(masks.compute_full_mask(state, ()))
    arrows, targets = {}, np.zeros_like(sources)
    for cell in map(int, np.flatnonzero(sources)):
        orders, *directions, _, in_range = jax.device_get(_compute_order_masks(state, cell))
        arrows[cell] = np.array(directions) & orders[u.MOVE : u.ATTACK, None]
        targets |= in_range & orders[u.ATTACK]
    return sources, arrows, targets


def draw_state(state: b.State, paper: bool) -> np.ndarray:
    """Draw the units and the legal orders under the `paper` or full masks, uint8 [H, W, 3]."""
    cells, size = np.asarray(b.hide_claims(state.cells)), b.get_side_length(state.cells)
    sources, arrows, targets = _collect_legal_orders(state, paper)
    canvas = Canvas(size, [HIGHLIGHT_COLOR if source else None for source in sources])
    for cell in map(int, np.flatnonzero(cells)):
        canvas.draw_unit(
            cell, *(field.get_value(cells[cell]) for field in (b.UNIT_TYPE, b.OWNER, b.LOAD))
        )
    for cell in map(int, np.flatnonzero(targets)):
        canvas.draw.rectangle(
            canvas.get_box(cell, 0.42), None, ORDER_COLORS["attack"], round(0.06 * canvas.scale)
        )
    for cell, allowed in arrows.items():
        for direction, order_types in zip(u.DIRECTIONS, allowed.T, strict=True):
            colors = np.array(list(ORDER_COLORS.values()))[:4][order_types]
            for index, color in enumerate(colors):
                base = 0.33 * direction + 0.2 * (index - (len(colors) - 1) / 2) * direction[::-1]
                corners = (
                    base - 0.1 * direction[::-1],
                    base + 0.1 * direction[::-1],
                    base + 0.2 * direction,
                )
                canvas.draw.polygon([canvas.get_point(cell, corner) for corner in corners], color)
    legend = {"any order to a shaded unit": OWNER_COLORS[b.AGENT]} if paper else ORDER_COLORS
    return canvas.to_array(
        f"step {state.steps}, stock {state.stock}", {"legal:": TEXT_COLOR, **legend}
    )
