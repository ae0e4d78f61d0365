"""Writing the frames of an episode as an animated GIF."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

T = TypeVar("T")

MAX_FRAMES = 300


def subsample_frames(frames: Sequence[T]) -> list[T]:
    """Return at most `MAX_FRAMES` evenly spaced `frames`, including the first and the last."""
    indices = np.linspace(0, len(frames) - 1, min(len(frames), MAX_FRAMES))
    return [frames[index] for index in indices.round().astype(int)]


def write_gif(frames: Iterable[np.ndarray], stem: Path, fps: float) -> Path:
    """Write `frames`, uint8 [height, width, 3] each, as a GIF that pauses on the last frame."""
    from PIL import Image

    first, *rest = (Image.fromarray(frame).quantize() for frame in frames)
    path, durations = Path(f"{stem}.gif"), [1000 / fps] * len(rest) + [1500]
    first.save(path, save_all=True, append_images=rest, duration=durations, loop=0)
    return path
