"""Simultaneous-move games, represented as turn-based games with hidden actions."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from rlx.backend import get_backend
from rlx.backend.conditional import run_if_any
from rlx.env import Env, TimeStep
from rlx.trees import select_rows
from rlx.types import Action, Mask, Observation, PyTree, State


class Outcome(NamedTuple):
    """The result of one round. The fields are those of `TimeStep`; `reward` is [num_players]."""

    reward: ArrayLike
    terminated: ArrayLike = False
    truncated: ArrayLike = False
    info: Mapping[str, PyTree] = MappingProxyType({})
    duration: ArrayLike = 1.0


class RoundState(NamedTuple):
    """The state of a `SimultaneousEnv`, which its potentials and heuristic policies receive."""

    game: State
    seat: Array  # the index of the current player
    actions: Action  # [num_players, ...], set for the earlier players of the round


class SimultaneousEnv(Env):
    """A game in which all players act at once.

    A subclass defines `action_space`, `num_players`, `begin`, `view` and `play`. Each player's
    action is one step. Only the last step of a round changes the game and has a duration, so no
    player observes another's action, and all are discounted equally.
    """

    def begin(self, key: Array) -> State:
        """Return the initial game state, which is any pytree of arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define begin(key)")

    def view(self, game: State, seat: Array) -> tuple[Observation, Mask]:
        """Return the observation and the mask of the player with index `seat`."""
        raise NotImplementedError(f"{type(self).__name__} must define view(game, seat)")

    def play(self, key: Array, game: State, actions: Action) -> tuple[State, Outcome]:
        """Apply `actions` [num_players, ...], and return the next game state and the outcome."""
        raise NotImplementedError(f"{type(self).__name__} must define play(key, game, actions)")

    def get_critic_obs(self, game: State, seat: Array) -> Observation:
        """Return `TimeStep.critic_obs` for the player with index `seat`. The default is None."""

    @property
    def hidden_information(self) -> bool:
        return True

    def reset(self, key: Array) -> tuple[RoundState, TimeStep]:
        actions = jax.tree.map(
            lambda x: jnp.zeros((self.num_players, *x.shape), x.dtype), self.action_space.no_action
        )
        state = RoundState(self.begin(key), jnp.zeros((), jnp.int32), actions)
        return state, self._make_timestep(state.game, state.seat)

    def step(self, key: Array, state: RoundState, action: Action) -> tuple[RoundState, TimeStep]:
        actions = jax.tree.map(lambda x, new: x.at[state.seat].set(new), state.actions, action)
        is_last = state.seat == self.num_players - 1

        def play_round() -> tuple[State, Outcome]:
            game, outcome = self.play(key, state.game, actions)
            if (shape := jnp.shape(outcome.reward)) != (self.num_players,):
                raise ValueError(
                    f"play must return a reward of shape ({self.num_players},), not {shape}"
                )
            return jax.tree.map(jnp.asarray, (game, outcome._replace(info=dict(outcome.info))))

        # Episodes consist of whole rounds, so a batch of them reaches the last player together.
        game, outcome = jax.eval_shape(play_round)
        unchanged = (
            jax.tree.map(lambda x, shape: jnp.asarray(x, shape.dtype), state.game, game),
            jax.tree.map(jnp.zeros_like, outcome),
        )
        game, outcome = run_if_any(
            is_last,
            lambda x: select_rows(is_last, play_round(), x),
            unchanged,
            get_backend().cost_model,
        )
        seat = jnp.where(is_last, 0, state.seat + 1)
        actions = jax.tree.map(lambda x: jnp.where(is_last, 0, x), actions)
        ts = self._make_timestep(game, seat).replace(player=seat, **outcome._asdict())
        return RoundState(game, seat, actions), ts

    def _make_timestep(self, game: State, seat: Array) -> TimeStep:
        return TimeStep(*self.view(game, seat), critic_obs=self.get_critic_obs(game, seat))
