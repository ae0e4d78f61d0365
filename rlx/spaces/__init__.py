"""Action spaces: the format of an action and of its mask, and its probability distribution.

Every space is a sequence of heads that choose in order. A head with no legal choice is inactive:
its entry in the action is 0, and it has no log-probability, entropy or gradient.
"""

from rlx.spaces.base import Space
from rlx.spaces.box import Bounds, Box
from rlx.spaces.composite import Dict, Each, Tuple
from rlx.spaces.decision import Decision
from rlx.spaces.discrete import Dependent, Discrete, Heads, Joint, MultiDiscrete

__all__ = [
    "Bounds",
    "Box",
    "Decision",
    "Dependent",
    "Dict",
    "Discrete",
    "Each",
    "Heads",
    "Joint",
    "MultiDiscrete",
    "Space",
    "Tuple",
]
