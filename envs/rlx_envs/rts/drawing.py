"""Rendering of a board with a two-line caption."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rlx_envs.rts.units import PILE, WORKER

_IMAGE_SIZE, _CAPTION_HEIGHT, _SUPERSAMPLING = 480, 48, 2
_BACKGROUND_COLOR, _GRID_COLOR = "#fafaf7", "#deded8"
_UNIT_LABELS = "  BKWLHR"
TEXT_COLOR, HIGHLIGHT_COLOR = "#22262b", "#dcebff"
OWNER_COLORS = ("#2f9e5b", "#1f5fbf", "#c8452f")  # neutral, player 0, player 1
ORDER_COLORS = {
    "move": "#7fb0f5",
    "harvest": "#4cb870",
    "return": "#e8a713",
    "produce": "#a66bd6",
    "attack": "#c8452f",
}


class Canvas:
    """An image of a board. Cells are addressed by flat index, and lengths are in cell widths."""

    def __init__(self, width: int, fills: Sequence[str | None]) -> None:
        self.width, self.image_size = width, _IMAGE_SIZE * _SUPERSAMPLING
        height = len(fills) // width
        self.scale = self.image_size / max(width, height)
        self.bottom = round(height * self.scale)
        self.image = Image.new(
            "RGB",
            (self.image_size, self.bottom + _CAPTION_HEIGHT * _SUPERSAMPLING),
            _BACKGROUND_COLOR,
        )
        self.draw = ImageDraw.Draw(self.image)
        self.font = ImageFont.load_default(0.38 * self.scale)
        for cell, fill in enumerate(fills):
            self.draw.rectangle(self.get_box(cell, 0.5), fill, _GRID_COLOR)

    def get_point(self, cell: int, offset: np.ndarray | float = 0.0) -> tuple[float, float]:
        """Return the pixel coordinates at `offset` from the center of `cell`."""
        x, y = (np.array([cell % self.width, cell // self.width]) + 0.5 + offset) * self.scale
        return x, y

    def get_box(self, cell: int, radius: float) -> list[tuple[float, float]]:
        """Return two opposite corners of the square of half-width `radius` centered on `cell`."""
        return [self.get_point(cell, -radius), self.get_point(cell, radius)]

    def draw_unit(self, cell: int, unit_type: int, owner: int, load: int) -> None:
        """Draw a unit in `cell`: a circle if it is mobile, with a dot if it carries `load`."""
        draw_shape = self.draw.ellipse if unit_type >= WORKER else self.draw.rectangle
        draw_shape(self.get_box(cell, 0.3), OWNER_COLORS[owner])
        label = str(load) if unit_type == PILE else _UNIT_LABELS[unit_type]
        self.draw.text(self.get_point(cell), label, "white", self.font, anchor="mm")
        if unit_type == WORKER and load:
            self.draw.circle(
                self.get_point(cell, 0.26), 0.11 * self.scale, OWNER_COLORS[0], "white"
            )

    def to_array(self, caption: str, legend: Mapping[str, str]) -> np.ndarray:
        """Draw `caption` and `legend` (label to color). Return the image, uint8 [H, W, 3]."""
        font, left = ImageFont.load_default(15 * _SUPERSAMPLING), 0.02 * self.image_size
        self.draw.text((left, self.bottom + 0.01 * self.image_size), caption, TEXT_COLOR, font)
        for label, color in legend.items():
            self.draw.text((left, self.bottom + 0.05 * self.image_size), label, color, font)
            left += self.draw.textlength(f"{label}   ", font)
        return np.asarray(self.image.reduce(_SUPERSAMPLING))
