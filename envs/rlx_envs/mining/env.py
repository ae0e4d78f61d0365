"""The Mining environment."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx
from rlx_envs.mining import board, masks, observation, potentials, presets, rules
from rlx_envs.rts.planes import unpack_planes

Masks = Literal["full", "paper"]

COUNTERS = (
    "num_invalid_action_null",
    "num_invalid_action_ownership",
    "num_invalid_action_busy_unit",
)


class Mining(rlx.Env):
    """The µRTS harvesting task: reward 1 per harvest and per delivery, for at most 200 steps.

    The observation is uint8 [size, size, 27]. An action is int32 [8]: the source cell, the order
    type, the directions of move, harvest, return and produce, the product, and the target cell.

    Attributes:
        size: The side length of the map: 4, 10, 16 or 24.
        masks: "full" allows exactly the orders that the game accepts, using dependent heads.
            "paper" masks only the source and target cells, as Huang and Ontañón do.
        totals: Whether to observe the resource totals too. The observation is then a dict of
            "planes" and "totals", float32 [3]: the near pile, the far pile and the stock, divided
            by 10.
        packed: Whether to pack the planes into int32 [size, size], with plane i in bit i. This
            takes a seventh of the memory.
    """

    size: int = rlx.static(10)
    masks: Masks = rlx.static("full")
    totals: bool = rlx.static(False)
    packed: bool = rlx.static(False)

    def __post_init__(self) -> None:
        if self.size not in board.MAPS:
            raise ValueError(f"size must be one of {tuple(board.MAPS)}, got {self.size!r}")
        if self.masks not in get_args(Masks):
            raise ValueError(f"masks must be 'full' or 'paper', got {self.masks!r}")
        for name, value in (("totals", self.totals), ("packed", self.packed)):
            if not isinstance(value, bool):
                raise ValueError(f"{name} must be true or false, got {value!r}")

    @property
    def action_space(self) -> rlx.spaces.Heads:
        sizes = masks.get_head_sizes(self.size)
        if self.masks == "paper":
            return rlx.spaces.MultiDiscrete(sizes)
        return rlx.spaces.Dependent(sizes, masks.compute_full_mask)

    @jax.jit
    def reset(self, key: Array) -> tuple[board.State, rlx.TimeStep]:
        state, false = board.make_initial_state(self.size), jnp.array(False)
        empty_result = rules.OrderResult(
            jnp.int32(rules.ACCEPTED), jnp.float32(0), false, false, false
        )
        return state, self._make_time_step(state, empty_result, illegal=false)

    @jax.jit
    def step(
        self, key: Array, state: board.State, action: Array
    ) -> tuple[board.State, rlx.TimeStep]:
        action = jnp.asarray(action, jnp.int32)
        if action.shape != (8,):
            raise ValueError(f"action must have shape (8,), got {action.shape}")
        next_state, result = rules.apply_action(state, action)
        is_counted = result.empty_cell | result.not_owned | result.busy
        forced_no_op = ~is_counted & ~board.is_idle(state.cells).any()
        illegal = (result.outcome != rules.ACCEPTED) & ~forced_no_op
        return next_state, self._make_time_step(next_state, result, illegal)

    def _make_time_step(
        self, state: board.State, result: rules.OrderResult, illegal: Array
    ) -> rlx.TimeStep:
        invalid_flags = (result.empty_cell, result.not_owned, result.busy)
        info = {
            name: flag.astype(jnp.int32) for name, flag in zip(COUNTERS, invalid_flags, strict=True)
        }
        terminated, bits = rules.is_exhausted(state), observation.compute_packed_planes(state)
        planes = bits if self.packed else unpack_planes(bits)
        planes = planes.reshape(self.size, self.size, *planes.shape[1:])
        return rlx.TimeStep(
            obs={"planes": planes, "totals": observation.compute_totals(state)}
            if self.totals
            else planes,
            # The full mask depends on the chosen source, so `compute_full_mask` takes the state.
            mask=masks.compute_paper_masks(state) if self.masks == "paper" else state,
            reward=result.reward,
            terminated=terminated,
            truncated=(state.steps >= board.MAX_STEPS) & ~terminated,
            info=info if self.masks == "paper" else info | {"illegal": illegal},
        )

    @property
    def potentials(self) -> dict[str, Callable[[board.State], Array | dict[str, Array]]]:
        return {
            "distance": potentials.compute_distance_potential,
            "subgoal": potentials.compute_subgoal_potential,
        }

    @property
    def preset(self) -> dict[str, Any]:
        return presets.get_preset(self.size, paper_masks=self.masks == "paper")

    @property
    def accelerator_preset(self) -> dict[str, Any]:
        return presets.get_accelerator_preset(self.size, paper_masks=self.masks == "paper")

    @property
    def counters(self) -> tuple[str, ...]:
        return COUNTERS

    def violations(self, ts: rlx.TimeStep, illegal: Array) -> Array:
        if self.masks == "paper":
            return jnp.array([ts.info[name] for name in COUNTERS]).sum(0)
        return illegal

    def render(self, state: board.State, ts: rlx.TimeStep) -> np.ndarray:
        from rlx_envs.mining.render import draw_state  # deferred: only rendering needs Pillow

        return draw_state(state, paper=self.masks == "paper")
