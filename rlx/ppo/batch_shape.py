"""Chooses the batch settings whose value is "auto", from the length of the run."""

import math
from collections.abc import Mapping
from typing import Any

from rlx.errors import require_integer

AUTO = "auto"
BATCH_SETTINGS = ("num_envs", "rollout_length", "num_minibatches")

_UPDATE_COUNT = 128
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 256, 4096
_MIN_ROLLOUT_LENGTH = 32
_MINIBATCH_COUNT = 8


def choose_batch_shape(
    settings: Mapping[str, Any], is_recurrent: bool, group_size: int = 1
) -> dict[str, int]:
    """Return `BATCH_SETTINGS`, with a number in place of each "auto" in `settings`.

    A short run gets a small batch, so that it still has about 128 updates. `group_size` is
    that of the extensions' resets, and must divide `num_envs`.

    >>> settings = dict.fromkeys(BATCH_SETTINGS, AUTO) | {"total_steps": 2**17}
    >>> choose_batch_shape(settings, False)
    {'num_envs': 32, 'rollout_length': 32, 'num_minibatches': 8}
    >>> choose_batch_shape(settings | {"num_envs": 2}, True)
    {'num_envs': 2, 'rollout_length': 512, 'num_minibatches': 2}
    """
    total_steps, num_envs, length, minibatch_count = (
        0
        if name in BATCH_SETTINGS and is_auto(settings[name])
        else require_integer(name, settings[name], 1, math.inf)
        for name in ("total_steps", *BATCH_SETTINGS)
    )
    batch_size = 2 ** round(math.log2(total_steps / _UPDATE_COUNT))
    batch_size = min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    # A reset group is compared on the episodes that lie within one rollout.
    min_length = _MIN_ROLLOUT_LENGTH * (4 if group_size > 1 else 1)
    divisor = minibatch_count or _MINIBATCH_COUNT
    env_multiple = math.lcm(divisor if is_recurrent else _MINIBATCH_COUNT, group_size)
    if length:
        env_multiple = math.lcm(env_multiple, divisor // math.gcd(divisor, length))
    num_envs = num_envs or _round_up(batch_size / (length or min_length), env_multiple)
    length_multiple = divisor // math.gcd(divisor, num_envs)
    length = length or _round_up(max(batch_size / num_envs, min_length), length_multiple)
    divisible = num_envs if is_recurrent else num_envs * length
    shape = num_envs, length, minibatch_count or math.gcd(_MINIBATCH_COUNT, divisible)
    return dict(zip(BATCH_SETTINGS, shape, strict=True))


def is_auto(value: object) -> bool:
    """Return whether `value`, which may be an array, is "auto"."""
    return isinstance(value, str) and value == AUTO


def _round_up(value: float, multiple: int) -> int:
    return multiple * math.ceil(value / multiple)
