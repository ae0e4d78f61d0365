"""Builds environments by name. JAX is imported only when an environment is built."""

from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from rlx.adapters import SUITES, adapt, import_adapter
from rlx.errors import find_user_frame, make_name_error, replace_none_with_string
from rlx.registry.factories import is_environment_source
from rlx.registry.imports import load_object

if TYPE_CHECKING:
    from rlx.env import Env

ENTRY_POINT_GROUP = "rlx.envs"


def list_names() -> list[str]:
    """Return the environments that installed packages register, excluding those of suites."""
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def make(name: str, /, **env_args: Any) -> "Env":
    """Build an environment by name.

    Args:
        name: A name from `rlx list`, a suite's environment (`gymnax:CartPole-v1`, `pgx:2048`,
            `jumanji:Snake-v1`, `gymnasium:Taxi-v4`, `pettingzoo:tictactoe_v3`), or an import path
            (`my_module:MyEnv`, `my_env.py:MyEnv`). The path may refer to an environment class or
            instance, of rlx or of any suite, or to a function whose annotation or source code shows
            that it returns one. No other object is called, because names also come from
            untrusted run directories.
        **env_args: The arguments of the environment.

    Returns:
        An `rlx.Env`.

    >>> make("gymnax:CartPole-v1", gravity=1.6).params.gravity
    1.6
    """
    try:
        env = _build_env(name, env_args)
    except (TypeError, LookupError, AssertionError, ArithmeticError, AttributeError) as error:
        if not env_args or find_user_frame(error):
            raise
        # A library that does not validate its arguments may raise any of these types.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise ValueError(f"{name} cannot be built from {env_args}: {cause}") from error
    # This is not a field, so the pytree excludes it and a modified copy does not inherit it.
    object.__setattr__(env, "_make_arguments", (name, env_args))
    return env


def get_make_arguments(env: object) -> tuple[str, dict[str, Any]] | None:
    """Return the name and the arguments from which `make` built `env`, or None if it did not."""
    return getattr(env, "_make_arguments", None)


def _build_env(name: str, env_args: dict[str, Any]) -> "Env":
    prefix, colon, suite_name = name.partition(":")
    if colon and prefix in SUITES:
        return import_adapter(prefix).make(suite_name, **env_args)
    if colon:
        if not is_environment_source(source := load_object(name)):
            raise ValueError(
                f"{name} is not an environment class or instance, or a function known to return "
                "one: if it returns one, define it with def, and annotate it with `-> rlx.Env`, "
                "`-> gymnasium.Env` or `-> pettingzoo.AECEnv`"
            )
    elif name in list_names():
        source = entry_points(group=ENTRY_POINT_GROUP)[name].load()
    elif name.endswith(".py"):
        raise ValueError(f"{name} is a file: name the class too, as in {name}:MyEnv")
    else:
        hint = f"or {', '.join(f'{suite}:NAME' for suite in SUITES)}, my_env.py:MyEnv"
        raise make_name_error("environment", name, list_names(), hint)
    env = adapt(
        source, **replace_none_with_string(source if callable(source) else type(source), env_args)
    )
    if colon and not name.startswith("rlx_envs."):
        from rlx.registry.caches import initialize_caches  # it imports JAX

        initialize_caches(name, env)
    return env
