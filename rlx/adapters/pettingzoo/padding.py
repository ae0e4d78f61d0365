"""Padding observations to one space for all agents, beyond PettingZoo's Box and Discrete."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv, utils

from rlx.types import Observation

_MASK_KEYS = ("action_mask", "action_masks")


def pad_observations(env: AECEnv | ParallelEnv) -> AECEnv | ParallelEnv:
    """Wrap `env` so that all agents have the same observation space.

    A `Dict` gets the keys of all agents. An array is padded at the end of each axis, and a missing
    entry is filled, with zeros or with the first category. A padded "action_mask" therefore marks
    the added actions as illegal. A missing "action_mask" allows every action.

    Args:
        env: An AEC or parallel environment.

    Returns:
        A wrapper with the same API as `env`.
    """
    wrapper = (_PaddedParallel if isinstance(env, ParallelEnv) else _PaddedAEC)(env)
    wrapper.padded_space = _merge_spaces([env.observation_space(x) for x in env.possible_agents])
    return wrapper


class _PaddedAEC(utils.BaseWrapper):
    def observation_space(self, agent: Hashable) -> spaces.Space:
        return self.padded_space

    def observe(self, agent: Hashable) -> Observation:
        obs = self.env.observe(agent)
        return None if obs is None else _pad_value(self.padded_space, obs)


class _PaddedParallel(utils.BaseParallelWrapper):
    def observation_space(self, agent: Hashable) -> spaces.Space:
        return self.padded_space

    def reset(self, seed: int | None = None, options: object = None) -> tuple[Any, ...]:
        return self._pad_result(*self.env.reset(seed=seed, options=options))

    def step(self, actions: object) -> tuple[Any, ...]:
        return self._pad_result(*self.env.step(actions))

    def _pad_result(self, observations: Observation, *others: object) -> tuple[Any, ...]:
        return {k: _pad_value(self.padded_space, x) for k, x in observations.items()}, *others


def _merge_spaces(parts: Sequence[spaces.Space], name: str = "observation") -> spaces.Space:
    """Return a space that contains the padded values of each of `parts`."""
    first = parts[0]
    if all(isinstance(part, spaces.Dict) for part in parts):
        keys = dict.fromkeys(key for part in parts for key in part.spaces)
        return spaces.Dict(
            {
                key: _merge_spaces([x[key] for x in parts if key in x.spaces], f"{name}[{key!r}]")
                for key in keys
            }
        )
    if all(isinstance(part, spaces.Tuple) for part in parts):
        return spaces.Tuple(
            _merge_spaces([x[index] for x in parts if index < len(x)], f"{name}[{index}]")
            for index in range(max(map(len, parts)))
        )
    if all(isinstance(part, spaces.Discrete) for part in parts):
        start = min(part.start for part in parts)
        return spaces.Discrete(max(part.start + part.n for part in parts) - start, start=start)
    if all(type(x) is type(first) and len(x.shape or ()) == len(first.shape or ()) for x in parts):
        shape = tuple(map(max, zip(*(part.shape or () for part in parts), strict=True)))
        if isinstance(first, spaces.MultiBinary):
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        if isinstance(first, spaces.Box):
            dtype = np.result_type(*(part.dtype for part in parts))
            bounds = [0, *(bound for part in parts for bound in (part.low, part.high))]
            padded = np.stack([_pad_array(x, np.zeros(shape, dtype)) for x in bounds])
            return spaces.Box(
                np.asarray(padded.min(0)), np.asarray(padded.max(0)), shape, dtype.type
            )
        if isinstance(first, spaces.MultiDiscrete):
            low = np.min([_pad_array(x.start, np.zeros(shape, int)) for x in parts], 0)
            high = np.max([_pad_array(x.start + x.nvec, np.ones(shape, int)) for x in parts], 0)
            return spaces.MultiDiscrete(high - low, start=low)
    if all(part == first for part in parts):
        return first
    description = ", ".join(dict.fromkeys(map(str, parts)))
    raise ValueError(
        f"the agents' {name} spaces cannot be padded, because they differ in class or in number "
        f"of axes: {description}"
    )


def _pad_array(array: Observation, padded: np.ndarray) -> np.ndarray:
    """Write `array` to the start of each axis of `padded`, and return `padded`."""
    padded[tuple(slice(size) for size in np.shape(array))] = array
    return padded


def _pad_value(space: spaces.Space, value: Observation, fill_value: int = 0) -> Observation:
    """Return `value` as an element of `space`. None means that the agent lacks this entry."""
    if isinstance(space, spaces.Dict):
        entries = value or {}
        return {
            key: _pad_value(part, entries.get(key), int(key in _MASK_KEYS and key not in entries))
            for key, part in space.items()
        }
    if isinstance(space, spaces.Tuple):
        entries = dict(enumerate(() if value is None else value))
        return tuple(_pad_value(part, entries.get(index)) for index, part in enumerate(space))
    if isinstance(space, spaces.Discrete):
        return space.start if value is None else value
    if space.shape is None:  # such as Text, which the adapter rejects later
        return value
    padded = np.full(space.shape, getattr(space, "start", fill_value), space.dtype)
    return padded if value is None else _pad_array(value, padded)
