import jax.numpy as jnp
import pytest

import rlx
from rlx.checks.network_hints import suggest_network
from rlx.networks import Entities
from rlx.spaces import Discrete, Joint


class Shapes(rlx.Env):
    shapes: tuple = rlx.static()
    space: rlx.spaces.Space = rlx.static()
    action_space = property(lambda self: self.space)

    def reset(self, key):
        return 0, rlx.TimeStep({name: jnp.zeros(shape) for name, shape in self.shapes}, None)


@pytest.mark.parametrize(
    ("shapes", "space", "network"),
    [
        ({"jobs": (5, 3)}, Discrete(5), "entities"),
        ({"jobs": (8, 3), "action_mask": (9,)}, Discrete(9), "entities"),
        ({"weights": (8,), "values": (8,)}, Discrete(8), "entities"),
        ({"board": (3, 3, 2)}, Discrete(9), "board"),
        ({"board": (3, 3)}, Joint((3, 3)), "board"),
        ({"board": (6, 7, 2)}, Discrete(7), "board"),
        ({"sensors": (8,)}, Discrete(8), None),
        ({"walls": (10, 10), "action_mask": (8,)}, Discrete(8), None),
        ({"walls": (8, 8), "action_mask": (8,)}, Discrete(8), None),
        ({"walls": (4, 12)}, Discrete(4), None),
        ({"ghosts": (4, 2)}, Discrete(5), None),
        ({"board": (9, 9, 4)}, Discrete(27 * 81), None),
    ],
)
def test_suggest_network_requires_actions_that_select_items_or_cells(shapes, space, network):
    hint = suggest_network(Shapes(tuple(shapes.items()), space))
    assert (hint and hint.split()[-1].rstrip(".")) == network


@pytest.mark.parametrize("name", ["Maze-v0", "Game2048-v1", "PacMan-v1", "Cleaner-v0"])
def test_suggest_network_ignores_directional_actions(name):
    assert suggest_network(rlx.make(f"jumanji:{name}")) is None


def test_entities_does_not_treat_action_mask_as_item_set():
    assert rlx.PPO(rlx.make("jumanji:Maze-v0"), network=Entities()).network.actions == "-"
