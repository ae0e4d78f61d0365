"""Names for the pytrees whose structure an environment or a network defines."""

from typing import Any, TypeAlias

from jax import Array

PyTree: TypeAlias = Any
"""Any pytree of arrays."""
State: TypeAlias = Any
"""The state of an environment: a pytree that only the environment and its potentials read."""
Observation: TypeAlias = Any
"""A pytree of arrays that a network reads."""
Mask: TypeAlias = Any
"""The legal actions, in the form that the action space defines. True means legal."""
Action: TypeAlias = Any
"""An array, or a pytree of arrays for a composite action space."""
Memory: TypeAlias = Any
"""The recurrent state of a network, or None for a feed-forward network."""
Params: TypeAlias = Any
"""The parameters of a network, as nested dictionaries of arrays."""

Metrics: TypeAlias = dict[str, Array]
MeshAxes: TypeAlias = tuple[str, ...]
"""The mesh axes over which a batch is sharded. It is empty on one device."""
