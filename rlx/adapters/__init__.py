"""Adapters between rlx and other environment suites. A suite is imported on first use."""

import importlib
import importlib.util
import sys
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from rlx.errors import check_arguments, require_integer

if TYPE_CHECKING:  # the command line imports this module before it needs JAX
    from rlx.env import Env

__all__ = ["SUITES", "adapt", "in_workers", "is_environment", "suite_names", "to_gymnax"]

SUITES = ("gymnax", "pgx", "jumanji", "gymnasium", "pettingzoo")

_BASE_CLASSES = (
    ("rlx", "rlx.env", "Env"),
    ("gymnax", "gymnax.environments.environment", "Environment"),
    ("gymnax", "gymnax.wrappers.purerl", "GymnaxWrapper"),
    ("gymnax", "gymnax.wrappers.compat", "LegacyStepAPIWrapper"),
    ("pgx", "pgx.core", "Env"),
    ("jumanji", "jumanji.env", "Environment"),
    ("gymnasium", "gymnasium.core", "Env"),
    ("pettingzoo", "pettingzoo.utils.env", "AECEnv"),
    ("pettingzoo", "pettingzoo.utils.env", "ParallelEnv"),
)
_HOST_SUITES = ("gymnasium", "pettingzoo")
_HOST_ARGUMENTS = {"mask_from", "show_agent"}


def import_adapter(suite: str) -> ModuleType:
    """Return the adapter module of `suite`, which defines `list_names`, `make` and `adapt`."""
    if importlib.util.find_spec(suite) is None:
        raise ValueError(f"{suite} is not installed: pip install 'rlx[{suite}]'")
    import jax

    # Suites create arrays on import, which must not become tracers of the caller's trace.
    with jax.ensure_compile_time_eval():
        return importlib.import_module(f"{__name__}.{suite}")


def suite_names(suite: str) -> list[str]:
    """List the environments of a suite.

    Args:
        suite: One of `SUITES`.

    Returns:
        The names that `rlx.make` accepts, such as "gymnax:CartPole-v1".
    """
    return [f"{suite}:{name}" for name in import_adapter(suite).list_names()]


def _find_suite(source: object) -> str | None:
    """Return the suite of the environment class or instance `source`, "rlx", or None."""
    cls = source if isinstance(source, type) else type(source)
    for suite, module, base in _BASE_CLASSES:
        # A class cannot inherit from a module that was never imported.
        if module in sys.modules and issubclass(cls, getattr(sys.modules[module], base)):
            return suite
    return None


def is_environment(source: object) -> bool:
    """Return whether `source` is an environment class or instance, of rlx or of one of `SUITES`."""
    return _find_suite(source) is not None


def adapt(source: Any, /, **env_args: Any) -> "Env":
    """Convert an environment of any supported suite to an `rlx.Env`.

    Args:
        source: An environment class, an instance, or a factory function that returns one.
        **env_args: Arguments of the constructor or the factory. For an instance, they replace its
            parameters.

    Returns:
        The adapted environment.
    """
    suite = _find_suite(source)
    if suite in SUITES:
        return import_adapter(suite).adapt(source, **env_args)
    if suite and not isinstance(source, type):
        check_arguments(type(source), env_args, complete=False)
        return source.replace(**env_args)
    if not callable(source):
        raise _make_type_error(source)
    host_args = {name: env_args.pop(name) for name in env_args.keys() & _HOST_ARGUMENTS}
    check_arguments(source, env_args)
    build_env, pool = partial(source, **env_args), sys.modules.get("rlx.adapters.host.pool")
    env = pool.retry_after_eviction(build_env) if pool else build_env()
    if (suite := _find_suite(env)) is None:
        raise _make_type_error(env)
    if suite in _HOST_SUITES:  # the adapter needs many instances, so it gets the factory
        from rlx.adapters.host.api import close_env

        close_env(env)
        return import_adapter(suite).adapt(source, **env_args, **host_args)
    return env if suite == "rlx" and not host_args else adapt(env, **host_args)


def _make_type_error(source: object) -> ValueError:
    has_gym_methods = hasattr(source, "reset") and hasattr(source, "step")
    bases = "gymnasium.Env, or PettingZoo's AECEnv or ParallelEnv"
    hint = f": a Python environment must subclass {bases}, and follow its API" * has_gym_methods
    return ValueError(f"expected an environment, but got {type(source).__name__}{hint}")


def in_workers(env: "Env", workers: int) -> "Env":
    """Distribute the instances of a host environment over worker processes.

    Args:
        env: An adapted Gymnasium or PettingZoo environment.
        workers: The number of processes, from 1 to 1,024.

    Returns:
        A copy of `env` whose training instances are stepped in the workers.
    """
    if (replace_workers := getattr(env, "replace_workers", None)) is None:
        raise ValueError(
            f"workers={workers} requires an environment written in Python, "
            f"but {type(env).__name__} is written in JAX"
        )
    return replace_workers(require_integer("workers", workers, 1, 1024))


def to_gymnax(env: "Env") -> tuple[Any, Any]:
    """Convert an rlx environment to gymnax's interface.

    Args:
        env: A single-player JAX environment whose actions are not an `Each`, `Dict` or `Tuple`.

    Returns:
        The gymnax environment and its parameters, like the result of `gymnax.make`.
    """
    from rlx.adapters.gymnax.export import AsGymnax

    converted = AsGymnax(env)
    return converted, converted.default_params
