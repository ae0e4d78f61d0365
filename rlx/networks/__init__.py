"""Actor-critic networks, as flax modules.

Any linen module with this signature can be trained. `obs` has one batch axis, [B, ...]:

    __call__(obs, space) -> (logits [B, space.num_logits], value [B])

A recurrent module also has `initial_memory()`, which returns the recurrent state of one episode.
It takes sequences [T, B, ...], and must reset `memory` before each step where `first` [T, B] is
set:

    __call__(obs, space, memory, first) -> (logits [T, B, ...], value [T, B], memory)

If the environment sets `TimeStep.critic_obs`, the module receives it as the keyword `critic_obs`,
batched like `obs`. The logits and the recurrent state must not depend on it.

A module may return a dict of further arrays last, batched like `value`. Extensions read them as
`Outputs.extras`.

`NetworkProperties` lists the optional attributes of a module: `takes_indices`, `shares_trunk`,
`separate_critic`, `scores_combinations`, `is_fitted`, `fitted` and `counted`. `from_nnx` wraps a
flax NNX module.
"""

from rlx.networks.board import Board
from rlx.networks.cnn import CNN
from rlx.networks.conditioning import offer
from rlx.networks.entities import Entities
from rlx.networks.layers import Tower, flatten
from rlx.networks.mlp import MLP
from rlx.networks.nnx import from_nnx
from rlx.networks.protocol import NetworkProperties
from rlx.networks.recurrent import Recurrent

__all__ = [
    "CNN",
    "MLP",
    "Board",
    "Entities",
    "NetworkProperties",
    "Recurrent",
    "Tower",
    "flatten",
    "from_nnx",
    "offer",
]
