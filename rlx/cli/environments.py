"""The commands for environments: `list`, `check` and `audit`."""

from pathlib import Path
from statistics import fmean
from typing import Any

from tyro.conf import Positional

import rlx
from rlx import registry
from rlx.adapters import SUITES, suite_names
from rlx.cli import EXIT_FAILURE
from rlx.cli.arguments import KeyValuePairs, parse_pairs
from rlx.errors import MAX_SEED, make_name_error, require_integer


def list_environments(suite: Positional[str | None] = None) -> None:
    """List the environments that `rlx train` accepts.

    Args:
        suite: List those of a suite instead: gymnax, pgx, jumanji, gymnasium or pettingzoo.
    """
    if suite is None:
        patterns = ", ".join(f"{name}:NAME" for name in SUITES)
        print(*registry.list_names(), sep="\n")
        print(
            f"\nAlso {patterns} (`rlx list gymnax` lists them),\n"
            "and your own, as my_env.py:MyEnv or my_module:MyEnv."
        )
    elif suite in SUITES:
        print(*suite_names(suite), sep="\n")
    else:
        raise make_name_error("suite", suite, SUITES)


def check_environment(
    env: Positional[str],
    env_arg: KeyValuePairs = (),
    potential: str | None = None,
    seed: int = 0,
    episodes: int = 64,
    max_steps: int = 10_000,
) -> int:
    """Run an environment with random legal actions, and report each error with its seed and step.

    Args:
        env: A name from `rlx list`, or your own as my_env.py:MyEnv.
        env_arg: An argument of the environment.
        potential: A potential of the environment, or my_file.py:function. By default, all of the
            environment's potentials are checked.
        seed: The seed of the first episode. It increases by 1 for each further episode.
        episodes: The number of episodes.
        max_steps: An episode with more steps is reported as non-terminating.
    """
    require_integer("max_steps", max_steps, 1)
    instance = registry.make(env, **parse_pairs(env_arg))
    function = registry.load_object(potential) if potential and ":" in potential else potential
    try:
        report = rlx.check(instance, function, seed=seed, episodes=episodes, max_steps=max_steps)
    except rlx.CheckError as error:
        report = error.report
    for severity, findings in (("error", report.errors), ("warning", report.warnings)):
        for finding in findings:
            print(f"{severity}: {finding}".replace("error: error", "error", 1))
    if report.errors:
        return EXIT_FAILURE
    print(
        f"{env}: no errors in {len(report.lengths)} episodes of random legal play "
        f"(mean length {fmean(report.lengths):.4g}, mean return {fmean(report.returns):.4g})"
    )
    source = instance.mask_source
    print(
        f"The mask comes from {source}." if source else "There is no mask: every action is legal."
    )
    if report.feasible_rate is not None:
        count = round(report.feasible_rate * episodes)
        print(f"There are hard constraints: {count} of {episodes} episodes were feasible.")
    if report.advice:
        print(report.advice)
    return 0


def audit_bonus(
    env: Positional[str],
    bonus: str,
    env_arg: KeyValuePairs = (),
    gamma: float | None = None,
    sampled: bool = False,
    steps: int = 256,
    seed: int = 0,
    out: Path | None = None,
) -> int:
    """Test whether a reward bonus is potential-based, and exit with status 1 if it is not.

    The audit is exact if the environment exposes its MDP, as the grid worlds do. Otherwise it
    samples trajectories, which can find a counterexample but cannot prove that none exists.

    Args:
        env: The name of the environment.
        bonus: my_module:function or my_file.py:function, a JAX function of (state, action,
            next_state).
        env_arg: An argument of the environment.
        gamma: The discount factor. By default, that of the preset.
        sampled: Sample trajectories even if an exact audit is possible.
        steps: The length of each of the 512 sampled trajectories.
        seed: The seed of the sampled trajectories.
        out: A .npy file for the potential that the exact audit fits, indexed by state.
    """
    require_integer("seed", seed, 0, MAX_SEED)
    require_integer("steps", steps, 1)
    import jax
    import numpy as np

    from rlx.audit.exact import audit_finite_env
    from rlx.audit.sampled import audit_env
    from rlx.runs.storage.outputs import resolve_output_path, stage_outputs

    path = out and resolve_output_path(out, ".npy")
    instance: Any = rlx.make(env, **parse_pairs(env_arg))
    bonus_function = registry.load_object(bonus)
    exact = None if sampled else audit_finite_env(instance, bonus_function, gamma)
    if exact is None:
        if out:
            raise ValueError("--out needs the exact audit: a sampled audit fits no potential")
        result = audit_env(instance, bonus_function, jax.random.key(seed), gamma=gamma, steps=steps)
        print(result)
        return EXIT_FAILURE if result.fault else 0

    fields = jax.tree.leaves_with_path(jax.device_get(instance.states()))

    def format_state(index: int) -> str:
        pairs = (f"{jax.tree_util.keystr(k).lstrip('.')}={x[index].tolist()}" for k, x in fields)
        return f"({', '.join(pairs)})"

    print(
        f"{exact.explain(format_state)}\nThis audit is exact: it covers every possible transition."
    )
    if path:
        command = f"audit {env} --bonus {bonus}"
        with stage_outputs(path, command) as staged_path, staged_path.open("wb") as file:
            np.save(file, exact.potential)
        print(f"Wrote the potential to {out}.")
    return 0 if exact.is_potential else EXIT_FAILURE
