"""Access to the original Gym-µRTS engine, which runs in an in-process JVM. rlx does not need it."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rlx_envs.microrts import Game
from rlx_envs.microrts import game as g
from rlx_envs.microrts.maps import UNIT_TYPE_NAMES

BOTS = {
    "passive": "passiveAI",
    "random-biased": "randomBiasedAI",
    "worker-rush": "workerRushAI",
    "light-rush": "lightRushAI",
    "coac": "coacAI",
    "naive-mcts": "naiveMCTSAI",
}
_INSTALL_HINT = """This command needs the original engine and Java (on Debian, default-jre):
    pip install --no-deps gym-microrts==0.4.3
    pip install jpype1 gym==0.26.2"""


class Engine(Protocol):
    """The members of Gym-µRTS's vector environment that the experiments use."""

    source_unit_mask: np.ndarray

    def reset(self) -> np.ndarray: ...

    def get_action_mask(self) -> np.ndarray: ...

    def step(self, orders: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict]]: ...


def find_bot(name: str) -> Callable:
    """Return the original engine's bot for `name`: a key of `BOTS`, or a name in `microrts_ai`."""
    module = _import_gym_microrts().microrts_ai
    if not callable(bot := getattr(module, BOTS.get(name, name), None)):
        raise SystemExit(f"unknown bot {name!r}: expected one of {', '.join(BOTS)}")
    return bot


def make_engine(
    start: Game, max_ticks: int, self_play_games: int = 0, bot: Callable | None = None
) -> Engine:
    """Return a vector environment with `self_play_games` games, plus one against `bot` if given."""
    package, bots = _import_gym_microrts(), [] if bot is None else [bot]
    map_directory = tempfile.TemporaryDirectory()
    (path := Path(map_directory.name, "map.xml")).write_text(_format_map_xml(start))
    engine = package.envs.new_vec_env.MicroRTSGridModeVecEnv(
        num_selfplay_envs=2 * self_play_games,
        num_bot_envs=len(bots),
        max_steps=max_ticks,
        ai2s=bots,
        # `map_path` must be relative to the directory of the package.
        map_path=os.path.relpath(path.resolve(), Path(package.__path__[0], "microrts").resolve()),
        reward_weight=np.array([1.0, 0, 0, 0, 0, 0]),
    )
    engine.map_directory = map_directory  # keeps the map file until the engine is garbage collected
    return engine


def _format_unit_xml(start: Game, unit_id: int, cell: int) -> str:
    unit, (row, column) = start.units[cell], divmod(cell, start.shape[1])
    type_name = UNIT_TYPE_NAMES[g.UNIT_TYPE.get_value(unit) - 1]
    return (
        f'<rts.units.Unit type="{type_name}" ID="{unit_id}" '
        f'player="{g.OWNER.get_value(unit) - 1}" x="{column}" y="{row}" '
        f'resources="{g.LOAD.get_value(unit)}" hitpoints="{g.HEALTH.get_value(unit)}"/>'
    )


def _format_map_xml(start: Game) -> str:
    """Return `start` in the exact XML format that the original engine parses."""
    (height, width), units = start.shape, np.asarray(start.units)
    terrain = "".join(str(int(unit == g.WALL)) for unit in units)
    players = "".join(
        f'<rts.Player ID="{index}" resources="{stock}"/>' for index, stock in enumerate(start.stock)
    )
    cells = (cell for cell in np.argsort(start.born) if g.UNIT_TYPE.get_value(units[cell]))
    unit_tags = "".join(_format_unit_xml(start, index, cell) for index, cell in enumerate(cells))
    return (
        f'<rts.PhysicalGameState width="{width}" height="{height}"><terrain>{terrain}</terrain>'
        f"<players>{players}</players><units>{unit_tags}</units></rts.PhysicalGameState>"
    )


def _import_gym_microrts() -> Any:
    vars(np).setdefault("int", int)  # the wrapper uses an alias that NumPy has removed
    try:
        import gym_microrts.envs.new_vec_env
        import gym_microrts.microrts_ai
    except ImportError as error:
        raise SystemExit(f"{error}. {_INSTALL_HINT}") from None
    return gym_microrts
