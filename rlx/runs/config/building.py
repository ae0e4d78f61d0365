"""Builds a trainer from a config."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from flax import linen

from rlx.adapters import in_workers
from rlx.env import Env, Potential
from rlx.errors import check_arguments, make_name_error, replace_none_with_string
from rlx.networks.nnx import from_nnx, get_nnx_constructor, is_nnx_class
from rlx.ppo import PPO
from rlx.ppo.optimizers import FactorySpec
from rlx.registry import load_object, make
from rlx.runs.config.extensions import build_extensions
from rlx.runs.config.import_paths import NETWORKS, PRESET, UNNAMED
from rlx.runs.config.schema import Config
from rlx.types import State


def build_trainer(config: Config) -> PPO:
    """Return the trainer that `config` describes, ignoring its sweep and its opponents."""
    if UNNAMED in (config.env, config.network):
        raise ValueError(
            f'the env or network of this run is "{UNNAMED}", so only Python can open it: '
            "build the trainer again, and pass it to rlx.runs.restore"
        )
    schedule = None if config.schedule == UNNAMED else config.schedule
    if config.schedule_args and schedule is None:
        raise ValueError(f"schedule_args {config.schedule_args} need a schedule")
    env = make(config.env, **config.env_args)
    return PPO(
        in_workers(env, config.workers) if config.workers else env,
        network=build_network(config, env),
        potential=_load_potential(config.potential, env),
        optimizer=FactorySpec(load_optimizer(config.optimizer), (*config.optimizer_args.items(),)),
        schedule=None
        if schedule is None
        else FactorySpec(schedule, (*config.schedule_args.items(),)),
        extensions=build_extensions(config.extensions, config.extension_args),
        cost_limits=config.cost_limits,
        checks_optimizer=False,
        **config.settings,
    )


def load_optimizer(name: str) -> str | Callable[..., Any]:
    """Return the factory that the import path `name` refers to. Return any other name as it is."""
    if ":" not in name:
        return "adam" if name == UNNAMED else name
    factory = load_object(name)
    # `name` may come from an untrusted config, so accept only optimizer factories.
    if "GradientTransformation" not in str(getattr(factory, "__annotations__", {}).get("return")):
        raise ValueError(
            f"the optimizer {name} needs the return annotation `-> optax.GradientTransformation`"
        )
    return factory


def build_network(config: Config, env: Env) -> linen.Module:
    """Return the network that `config.network` and `config.network_args` describe."""
    if config.network == PRESET and "network" in env.preset:
        check_arguments(type(env.preset["network"]), config.network_args, complete=False)
        return env.preset["network"].clone(**config.network_args)
    if ":" not in config.network and config.network not in NETWORKS:
        raise make_name_error("network", config.network, NETWORKS, "or my_module:Class")
    loaded = NETWORKS.get(config.network) or load_object(config.network)
    # The name may come from an untrusted config, so instantiate only flax modules.
    is_linen = isinstance(loaded, type) and issubclass(loaded, linen.Module)
    if not (is_linen or is_nnx_class(loaded)):
        raise ValueError(f"{config.network} is not a subclass of flax's linen.Module or nnx.Module")
    constructor = loaded if is_linen else get_nnx_constructor(loaded)
    check_arguments(constructor, config.network_args)
    parameters = inspect.signature(constructor).parameters.values()
    tuple_names = {x.name for x in parameters if isinstance(x.default, tuple)}
    arguments: dict[str, Any] = {
        name: (value,) if name in tuple_names and isinstance(value, int | float) else value
        for name, value in replace_none_with_string(constructor, config.network_args).items()
    }
    return loaded(**arguments) if is_linen else from_nnx(loaded, **arguments)


def _compute_unknown_potential(state: State) -> Any:
    return math.nan  # acting needs no potential, and a value without it must not look valid


def _load_potential(name: str | None, env: Env) -> Potential | str | None:
    if name == PRESET and "potential" in env.preset:
        return env.preset["potential"]
    if name is None or ":" not in name:
        return _compute_unknown_potential if name == UNNAMED else name
    if not callable(potential := load_object(name)):
        raise ValueError(f"the potential {name} must be a function, not {type(potential).__name__}")
    return potential
