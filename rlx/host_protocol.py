"""The methods that a host environment (`Env.on_host`) adds to `Env`."""

from typing import Protocol, runtime_checkable

from jax import Array
from jax.typing import ArrayLike

from rlx.env import Env
from rlx.trees import Tree
from rlx.types import State


@runtime_checkable
class HostResources(Protocol):
    """The lifetime of the Python environment instances behind a host environment."""

    def reserve(self, key: Array) -> Env:
        """Return this environment on one instance, which runs episodes sequentially."""

    def close(self, result: Tree, state: State = None, when: ArrayLike = True) -> Tree:
        """Close the instances of `state`, or the reserved instance, if `when` is true.

        The caller must use the returned `result`, because XLA removes a call with unused outputs.
        """


def get_host_resources(env: Env) -> HostResources:
    """Return `env`, whose `on_host` is true, as `HostResources`."""
    if not isinstance(env, HostResources):
        raise TypeError(f"{type(env).__name__} sets on_host, so it must define reserve and close")
    return env
