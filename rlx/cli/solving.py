"""The `solve` command."""

import math
import signal
import sys
import time
from dataclasses import dataclass
from json import dumps
from pathlib import Path
from typing import Any

import jax

import rlx
from rlx.backend.cpu.cores import count_usable_cores, request_cpu_devices
from rlx.cli import EXIT_FAILURE
from rlx.cli.arguments import StartTime
from rlx.cli.selection import PolicySelection
from rlx.errors import MAX_SEED, require_integer
from rlx.runs.config.instances import enable_strict_instance, make_instance_envs
from rlx.runs.storage.outputs import resolve_output_path, stage_outputs
from rlx.solving.solver import Solution
from rlx.solving.strategies import Method

_OUTPUT_SECONDS = 0.3  # reserved for the result files and the exit


def solve_instances(
    policy: PolicySelection,
    instance: tuple[Path, ...] = (),
    seconds: float = 10.0,
    out: Path | None = None,
    method: Method = "auto",
    seed: int = 0,
    max_steps: int = 100_000,
    json: bool = False,
    start_time: StartTime = 0.0,
) -> int:
    """Search for the best feasible plan within a time limit. Exit with 1 if none is found.

    Args:
        instance: Instance files, directories of them, or .npz files of arrays. By default, the
            run's own environment is solved.
        seconds: The time limit for each instance. For the first, it includes the start-up.
        out: The path prefix of the result files. With several instances, a directory for them.
        method: The search strategy.
        seed: The seed of the search, and of the instance if the environment generates it.
        max_steps: An episode with more steps is an error.
        json: Print one JSON object on one line for each instance.
    """
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a finite number above 0, not {seconds}")
    request_cpu_devices(count_usable_cores())
    key = jax.random.key(require_integer("seed", seed, 0, MAX_SEED))
    run, index = policy.load_best_trial(quiet=json)
    trial, env_args = run.lanes[index], enable_strict_instance(run.config, run.env_args)
    named_envs = [(run.config.env, trial.ppo.env)]
    if instance:
        named_envs = make_instance_envs(run.config, trial.point, instance, env_args)
    is_batch = len(named_envs) > 1 or any(path.is_dir() for path in instance)
    prefixes = _choose_prefixes(out, [name for name, _ in named_envs], is_batch)
    agent, status = run.policy(index, policy.checkpoint), 0
    for (name, env), prefix in zip(named_envs, prefixes, strict=True):
        env, deadline = _pad_if_supported(env, agent), start_time + seconds - _OUTPUT_SECONDS
        reporter = _Reporter(name, env, prefix, start_time)
        solution = rlx.solve(
            env,
            agent,
            key,
            max(deadline - time.monotonic(), 0),
            method=method,
            callback=reporter.report_progress,
            max_steps=max_steps,
        )
        reporter.report_result(solution, json)
        if solution.interrupted:
            return 128 + signal.SIGINT
        status, start_time = status if solution.feasible else EXIT_FAILURE, time.monotonic()
    return status


def _pad_if_supported(env: rlx.Env, policy: rlx.Policy) -> rlx.Env:
    """Return `env.pad_instance()`, unless the parameters of `policy` depend on the size."""

    def apply_policy(env: rlx.Env) -> object:
        obs = env.reset(jax.random.key(0))[1].obs
        return policy.bind_env(env, obs).forward(obs, policy.initial_memory())

    if (padded := env.pad_instance()) is not env:
        try:
            jax.eval_shape(apply_policy, padded)
        except ValueError:
            return env
    return padded


@dataclass
class _Reporter:
    """Prints and writes the solutions for one instance."""

    name: str
    env: rlx.Env
    prefix: Path | None
    start_time: float
    has_written: bool = False

    def report_progress(self, solution: Solution) -> None:
        if not self.has_written:  # so that a write error comes before the search
            self._write_files(solution)
        result = f"return {solution.total_reward:.7g}" if solution.feasible else "infeasible"
        print(
            f"{time.monotonic() - self.start_time:6.1f} s  {self.name}: {result}", file=sys.stderr
        )

    def report_result(self, solution: Solution, as_json: bool) -> None:
        try:
            files = self._write_files(solution)
        except OSError:
            print(dumps(_describe_plan(solution)))  # otherwise the plan would be lost
            raise
        seconds = time.monotonic() - self.start_time
        if as_json:
            details = {"plans": solution.plan_count, "seconds": seconds, "files": files}
            print(dumps({"instance": self.name} | details | _describe_plan(solution)), flush=True)
            return
        print(
            f"{self.name}: return {solution.total_reward:.7g}, "
            f"{'feasible' if solution.feasible else 'INFEASIBLE'}, "
            f"the best of {solution.plan_count:,} plans in {seconds:.1f} s"
        )
        print(f"Wrote {', '.join(files)}" if files else "Pass --out or --json to get the plan")

    def _write_files(self, solution: Solution) -> list[str]:
        """Write the environment's result files, and the actions as PREFIX.plan.json."""
        if self.prefix is None:
            return []
        with stage_outputs(self.prefix, "solve") as staged:
            plan_file = Path(f"{staged}.plan.json")
            plan_file.write_text(dumps(_describe_plan(solution)), encoding="utf-8")
            paths = [*self.env.write_result(solution.final_state, staged), plan_file]
        self.has_written = True
        return [str(self.prefix.parent / Path(x).relative_to(staged.parent)) for x in paths]


def _choose_prefixes(out: Path | None, names: list[str], is_batch: bool) -> list[Path | None]:
    """Return the path prefix of each instance's result files, or None without `out`."""
    if out is None:
        return [None] * len(names)
    if not is_batch:
        return [resolve_output_path(out)]
    # An entry of a .npz file is named "FILE.npz INDEX".
    stems = [Path(name.replace(".npz ", "-")).stem for name in names]
    if len(set(stems)) < len(stems):
        repeated = max(stems, key=stems.count)
        raise ValueError(f"several instances are named {repeated}, so their results would collide")
    return [resolve_output_path(out / stem) for stem in stems]


def _describe_plan(solution: Solution) -> dict[str, Any]:
    actions = jax.tree.map(lambda x: x.tolist(), solution.actions)
    return {
        "total_reward": solution.total_reward,
        "feasible": solution.feasible,
        "actions": actions,
    }
