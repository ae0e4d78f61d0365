"""The MicroRTS environment and its factories."""

import os
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

import rlx
from rlx_envs.microrts import features, grid, maps, rewards, rules, slots
from rlx_envs.microrts.bots import BOTS, Bot
from rlx_envs.microrts.game import Game, StepState
from rlx_envs.microrts.network import SideNetwork

Rewards = Literal["result", "events"]
Interface = Literal["slots", "cells"]
Masks = Literal["full", "source"]
Races = Literal["cancel", "first"]

MAX_TICKS = 1_000_000


class MicroRTS(rlx.SimultaneousEnv):
    """Two-player µRTS. In each tick, both players give orders to their idle units.

    Attributes:
        start: The initial game state.
        max_ticks: The tick at which a game is truncated.
        rewards: "result" gives 1 for a win and −1 for a loss. "events" gives the weighted event
            rewards of the Gym-µRTS paper.
        interface: "slots" has one action for each of the first `slots` idle units, and observes
            their surroundings. "cells" is the Gym-µRTS interface: planes, and seven integers per
            cell.
        slots: The maximum number of units that a player orders per tick with interface="slots".
        masks: "full" allows only legal orders. "source" allows any order to an idle unit.
        races: The result when both players claim a cell in the same tick. "cancel" cancels both
            orders, as in Gym-µRTS games against bots. "first" gives the cell to player 0, as in
            Gym-µRTS self-play.
        skip: Whether a step advances until some unit is idle. This plays the same game in fewer
            steps.
    """

    start: Game
    max_ticks: int = rlx.static(2000)
    rewards: Rewards = rlx.static("result")
    interface: Interface = rlx.static("slots")
    slots: int = rlx.static(6)
    masks: Masks = rlx.static("full")
    races: Races = rlx.static("cancel")
    skip: bool = rlx.static(False)

    def __post_init__(self) -> None:
        literal_types = {"rewards": Rewards, "interface": Interface, "masks": Masks, "races": Races}
        for name, literal_type in literal_types.items():
            if (value := getattr(self, name)) not in get_args(literal_type):
                expected = " or ".join(get_args(literal_type))
                raise ValueError(f"{name} must be {expected}, got {value!r}")
        for name, maximum in (("max_ticks", MAX_TICKS), ("slots", 256)):
            value = getattr(self, name)
            if (
                isinstance(value, bool)
                or not isinstance(value, Integral)
                or not 1 <= int(value) <= maximum
            ):
                raise ValueError(f"{name} must be an integer from 1 to {maximum}, got {value!r}")
        if not isinstance(self.skip, bool):
            raise ValueError(f"skip must be true or false, got {self.skip!r}")

    @property
    def num_players(self) -> int:
        return 2

    @property
    def action_space(self) -> rlx.spaces.Each:
        if self.interface == "cells":
            return rlx.spaces.Each(
                rlx.spaces.MultiDiscrete(grid.COMPONENT_SIZES), len(self.start.cells)
            )
        return rlx.spaces.Each(rlx.spaces.Discrete(slots.NUM_CHOICES), self.slots)

    def begin(self, key: Array) -> Game:
        return self.start

    @jax.jit
    def view(self, game: Game, seat: Array) -> tuple[Array | dict[str, Array], Array]:
        if self.interface == "cells":
            obs: Array | dict[str, Array] = grid.planes(game, seat)
            mask = grid.cell_masks(game, seat).reshape(len(game.cells), -1)[:, 1:]
        else:
            assigned = slots.assign_slots(game, seat, self.slots)
            obs, mask = features.build_observation(game, seat, assigned), assigned.legal
        # The first choice, a no-op, is legal for exactly the idle units.
        return obs, mask if self.masks == "full" else jnp.broadcast_to(mask[:, :1], mask.shape)

    def decode_action(self, game: Game, seat: Array, action: Array) -> Array:
        """Convert the `action` of player `seat` to packed orders, int32 [H·W]."""
        if self.interface == "cells":
            return jnp.where(game.is_idle(seat), grid.to_orders(action), 0)
        return slots.to_orders(game, slots.assign_slots(game, seat, self.slots), action)

    @jax.jit
    def play(self, key: Array, game: Game, actions: Array) -> tuple[Game, rlx.Outcome]:
        orders_0, orders_1 = jax.vmap(partial(self.decode_action, game))(jnp.arange(2), actions)
        next_game, accepted = rules.issue_orders(game, orders_0 + orders_1, self.races == "cancel")
        ticks = (
            jnp.minimum(rules.count_skippable_ticks(next_game), self.max_ticks - game.time)
            if self.skip
            else 1
        )
        next_game = rules.advance_time(next_game, jnp.maximum(ticks, 1))
        raw_rewards = rewards.compute_raw_rewards(game, accepted, next_game).astype(jnp.float32)
        reward = (
            raw_rewards[:, 0]
            if self.rewards == "result"
            else (raw_rewards * rewards.EVENT_WEIGHTS).sum(-1)
        )
        terminated = raw_rewards[0, 0] != 0
        truncated = ~terminated & (next_game.time >= self.max_ticks)
        return next_game, rlx.Outcome(reward, terminated, truncated, {}, jnp.float32(ticks))

    @property
    def potentials(self) -> dict[str, Callable[[StepState], Array]]:
        return {"material": rewards.compute_material_potential}

    @property
    def named_players(self) -> dict[str, Callable[..., Array]]:
        return {name: Partial(policy, self) for name, policy in _BOT_POLICIES.items()}

    @property
    def preset(self) -> dict[str, Any]:
        return {
            "network": SideNetwork() if self.interface == "slots" else rlx.networks.Board(),
            "opponents": ["self", "random-biased", "worker-rush", "light-rush"],
            "potential": "material",
            "shaping_span": None,
            "total_steps": 5_000_000,
            "num_envs": 64,
            "rollout_length": 128,
            "num_epochs": 1,
            "num_minibatches": 8,
            "learning_rate": 2e-3,
            "learning_rate_decay": 1.0,
            "gamma": 0.999,
            "gae_lambda": 0.97,
            "entropy_weight": 0.01,
            "entropy_decay": 1.0,
        }

    def render(self, state: StepState, ts: rlx.TimeStep) -> np.ndarray:
        from rlx_envs.microrts.render import draw_game  # deferred: only rendering needs Pillow

        return draw_game(state.game)


def event_bonus(state: StepState, action: Array, next_state: StepState, env: MicroRTS) -> Array:
    """Return player 0's event rewards for one step, excluding the win or loss reward.

    The signature is that of a bonus function for `rlx audit`.

    Args:
        state: The environment state before the step.
        action: The action of the current player.
        next_state: The environment state after the step. Unused.
        env: The environment.
    """
    key = jax.random.key(0)  # the rules are deterministic
    round_state: Any = state  # rlx does not export the class that `step` is annotated with
    events, result = (
        env.replace(rewards=x).step(key, round_state, action)[1] for x in ("events", "result")
    )
    return events.reward[0] - rewards.EVENT_WEIGHTS[0] * result.reward[0]


def _wrap_bot(bot: Bot) -> Callable[..., Array]:
    """Convert `bot` to a policy function that returns an action of the environment's interface."""

    def select_action(
        env: MicroRTS, key: Array, obs: object, mask: Array, state: StepState
    ) -> Array:
        orders = bot(key, state.game, state.seat, env.start)
        if env.interface == "cells":
            return grid.project_to_mask(mask, grid.to_components(orders))
        return slots.to_action(slots.assign_slots(state.game, state.seat, env.slots), orders)

    return select_action


_BOT_POLICIES = {name: _wrap_bot(bot) for name, bot in BOTS.items()}


def micro_rts(
    map: str | os.PathLike[str] | int = 8,
    max_ticks: int = 2000,
    rewards: Rewards = "result",
    interface: Interface = "slots",
    slots: int = 6,
    masks: Masks = "full",
    races: Races = "cancel",
    skip: bool = False,
) -> MicroRTS:
    """Create the MicroRTS environment.

    Args:
        map: The path of a µRTS XML map, or 8 or 16 for the built-in map of that size.
        max_ticks: The tick at which a game is truncated.
        rewards: "result" or "events". See `MicroRTS` for this and the following arguments.
        interface: "slots" or "cells".
        slots: The maximum number of units that a player orders per tick.
        masks: "full" or "source".
        races: "cancel" or "first".
        skip: Whether a step advances until some unit is idle.

    Returns:
        The environment.
    """
    if isinstance(map, str | os.PathLike):
        start = maps.read_map(map)
    elif map in (8, 16):
        start = maps.make_bases_workers_map(int(map))
    else:
        raise ValueError(f"map must be the path of an XML file, 8 or 16, got {map!r}")
    return MicroRTS(start, max_ticks, rewards, interface, slots, masks, races, skip)


micro_rts_8x8 = partial(micro_rts, map=8)
micro_rts_16x16 = partial(micro_rts, map=16)
