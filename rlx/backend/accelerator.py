"""The back end for GPUs and TPUs."""

import math

from rlx.backend.conditional import CostModel
from rlx.backend.interface import Backend


class AcceleratorBackend(Backend):
    """Plain JAX on large batches, with few kernel launches and few data-dependent branches."""

    # A branch copies its predicate to the host, and the device is idle in the meantime.
    cost_model = CostModel(operations_per_launch=1_000_000, operations_per_branch=200_000_000)
    max_unroll = math.inf
    prefers_large_batches = True
