"""Gymnasium environments, which the host environment adapter steps in Python."""

import importlib.util

import gymnasium
from gymnasium.envs.registration import load_env_creator

from rlx.adapters.host import api, factories, masks
from rlx.adapters.host.env import HostEnv
from rlx.errors import check_arguments, make_name_error

_ADAPTER_ARGS = ("mask_from",)


def adapt(
    source: gymnasium.Env, /, mask_from: masks.MaskFrom = None, **env_args: object
) -> HostEnv:
    """Convert a Gymnasium environment to an `rlx.Env`.

    Args:
        source: An environment class, a factory function, or an instance, which is deep-copied.
        mask_from: The method, attribute or key that holds the action mask, if it is not named
            `action_masks` or `action_mask`. False trains without a mask.
        **env_args: The arguments of the class or the factory.

    Returns:
        An environment that opens an instance of `source` for each row of a batch.
    """
    layers = api.list_layers(source) if isinstance(source, gymnasium.Env) else []
    factory = factories.make_factory(source, layers, env_args, _ADAPTER_ARGS)
    return HostEnv.from_factory(factory, mask_from)


def list_names() -> list[str]:
    """Return the ids in Gymnasium's registry."""
    return sorted(gymnasium.registry)


def make(name: str, /, mask_from: masks.MaskFrom = None, **env_args: object) -> HostEnv:
    """Return the environment with the id `name`. `my_package:id` imports `my_package` first."""
    package, _, name = name.rpartition(":")
    if package:
        if importlib.util.find_spec(package.partition(".")[0]) is None:
            raise ValueError(f"{package} is not installed, so it cannot register {name}")
        importlib.import_module(package)
    if name not in gymnasium.registry:
        raise make_name_error("Gymnasium environment", name, sorted(gymnasium.registry))
    try:
        entry = gymnasium.spec(name).entry_point
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
        check_arguments(creator, env_args, ("max_episode_steps", *_ADAPTER_ARGS), complete=False)
        return adapt(gymnasium.make, mask_from, **env_args | {"id": name})
    except gymnasium.error.DependencyNotInstalled as error:
        raise ValueError(f"{name} cannot be built: {error}") from None
