"""Detection of a mask that is computed from the previous state instead of the new one.

Each episode is replayed with two consecutive actions swapped. A lagging mask never changes at the
first of those steps, but does one step later. So does a valid mask if actions have a delayed
effect, as with momentum. Only a lag can give two equal states different masks.
"""

from collections.abc import Iterator

import jax
import numpy as np

from rlx.checks.findings import Finding, Severity
from rlx.checks.random_play import Frame, RandomPlay, reduce_per_episode
from rlx.types import PyTree

_SWAP_STEPS = (1, 2, 3, 5, 8, 13, 21, 34)


def _find_differences(first: PyTree, second: PyTree) -> np.ndarray:
    """Return whether each leaf differs in each episode, [leaves, episodes]."""
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return np.array([reduce_per_episode(a != b) for a, b in pairs])


def _is_same_state(first: Frame, second: Frame, on_host: bool) -> np.ndarray:
    """Return whether the states are equal, ignoring any stored copy of the mask, [episodes]."""
    a, b = (frame.ts.obs if on_host else frame.state for frame in (first, second))
    masks = jax.tree.leaves(first.ts.mask)
    is_same = np.ones(len(first.active), bool)
    for leaf, differs in zip(jax.tree.leaves(a), _find_differences(a, b), strict=True):
        if not any(leaf.dtype == mask.dtype and np.array_equal(leaf, mask) for mask in masks):
            is_same &= ~differs
    return is_same


def find_mask_lag(player: RandomPlay, seeds: np.ndarray) -> Iterator[tuple[Severity, Finding]]:
    """Compare the episodes of `seeds` with their swapped replays. Yield at most one finding."""
    if player.env.mask_source is None:
        return
    frames = player.collect_frames(seeds, _SWAP_STEPS[-1] + 2)
    is_immediate = np.zeros(len(jax.tree.leaves(frames[0].ts.mask)), bool)  # for each mask leaf
    delayed: list[tuple[int, int, int, bool]] = []  # leaf index, seed, step, states are equal
    for swap_step in (step for step in _SWAP_STEPS if step < len(frames)):
        replay = player.collect_frames(seeds, swap_step + 2, swap_step)
        for first, second in zip(frames[swap_step:], replay[swap_step:], strict=False):
            differs = (
                _find_differences(first.ts.mask, second.ts.mask) & first.active & second.active
            )
            if first.step == swap_step:
                is_immediate |= differs.any(1)
            else:
                is_same = _is_same_state(first, second, player.env.on_host)
                delayed += [
                    (leaf, int(seeds[episode]), first.step, is_same[episode])
                    for leaf, episode in np.argwhere(differs)
                ]
        if is_immediate.all():
            return
    if proofs := [entry for entry in delayed if entry[3] and not is_immediate[entry[0]]]:
        message = (
            "two equal states have different masks, and the mask never depends on the last "
            "action: compute the mask from the new state"
        )
        yield "error", Finding("mask lag", *proofs[0][1:3], message)
    # In a game the next mask is another player's, which need not depend on the last action.
    elif delayed and not is_immediate.any() and player.env.num_players == 1:
        message = (
            "an action changes the mask only one step later: check that step computes the mask "
            "from the new state"
        )
        yield "warning", Finding("mask lag", *delayed[0][1:3], message)
