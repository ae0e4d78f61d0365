"""The interface through which the host adapter steps a multi-player game."""

from typing import NamedTuple

import gymnasium
import numpy as np


class Turn(NamedTuple):
    """The results of a step that Gymnasium's API lacks. The first three are as in `TimeStep`."""

    player: int
    reward: np.ndarray  # [player_count]
    duration: float
    has_left: np.ndarray  # bool [player_count]: the players that get no further reward


class GameProperties(NamedTuple):
    """The static properties of a game, as in `Env`. The defaults are those for Gymnasium."""

    player_count: int = 1
    hidden_information: bool | None = None
    is_cooperative: bool | None = None
    preset_key: tuple[str, str] = "gymnasium", ""  # the suite, and the game's name in that suite


class Game(gymnasium.Env):
    """An environment that returns the current player's observation and takes that player's action.

    Attributes:
        layers: The suite's environment and every environment that it wraps, outermost first.
        turn: The results of the last reset or step.
    """

    properties: GameProperties
    layers: list[gymnasium.Env]
    turn: Turn


def get_turn(env: gymnasium.Env) -> Turn:
    """Return the last turn of `env`, which is a `Game` or a wrapper around one."""
    return env.turn if isinstance(env, Game) else get_turn(env.env)
