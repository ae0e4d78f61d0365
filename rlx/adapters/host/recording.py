"""Recording an episode with the renderer of a Python environment."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from rlx.adapters.env_factory import DeferredCall
from rlx.adapters.host import game, pool
from rlx.gif import subsample_frames, write_gif


def build_with_render_mode(
    factory: DeferredCall, mode: str, forwards_kwargs: bool
) -> gymnasium.Env:
    """Return `factory()` with `render_mode=mode`, set as an argument or else as an attribute.

    If `forwards_kwargs` is true, a factory with `**kwargs` is assumed to accept `render_mode`.
    """
    parameters = inspect.signature(factory.function).parameters.values()
    if any(
        x.name == "render_mode" or (forwards_kwargs and x.kind == x.VAR_KEYWORD) for x in parameters
    ):
        return factory.function(**factory.arguments | {"render_mode": mode})
    env = factory()
    env.unwrapped.render_mode = mode
    return env


def record_episode(
    play: Callable[[DeferredCall], object], spec: pool.EnvSpec, stem: Path, fps: float
) -> list[Path]:
    """Record the episode that `play(factory)` runs, as a GIF or a text file named after `stem`.

    Return the written files: none if `spec` supports neither "rgb_array" nor "ansi" rendering.
    """
    if not (mode := next((x for x in ("rgb_array", "ansi") if x in spec.codec.render_modes), "")):
        return []
    frames: list[Any] = []
    arguments = spec.factory, mode, spec.factory.function is gymnasium.make
    play(DeferredCall(lambda: FrameRecorder(build_with_render_mode(*arguments), frames), {}))
    if any(frame is None for frame in frames):
        raise ValueError(f"render() must return a frame in mode {mode!r}, not None")
    if mode == "rgb_array":
        return [write_gif(map(np.asarray, subsample_frames(frames)), stem, fps)]
    (path := Path(f"{stem}.txt")).write_text("\n".join(frames), encoding="utf-8")
    return [path]


class FrameRecorder(gymnasium.Wrapper):
    """Renders the current episode into the list `frames`, after its reset and after each step."""

    def __init__(self, env: gymnasium.Env, frames: list[Any]) -> None:
        super().__init__(env)
        self._frames = frames

    def reset(self, **kwargs: object) -> tuple[Any, ...]:
        result = self.env.reset(**kwargs)
        self._frames[:] = [self._render_frame()]
        return result

    def step(self, action: object) -> tuple[Any, ...]:
        result = self.env.step(action)
        # In a simultaneous game, a step of duration 0 only stores one player's action.
        if not isinstance(self.env, game.Game) or self.env.turn.duration:
            self._frames.append(self._render_frame())
        return result

    def _render_frame(self) -> object:
        try:
            frame = self.env.render()
        except gymnasium.error.DependencyNotInstalled as error:
            raise ValueError(f"render() requires a missing dependency: {error}") from None
        return frame.copy() if isinstance(frame, np.ndarray) else frame
