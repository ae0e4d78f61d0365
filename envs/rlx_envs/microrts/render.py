"""Rendering of a MicroRTS game."""

import jax
import numpy as np

from rlx_envs.microrts import game as g
from rlx_envs.microrts.game import Game
from rlx_envs.rts import units as u
from rlx_envs.rts.drawing import HIGHLIGHT_COLOR, ORDER_COLORS, OWNER_COLORS, TEXT_COLOR, Canvas

_WALL_COLOR = "#5b6168"


def draw_game(game: Game) -> np.ndarray:
    """Draw the units with their pending orders and health bars, as uint8 [height, width, 3]."""
    game = jax.device_get(game)
    idle = game.is_idle(0) | game.is_idle(1)
    fills = [
        _WALL_COLOR if x == g.WALL else HIGHLIGHT_COLOR if idle[cell] else None
        for cell, x in enumerate(game.units)
    ]
    canvas, colors = Canvas(game.width, fills), list(ORDER_COLORS.values())
    for cell in np.flatnonzero(g.ORDER_TYPE.get_value(game.orders)).tolist():
        order = game.orders[cell]
        color = colors[g.ORDER_TYPE.get_value(order) - u.MOVE]
        end = canvas.get_point(cell, np.array(g.get_target_offset(order)))
        canvas.draw.line([canvas.get_point(cell), end], color, max(round(0.08 * canvas.scale), 1))
        canvas.draw.circle(end, 0.1 * canvas.scale, color)
    for cell in np.flatnonzero(g.UNIT_TYPE.get_value(game.units)).tolist():
        unit_type, owner, load, health = (
            x.get_value(game.units[cell]) for x in (g.UNIT_TYPE, g.OWNER, g.LOAD, g.HEALTH)
        )
        canvas.draw_unit(cell, unit_type, owner, load)
        if (health_fraction := health / u.HIT_POINTS[unit_type]) < 1:
            bar = [(-0.3, -0.45), (0.6 * health_fraction - 0.3, -0.37)]
            canvas.draw.rectangle(
                [canvas.get_point(cell, np.array(x)) for x in bar], OWNER_COLORS[owner]
            )
    caption = f"tick {game.time}, stock {game.stock[0]} (blue) and {game.stock[1]} (red)"
    return canvas.to_array(caption, {"orders:": TEXT_COLOR, **ORDER_COLORS})
