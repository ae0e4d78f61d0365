"""The two built-in maps, and a parser for µRTS XML map files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import jax.numpy as jnp
import numpy as np

from rlx_envs.microrts import game as g
from rlx_envs.microrts.game import Game
from rlx_envs.rts import units as u

MAX_SIDE = 128
MAX_RESOURCES = 100_000  # per pile or stock
UNIT_TYPE_NAMES = ("Resource", "Base", "Barracks", "Worker", "Light", "Heavy", "Ranged")
# Matches text before the first tag, such as a title, and comments, which XML rejects if they
# contain "--".
_NOT_MARKUP = re.compile(r"\A(?:<!--.*?(?:-->|\Z)|(?!<\w).)*+|<!--.*?(?:-->|\Z)", re.DOTALL)


class _Unit(NamedTuple):
    unit_type: int
    player: int
    x: int
    y: int
    load: int
    health: int


def make_bases_workers_map(size: int) -> Game:
    """Return the point-symmetric µRTS map `basesWorkers8x8` or `basesWorkers16x16`."""
    layouts = {8: ([(0, 0)], 20, (2, 1)), 16: ([(0, 0), (0, 1)], 25, (2, 2))}
    piles, pile_resources, base = layouts[size]

    def add_mirrored_positions(positions: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return positions + [(size - 1 - x, size - 1 - y) for x, y in reversed(positions)]

    units = [_Unit(u.PILE, -1, x, y, pile_resources, 1) for x, y in add_mirrored_positions(piles)]
    for unit_type, position in ((u.BASE, base), (u.WORKER, (1, 1))):
        for player, (x, y) in enumerate(add_mirrored_positions([position])):
            units.append(_Unit(unit_type, player, x, y, 0, int(u.HIT_POINTS[unit_type])))
    return _make_initial_game(np.zeros((size, size), bool), (5, 5), units)


def read_map(path: str | os.PathLike[str]) -> Game:
    """Read a µRTS map file.

    Args:
        path: An XML file whose root element is `rts.PhysicalGameState`.

    Returns:
        The initial game state.

    Raises:
        ValueError: The file is not a valid map.
    """
    # The markup is ASCII, so removing NUL bytes also decodes UTF-16.
    text = Path(path).expanduser().read_bytes().replace(b"\0", b"").decode(errors="replace")
    text = _NOT_MARKUP.sub(lambda match: "\n" * match[0].count("\n"), text)
    try:
        return _parse_map(ElementTree.fromstring(text[: text.rfind(">") + 1]))
    except ElementTree.ParseError as error:
        raise ValueError(f"{path} is not well-formed XML: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parse_map(root: Element) -> Game:
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # strip the XML namespace
    if root.tag != "rts.PhysicalGameState":
        raise ValueError(f"the root element must be <rts.PhysicalGameState>, got <{root.tag}>")
    width, height = (
        _parse_integer_attribute(root, name, 1, MAX_SIDE, "the map") for name in ("width", "height")
    )
    terrain = "".join("".join(_find_single_child(root, "terrain").itertext()).split())
    if unexpected := re.search("[^01]", terrain):
        raise ValueError(f"<terrain> may contain only 0 and 1, got {unexpected[0]!r}")
    if len(terrain) != width * height:
        raise ValueError(
            f"<terrain> must have {width * height} digits for width={width} and height={height}, "
            f"got {len(terrain)}"
        )
    players = sorted(
        (
            _parse_integer_attribute(x, "ID", 0, 1, "a player"),
            _parse_integer_attribute(x, "resources", 0, MAX_RESOURCES, "a player"),
        )
        for x in _get_children(root, "players", "rts.Player")
    )
    if (player_ids := [player_id for player_id, _ in players]) != [0, 1]:
        raise ValueError(f"<players> must have the IDs 0 and 1 once each, got {player_ids}")
    units = [
        _parse_unit(element, f"unit {index}", width, height)
        for index, element in enumerate(_get_children(root, "units", "rts.units.Unit"), 1)
    ]
    walls = np.array([digit == "1" for digit in terrain]).reshape(height, width)
    return _make_initial_game(walls, [stock for _, stock in players], units)


def _parse_unit(element: Element, name: str, width: int, height: int) -> _Unit:
    type_name = element.get("type", "").strip()
    if type_name.capitalize() not in UNIT_TYPE_NAMES:
        raise ValueError(
            f"the type of {name} must be one of {', '.join(UNIT_TYPE_NAMES)}, got {type_name!r}"
        )
    unit_type, name = UNIT_TYPE_NAMES.index(type_name.capitalize()) + 1, f"{name} ({type_name})"
    limits = {
        "player": (-1, -1) if unit_type == u.PILE else (0, 1),
        "x": (0, width - 1),
        "y": (0, height - 1),
        "resources": (0, {u.PILE: MAX_RESOURCES, u.WORKER: 1}.get(unit_type, 0)),
        "hitpoints": (1, g.HEALTH.max_value),
    }
    return _Unit(
        unit_type,
        *(_parse_integer_attribute(element, key, *bounds, name) for key, bounds in limits.items()),
    )


def _find_single_child(root: Element, tag: str) -> Element:
    if len(matches := root.findall(tag)) != 1:
        raise ValueError(f"the map must have one <{tag}> element, got {len(matches)}")
    return matches[0]


def _get_children(root: Element, parent: str, tag: str) -> list[Element]:
    children = list(_find_single_child(root, parent))
    if unexpected := next((child.tag for child in children if child.tag != tag), None):
        raise ValueError(f"<{parent}> may contain only <{tag}>, got <{unexpected}>")
    return children


def _parse_integer_attribute(element: Element, key: str, low: int, high: int, name: str) -> int:
    if (text := element.get(key)) is None:
        raise ValueError(f"{name} has no attribute {key}")
    # At most two decimal zeros, because 1.000 may mean a thousand.
    match = re.fullmatch(r"\s*([+-]?\d{1,12})(\.0{1,2})?\s*", text)
    if not match or not low <= int(match[1]) <= high:
        expected = low if low == high else f"an integer from {low} to {high}"
        raise ValueError(f"{key} of {name} must be {expected}, got {text!r}")
    return int(match[1])


def _make_initial_game(walls: np.ndarray, stock: Sequence[int], units: Sequence[_Unit]) -> Game:
    board, born = np.where(walls, g.WALL, 0), np.zeros(walls.shape, int)
    for index, (unit_type, player, x, y, load, health) in enumerate(units):
        if board[y, x]:
            occupant = "a wall" if walls[y, x] else "another unit"
            raise ValueError(f"unit {index + 1} overlaps {occupant} at x={x}, y={y}")
        board[y, x] = (
            g.UNIT_TYPE.to_bits(unit_type)
            + g.OWNER.to_bits(player + 1)
            + g.HEALTH.to_bits(health)
            + g.LOAD.to_bits(load)
        )
        born[y, x] = index - len(units)
    for player in {0, 1} - {unit.player for unit in units}:
        raise ValueError(f"player {player} has no unit, expected at least one")
    arrays = board.ravel(), np.zeros(board.size), born.ravel(), stock, 0
    cells, orders, birth_ticks, stocks, time = (
        jnp.asarray(np.asarray(x, np.int32)) for x in arrays
    )
    return Game(cells, orders, birth_ticks, stocks, time, width=walls.shape[1])
