"""The lifetime of the Python environment instances, which are opened and closed in batches.

Evaluation and the last update of training close their batch. In other cases Python cannot detect
that compiled code has dropped a state, so the pool keeps the most recently used batches.

Only the environment thread accesses an instance, so this module needs no lock.
"""

import atexit
import collections
import dataclasses
import functools
import itertools
import secrets
from collections.abc import Callable, Iterable

import gymnasium

from rlx.adapters.env_factory import DeferredCall
from rlx.adapters.host import api, masks
from rlx.adapters.host.codec import Codec
from rlx.adapters.host.thread import Result, call_on_thread
from rlx.types import Observation

MAX_BATCHES = 64


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """The factory of environment instances, their codec, and the number of worker processes."""

    factory: DeferredCall
    mask_from: masks.MaskFrom
    codec: Codec = dataclasses.field(compare=False, repr=False)  # derived from the fields above
    worker_count: int = 0


@dataclasses.dataclass(slots=True)
class Slot:
    """One row of a batch. Its instance `env` is None while it is closed, and can be reopened."""

    spec: EnvSpec
    is_reserved: bool
    env: gymnasium.Env = None
    seed: int = 0
    step_count: int = 0


_batches: collections.OrderedDict[int, list[Slot]] = collections.OrderedDict()

batch_ids = itertools.count(secrets.randbelow(2**30))
"""The unused batch ids. The random start makes the ids of another process invalid in this one."""


def add_batch(slots: list[Slot]) -> int:
    """Return a new batch id for `slots`, after evicting the least recently used batches."""
    while len(_batches) >= MAX_BATCHES:
        close_slots(_batches.popitem(last=False)[1])
    _batches[batch_id := next(batch_ids)] = slots
    return batch_id


def get_batch(batch_id: int) -> list[Slot]:
    """Return the slots of `batch_id`, and mark that batch as the most recently used."""
    if batch_id not in _batches:
        raise ValueError(
            f"expired state: its batch {batch_id} of environment instances no longer exists. It "
            "belongs to another process or to a finished evaluation, or later resets evicted it "
            f"(at most {MAX_BATCHES} batches are kept)"
        )
    _batches.move_to_end(batch_id)
    return _batches[batch_id]


def _list_open_slots() -> list[Slot]:
    return [slot for slots in _batches.values() for slot in slots if slot.env is not None]


def close_slots(slots: Iterable[Slot]) -> None:
    """Close the open instances of `slots`."""
    for slot in slots:
        env, slot.env = slot.env, None
        if env is not None:
            api.close_env(env)


def close_batches(ids: Iterable[int]) -> None:
    """Close the batches among `ids`, and remove the reserved ones. Unknown ids are ignored."""
    for batch_id in _batches.keys() & ids:
        close_slots(_batches[batch_id])
        if _batches[batch_id][0].is_reserved:
            del _batches[batch_id]


@atexit.register
def close_all_instances() -> None:
    """Close every open environment instance."""
    if slots := _list_open_slots():
        call_on_thread(close_slots, slots)


def retry_after_eviction(
    open_env: Callable[[], Result], should_evict: Callable[[Slot], bool] = lambda _: True
) -> Result:
    """Return `open_env()`. If it raises, close the slots that match `should_evict` and retry once.

    Many simulators allow only one open instance, which shows only when a second one fails to open.
    """
    try:
        return open_env()
    except Exception:
        if not (slots := call_on_thread(lambda: list(filter(should_evict, _list_open_slots())))):
            raise
        call_on_thread(close_slots, slots)
    return open_env()


def _open_instance(
    factory: DeferredCall, seed: int, is_first: bool = True
) -> tuple[gymnasium.Env, Observation, api.Info]:
    """Return a new instance, with the observation and the info of its first reset."""
    try:
        env = factory()
    except Exception as error:
        if is_first:
            raise
        raise ValueError(
            f"an additional environment instance could not be built ({error!r}): if only one "
            "instance may be open, set num_envs=1"
        ) from error
    if any(slot.env.unwrapped is env.unwrapped for slot in _list_open_slots()):
        raise ValueError(
            f"the factory must return a new instance on each call, but returned the same "
            f"{api.get_env_name(env)} twice: construct it inside the factory, or set num_envs=1"
        )
    try:
        return env, *_reset_with_seed(env, seed)
    except BaseException:
        api.close_env(env)
        raise


def _reset_with_seed(env: gymnasium.Env, seed: int) -> tuple[Observation, api.Info]:
    for offset, name in enumerate(("action_space", "observation_space"), 1):
        if isinstance(space := getattr(env, name, None), gymnasium.Space):
            space.seed(seed + offset)  # some environments sample from their spaces
    return api.reset_env(env, seed=seed)


def reset_slot(slot: Slot, batch: list[Slot], seed: int) -> tuple[Observation, api.Info]:
    """Reset the instance in `slot` of `batch` with `seed`. Open it first if it is closed."""
    slot.seed = seed
    if slot.env is not None:
        return _reset_with_seed(slot.env, seed)
    siblings = {id(other) for other in batch if other.env is not None}
    slot.env, obs, info = retry_after_eviction(
        lambda: _open_instance(slot.spec.factory, seed, is_first=not siblings),
        lambda x: x.spec.codec.env_class is slot.spec.codec.env_class and id(x) not in siblings,
    )
    return obs, info


@functools.lru_cache(maxsize=64)
def infer_spec(factory: DeferredCall, mask_from: masks.MaskFrom) -> EnvSpec:
    """Return the spec of `factory`, whose codec is inferred from a temporary instance."""
    env, obs, info = retry_after_eviction(lambda: _open_instance(factory, 0))
    try:
        return EnvSpec(factory, mask_from, Codec(env, obs, info, mask_from))
    finally:
        api.close_env(env)
