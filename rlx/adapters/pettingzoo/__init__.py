"""PettingZoo's AEC and parallel environments, which the host environment adapter steps."""

import importlib
from typing import Any

import pettingzoo

from rlx.adapters.env_factory import DeferredCall
from rlx.adapters.host import factories, masks, recording
from rlx.adapters.host.env import HostEnv
from rlx.adapters.pettingzoo import adapter, aec, inspection, parallel
from rlx.adapters.pettingzoo.padding import pad_observations
from rlx.errors import check_arguments, make_name_error

__all__ = ["adapt", "list_names", "make", "pad_observations"]

_ADAPTER_ARGS = ("mask_from", "show_agent")


def _build_adapter(
    factory: DeferredCall, show_agent: bool | None, render_mode: str | None = None
) -> adapter.Adapter:
    """Return a new instance from `factory`, wrapped in the adapter for its API."""
    env = recording.build_with_render_mode(factory, render_mode, True) if render_mode else factory()
    adapter_class = (
        parallel.ParallelAdapter if isinstance(env, pettingzoo.ParallelEnv) else aec.AECAdapter
    )
    return adapter_class(env, show_agent, render_mode)


def adapt(
    source: inspection.PettingZooEnv,
    /,
    mask_from: masks.MaskFrom = None,
    show_agent: bool | None = None,
    **env_args: object,
) -> HostEnv:
    """Convert a PettingZoo environment to an `rlx.Env`.

    Args:
        source: An environment class, a factory function, or an instance, which is deep-copied.
        mask_from: The method, attribute or key that holds the action mask, if it is not named
            `action_masks` or `action_mask`. False trains without a mask.
        show_agent: If true, the observation gets the key "agent", with the current agent's index
            in `possible_agents`. None warns if two agents receive the same observation.
        **env_args: The arguments of the class or the factory.

    Returns:
        An environment with one player for each of `possible_agents`.
    """
    if not (show_agent is None or isinstance(show_agent, bool)):
        raise ValueError(f"show_agent must be true or false, not {show_agent!r}")
    layers = inspection.list_layers(source) if isinstance(source, inspection.PettingZooEnv) else []
    factory = factories.make_factory(source, layers, env_args, _ADAPTER_ARGS)
    arguments = {"factory": factory, "show_agent": show_agent}
    return HostEnv.from_factory(DeferredCall(_build_adapter, arguments), mask_from)


def _get_specs() -> dict[str, Any]:
    """Return the registered specs by module name. A parallel spec replaces the AEC spec."""
    specs = pettingzoo.aec_registry | pettingzoo.parallel_registry
    return {_to_module_name(spec.id): spec for spec in specs.values()}


def _to_module_name(env_id: str) -> str:
    """Return the module name for `env_id`, such as "rps_v2" for "classic/rps-v2"."""
    family, _, suffix = env_id.rpartition("/")
    name = suffix if family in ("atari", "butterfly", "classic", "sisl") else env_id
    stem, separator, version = name.rpartition("-v")
    return f"{stem}_v{version}" if separator and version.isdigit() else name


def list_names() -> list[str]:
    """Return the names of the environments in PettingZoo's registries."""
    return sorted(_get_specs())


def _make_registered(name: str, **env_args: object) -> inspection.PettingZooEnv:
    return _get_specs()[name].make(**env_args)


def make(name: str, /, **env_args: Any) -> HostEnv:
    """Return the registered environment `name`, such as "tictactoe_v3"."""
    if (spec := _get_specs().get(_to_module_name(name))) is None:
        raise make_name_error("PettingZoo environment", name, sorted(_get_specs()))
    try:
        if isinstance(spec.entry_point, str):
            module = importlib.import_module(spec.entry_point.partition(":")[0])
            if hasattr(module, "raw_env"):  # the entry point forwards its arguments to this class
                check_arguments(module.raw_env, env_args, _ADAPTER_ARGS, complete=False)
        return adapt(_make_registered, name=_to_module_name(name), **env_args)
    except ImportError as error:
        hint = f": pip install 'pettingzoo[{spec.namespace}]'" if spec.namespace else ""
        raise ValueError(f"{name} cannot be built ({error}){hint}") from None
