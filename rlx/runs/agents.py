"""Loading an agent from its name on the command line or in a config."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from rlx.env import Env
from rlx.policy.agents import AgentLike, make_agent
from rlx.registry import load_object
from rlx.runs.config.import_paths import parse_run_reference
from rlx.runs.run import Run, load

AgentSource: TypeAlias = AgentLike | os.PathLike[str]
"""An agent, a run, or a string: a named agent, `DIR`, `DIR@STEPS` or `my_file.py:function`."""


def find_run_reference(
    env: Env | None, source: AgentSource | None
) -> tuple[str | os.PathLike[str], int | None] | None:
    """Return the run directory and checkpoint step count that `source` refers to, or None.

    The named agents of `env` take precedence over directories.
    """
    if isinstance(source, os.PathLike):
        return source, None
    if not isinstance(source, str) or source in ("random", *(env.named_players if env else ())):
        return None
    return parse_run_reference(source)


def load_agent(
    env: Env, source: AgentSource, env_args: Mapping[str, Any] | None = None
) -> AgentLike:
    """Convert `source` to an agent that `rlx.evaluate` accepts.

    The name of a named agent is returned unchanged, because each instance defines its own.
    """
    if reference := find_run_reference(env, source):
        return load(reference[0], **env_args or {}).policy(checkpoint=reference[1])
    agent: Any = load_object(source) if isinstance(source, str) and ":" in source else source
    make_agent(env, agent)  # raises for an invalid agent, before any episode runs
    return agent


def label_agents(
    sources: AgentSource | Iterable[AgentSource] | Mapping[str, AgentSource],
) -> list[tuple[str, AgentSource]]:
    """Return (label, source) pairs for one source, a list of them or a dictionary by label."""
    if isinstance(sources, Mapping):
        return list(sources.items())
    is_single = isinstance(sources, str | os.PathLike) or callable(sources)
    items: Any = [sources] if is_single else sources
    return [
        (os.fspath(x), x)
        if isinstance(x, str | os.PathLike)
        else (getattr(x, "__name__", "baseline"), x)
        for x in items
    ]


def require_same_game(run: Run, env_name: str) -> None:
    """Raise ValueError unless `run` was trained on the environment `env_name`."""
    if run.config.env.rpartition(":")[2] != env_name.rpartition(":")[2]:
        raise ValueError(f"the opponent {run.path} plays {run.config.env}, expected {env_name}")
