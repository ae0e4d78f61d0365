"""The optional attributes of a network, and their defaults. No other module probes for them."""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import flax.linen as nn
from jax import Array

from rlx.networks.nnx import NNXNetwork
from rlx.spaces import Space
from rlx.types import Memory, Observation

Network: TypeAlias = nn.Module
"""A flax module with the signature that the docstring of `rlx.networks` describes."""


class NetworkProperties(NamedTuple):
    """The attributes that a network may define on its class. Each one is optional.

    Attributes:
        takes_indices: Whether an integer observation may be an index, which `normalize_obs` must
            not change. Set it to False if the network reads every number as a quantity.
        shares_trunk: Whether the value is cheap once the logits are computed. The rollout then
            records it, which saves a forward pass.
        separate_critic: Whether the value depends only on the submodule "critic", and the logits
            only on the other submodules. Their gradients are then clipped separately, and can be
            computed on separate CPU cores.
        scores_combinations: Whether a `Joint` space has one head, with a logit per combination.
        raw_padding: Whether the network treats all-zero rows as padding, so that normalization
            must not map a nonzero input to 0.
        is_fitted: False if fields remain to be inferred from shapes, by `fitted`.
        fitted: A method `(obs, space)` that returns the network with those fields set. `obs` has
            only shapes and dtypes, [1, ...].
        counted: A method `(obs)` that returns the normalization mask, bool [B, *items], of each
            array by name. The selected rows share a mean and a variance. An array without an
            entry is not normalized. By default, each element has its own mean and variance.
        initial_memory: A method `()` that returns the recurrent state at the start of one episode.
            A network that defines it is recurrent.
    """

    takes_indices: bool = True
    shares_trunk: bool = False
    separate_critic: bool = False
    scores_combinations: bool = False
    raw_padding: bool = False
    is_fitted: bool = True
    fitted: Callable[[Observation, Space], Network] | None = None
    counted: Callable[[Observation], Mapping[str, Array]] | None = None
    initial_memory: Callable[[], Memory] | None = None


def get_network_properties(network: Network | None) -> NetworkProperties:
    """Return the optional attributes of `network`, with the default for each missing one."""
    source, defaults = _get_definition(network), NetworkProperties._field_defaults
    return NetworkProperties._make(getattr(source, name, value) for name, value in defaults.items())


def is_recurrent(network: Network) -> bool:
    """Return whether `network` has a recurrent state."""
    return get_network_properties(network).initial_memory is not None


def accepts_critic_obs(network: Network) -> bool:
    """Return whether `network` can be called with the keyword `critic_obs`."""
    parameters = inspect.signature(_get_definition(network).__call__).parameters  # type: ignore[operator]
    return "critic_obs" in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


def get_network_name(network: Network) -> str:
    """Return the name of the user's class of `network`, for error messages."""
    return (network.module_class if isinstance(network, NNXNetwork) else type(network)).__name__


def _get_definition(network: Network | None) -> object:
    return network.module_class if isinstance(network, NNXNetwork) else network
