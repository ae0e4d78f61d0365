"""Rendering of the grid worlds."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_IMAGE_SIZE = 500
_BACKGROUND_COLOR, _GRID_COLOR, _TEXT_COLOR = "#fafaf7", "#deded8", "#22262b"
_AGENT_COLOR, _ARROW_COLOR = "#1f5fbf", "#7fb0f5"
_NEXT_COLOR, _PENDING_COLOR, _REACHED_COLOR = "#4cb870", "#f3cf6b", "#e6e6e1"


def draw_grid(
    size: int, waypoints: np.ndarray, reached: int, position: np.ndarray, legal_moves: np.ndarray
) -> np.ndarray:
    """Draw `waypoints` [n, 2], the agent and `legal_moves` [m, 2] as a uint8 [H, W, 3] image."""
    cell_size = max(_IMAGE_SIZE // size, 1)
    image = Image.new("RGB", (size * cell_size, size * cell_size), _BACKGROUND_COLOR)
    draw = ImageDraw.Draw(image)
    if cell_size >= 5:
        for offset in range(cell_size, size * cell_size, cell_size):
            draw.line([(offset, 0), (offset, image.height)], _GRID_COLOR)
            draw.line([(0, offset), (image.width, offset)], _GRID_COLOR)

    def to_pixel(point: np.ndarray) -> tuple[float, float]:
        return (point[1] + 0.5) * cell_size, (point[0] + 0.5) * cell_size

    # Enlarge the markers when cells are only a few pixels wide.
    marker_size = max(1, 24 / cell_size)
    font = ImageFont.load_default(marker_size * cell_size / 2)
    for index, waypoint in enumerate(waypoints):
        color = (
            _REACHED_COLOR
            if index < reached
            else _NEXT_COLOR
            if index == reached
            else _PENDING_COLOR
        )
        center = np.clip(waypoint, (marker_size - 1) / 2, size - (marker_size + 1) / 2)
        draw.rectangle(
            [to_pixel(center - marker_size / 2), to_pixel(center + marker_size / 2)], color
        )
        label = "G" if index == len(waypoints) - 1 else str(index + 1)
        draw.text(to_pixel(center), label, _TEXT_COLOR, font, anchor="mm")
    for move in legal_moves * marker_size:
        base, half_width = position + 0.36 * move, 0.2 * move[::-1]
        corners = [base - half_width, base + half_width, position + 0.7 * move]
        draw.polygon([to_pixel(corner) for corner in corners], _ARROW_COLOR)
    draw.circle(to_pixel(position), 0.28 * marker_size * cell_size, _AGENT_COLOR)
    return np.asarray(image)
