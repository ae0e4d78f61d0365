"""The callbacks that reset and step a batch of environment instances in this process.

Compiled code identifies an instance by a *handle*, int32 [3]: the batch id, the index in the batch,
and the step count. Each callback takes the spec, `requests` [B, size] and the zeroed `results`.
"""

import secrets
import time

import numpy as np

from rlx.adapters.host import api, game, masks, pool, profiler
from rlx.adapters.host.codec import INFEASIBLE_KEY
from rlx.types import Action, Observation

HANDLE_SIZE = 3
STEP_COUNT_MODULUS = 2**31
INACTIVE = -1
"""The batch id of a row whose episode has ended, and which must not be stepped."""
OUTCOMES = ("reward", "terminated", "truncated", 'info["illegal"]', "aborted")
"""The scalar results of a step. `aborted` means that the instance was closed and took no step.

In a game, the `duration`, `reward` and `has_left` of its `Turn` follow these entries. With one
player, the values of `Codec.info_keys` do.
"""


def make_handles(batch_id: int, row_count: int) -> np.ndarray:
    """Return the handles [row_count, 3] of a new batch."""
    return np.array([(batch_id, index, 0) for index in range(row_count)], np.int32)


def _add_batch(spec: pool.EnvSpec, row_count: int, is_reserved: bool = False) -> np.ndarray:
    """Add a batch of `row_count` closed slots to the pool, and return their handles."""
    slots = [pool.Slot(spec, is_reserved) for _ in range(row_count)]
    return make_handles(pool.add_batch(slots), row_count)


def restore_batch(spec: pool.EnvSpec, step_counts: list[int]) -> np.ndarray:
    """Return the handles of a new batch of closed slots that have taken `step_counts` steps."""
    slots = [pool.Slot(spec, False, None, secrets.randbelow(2**31), x) for x in step_counts]
    return make_handles(pool.add_batch(slots), len(slots))


def reserve_batch(spec: pool.EnvSpec, requests: np.ndarray, results: list[np.ndarray]) -> None:
    """Write handles for instances that start an episode only when they are reset explicitly."""
    results[0][:] = _add_batch(spec, len(requests), is_reserved=True)


def reset_batch(spec: pool.EnvSpec, requests: np.ndarray, results: list[np.ndarray]) -> None:
    """Start episodes, and write their handles and their initial frame.

    A request is a seed, followed by a reserved handle. Without a handle, a new instance is opened.
    """
    handles, *frame = results
    handles[:] = _add_batch(spec, len(requests)) if requests.shape[1] == 1 else requests[:, 1:]
    for row, seed in enumerate(requests[:, 0].astype(np.uint32).tolist()):
        batch = pool.get_batch(int(handles[row, 0]))
        slot = batch[handles[row, 1]]
        # Incrementing the count invalidates the states of a reserved slot's previous episode.
        slot.step_count = (slot.step_count + slot.is_reserved) % STEP_COUNT_MODULUS
        handles[row, 2] = slot.step_count
        try:
            obs, info = pool.reset_slot(slot, batch, seed)
            spec.codec.write_frame(frame, row, slot.env, obs, info)
        except BaseException:
            pool.close_slots(batch)
            raise


def step_batch(spec: pool.EnvSpec, requests: np.ndarray, results: list[np.ndarray]) -> None:
    """Step each instance, and reset those whose episode ends. A request is a handle and an action.

    The results are the `OUTCOMES`, and a frame [B, 2, ...]: after the step, and after any reset.
    """
    outcomes, *frames = results
    codec, step_frame = spec.codec, [x[:, 0] for x in frames]
    actions = codec.actions.decode_actions(requests[:, HANDLE_SIZE:])
    current_id, batch, start_time = INACTIVE, [], time.monotonic()
    for row, (batch_id, index, step_count) in enumerate(requests[:, :HANDLE_SIZE].tolist()):
        if batch_id == INACTIVE:
            continue
        if batch_id != current_id:
            current_id, batch = batch_id, pool.get_batch(batch_id)
        slot = batch[index]
        if slot.step_count != step_count:
            raise ValueError(
                f"stale state: its step count is {step_count}, expected {slot.step_count}. A host "
                "environment state can be stepped only once, also under vmap"
            )
        slot.step_count = (step_count + 1) % STEP_COUNT_MODULUS
        if slot.spec.codec is not codec and not slot.spec.codec.is_compatible(codec):
            raise ValueError(
                "a replacement env must keep the spaces and the mask format: expected "
                f"{slot.spec.codec.space} with arrays {slot.spec.codec.layout}, but got "
                f"{codec.space} with arrays {codec.layout}"
            )
        try:
            if _step_slot(slot, actions[row], outcomes, step_frame, row) and not slot.is_reserved:
                obs, info = _start_next_episode(slot, batch, spec)
                codec.write_frame([x[:, 1] for x in frames], row, slot.env, obs, info)
        except BaseException:
            pool.close_slots(batch)  # no valid state remains through which to close them later
            raise
    profiler.totals["seconds"] += time.monotonic() - start_time
    profiler.totals["steps"] += len(requests)


def _step_slot(
    slot: pool.Slot, action: Action, outcomes: np.ndarray, frame: list[np.ndarray], row: int
) -> bool:
    """Step `slot`, write `row` of `outcomes` and `frame`, and return whether the episode ended."""
    codec, env, count = slot.spec.codec, slot.env, len(OUTCOMES)
    if env is None:
        api.warn_once(
            f"{codec.env_class.__name__} was closed after training or to let another instance "
            "open, so its current episodes are truncated and new ones start"
        )
        outcomes[row, :count] = 0, False, True, False, True
        return True
    obs, reward, terminated, truncated, info = api.step_env(env, action)
    values = reward, terminated, truncated, info.get("illegal", False), False
    try:
        outcomes[row, :count] = values
    except (TypeError, ValueError):
        outcomes[row, :count] = list(map(api.to_scalar, OUTCOMES, values))
        terminated, truncated = outcomes[row, 1:3]
    if codec.is_game:
        turn = game.get_turn(env)
        outcomes[row, count:] = turn.duration, *turn.reward, *turn.has_left
    elif codec.info_keys:
        outcomes[row, count:] = codec.read_info_values(info)
        terminated = terminated or (codec.has_hard_constraints and outcomes[row, -1] != 0)
        outcomes[row, 1] = terminated
    is_undeclared = INFEASIBLE_KEY in info and not (codec.has_hard_constraints or codec.is_game)
    if is_undeclared and np.any(info[INFEASIBLE_KEY]):
        raise ValueError(
            'a step set info["infeasible"], so reset must declare the hard constraints: return '
            '{"infeasible": False} in its info'
        )
    # Scanning all attributes costs more than a step, so it happens only at steps 1, 2, 4, 8, ...
    if codec.check_for_mask and ((scan_all := slot.step_count.bit_count() == 1) or info):
        masks.reject_ignored_mask(env, obs, info, codec.space, info_only=not scan_all)
    codec.write_frame(frame, row, env, obs, info, terminated, truncated)
    return bool(terminated or truncated)


def _start_next_episode(
    slot: pool.Slot, batch: list[pool.Slot], spec: pool.EnvSpec
) -> tuple[Observation, api.Info]:
    """Reset `slot`. If `spec` has replaced the spec of the slot, open a new instance from it."""
    if slot.spec.codec is not spec.codec and slot.spec != spec:
        pool.close_slots([slot])
        slot.spec = spec
    if slot.env is None:
        seed = np.random.SeedSequence([slot.seed, slot.step_count]).generate_state(1).item()
        return pool.reset_slot(slot, batch, seed)
    obs, info = api.reset_env(slot.env)
    if spec.codec.check_for_mask and info:
        masks.reject_ignored_mask(slot.env, obs, info, spec.codec.space, info_only=True)
    return obs, info
