"""Chooses the batch size of a new run on an accelerator, which a CPU preset underutilizes."""

import math
from typing import Any

import jax

from rlx.env import Env
from rlx.ppo import Settings
from rlx.ppo.batch_shape import AUTO, BATCH_SETTINGS, choose_batch_shape
from rlx.runs.config.schema import Config

_TARGET_NUM_ENVS = 4096
_TARGET_BATCH_SIZE = 2**18
_MAX_TOTAL_ENVS = 2**15  # over all trials, which share the device
_MAX_OBSERVATION_GIB = 1.0  # of one rollout, in float32
_MEMORY_PER_OBSERVATION = 16  # an upper estimate of peak memory / observation memory
_MIN_UPDATE_COUNT = 500  # of a run with an explicit total_steps
_MIN_IMITATION_UPDATE_COUNT = 40  # of a run with an explicit imitation_steps


def choose_accelerator_settings(env: Env, explicit: Config) -> dict[str, Any]:
    """Return the entries that replace those of `env.preset` on an accelerator.

    That is `env.accelerator_preset` if it suits the options. Otherwise `num_envs` and
    `total_steps` are multiplied by one factor: the run keeps its number of gradient steps, and
    each gradient is less noisy.

    Args:
        env: The environment.
        explicit: The options from the user's flags and config file, without preset or defaults.
    """
    explicit_values = {k: (x,) for k, x in explicit.settings.items() if x != AUTO} | explicit.sweep
    if env.on_host or "num_envs" in explicit_values:
        return {}
    sizes = "num_envs", "rollout_length", "total_steps"
    preset = {x: env.preset.get(x, getattr(Settings, x)) for x in (*BATCH_SETTINGS, "total_steps")}
    is_automatic = preset["num_envs"] == AUTO
    preset |= choose_batch_shape(preset, is_recurrent=False)
    step_limit = min(explicit_values.get("total_steps", [math.inf]))
    imitation_steps = explicit.imitation_steps or math.inf
    max_batch_size = imitation_steps / _MIN_IMITATION_UPDATE_COUNT

    if (declared := _get_declared_preset(env)) and "rollout_length" not in explicit_values:
        num_envs, length, total_steps = ((preset | declared)[name] for name in sizes)
        max_num_envs = min(_get_max_num_envs(env, explicit, length), max_batch_size / length)
        if total_steps <= step_limit and num_envs <= max_num_envs:
            return declared

    num_envs = preset["num_envs"]
    length = max(*explicit_values.get("rollout_length", [preset["rollout_length"]]), 1)
    max_factor = min(
        min(_TARGET_NUM_ENVS, _get_max_num_envs(env, explicit, length)) / num_envs,
        min(_TARGET_BATCH_SIZE, max_batch_size) / (num_envs * length),
        step_limit / max(preset["total_steps"], _MIN_UPDATE_COUNT * num_envs * length),
    )
    factor = 2 ** int(math.log2(max(max_factor, 1)))
    if factor == 1 and is_automatic:  # a short run needs a smaller batch than the preset's
        return {}
    return {"num_envs": factor * num_envs, "total_steps": factor * preset["total_steps"]}


def _get_declared_preset(env: Env) -> dict[str, Any]:
    """Return `env.accelerator_preset`, unless it was tuned for the preset of a base class."""
    names = {"preset", "accelerator_preset"}
    members = next(vars(cls) for cls in type(env).__mro__ if names & vars(cls).keys())
    return env.accelerator_preset if "accelerator_preset" in members else {}


def _get_max_num_envs(env: Env, explicit: Config, rollout_length: int) -> float:
    """Return the limit on `num_envs` from the number of trials and the size of a rollout."""
    obs = jax.eval_shape(lambda: env.reset(jax.random.key(0))[1].obs)
    bytes_per_env = 4 * rollout_length * max(sum(leaf.size for leaf in jax.tree.leaves(obs)), 1)
    gib = min(_MAX_OBSERVATION_GIB, (explicit.memory_limit or math.inf) / _MEMORY_PER_OBSERVATION)
    return min(_MAX_TOTAL_ENVS / explicit.num_trials, gib * 2**30 / bytes_per_env)
