"""Approximations of the µRTS bots. Each returns a player's packed orders, int32 [H·W]."""

from collections.abc import Callable

from jax import Array

from rlx_envs.microrts.bots.rushes import play_light_rush, play_worker_rush
from rlx_envs.microrts.bots.simple import play_passive, play_random_biased
from rlx_envs.microrts.game import Game

Bot = Callable[[Array, Game, Array, Game], Array]
"""A function of a PRNG key, the game, the player index and the initial game."""

BOTS: dict[str, Bot] = {
    "passive": play_passive,
    "random-biased": play_random_biased,
    "worker-rush": play_worker_rush,
    "light-rush": play_light_rush,
}
