"""What a run takes from other runs and agents: its warm start and its opponents."""

import hashlib
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rlx.env import Env
from rlx.multiplayer.opponents import PAST, SELF
from rlx.policy.agents import AgentLike
from rlx.policy.policy import Policy
from rlx.runs.agents import find_run_reference, load_agent, require_same_game
from rlx.runs.config.import_paths import parse_run_reference
from rlx.runs.config.schema import Config, ConfigLayer
from rlx.runs.config.trials import TrialGroup, apply_sweep_point
from rlx.runs.run import load
from rlx.runs.storage.arrays import WARM_START_PREFIXES, Arrays, flatten_state, get_state_shapes
from rlx.trees import unwrap_key

SOURCES_TABLE = "sources"
"""The table in a config's `made_with` that holds `SourceLoader.records`."""
# These settings determine how a policy's parameters are interpreted.
_INHERITED_SETTINGS = (
    "normalize_obs",
    "normalize_integers",
    "scale_actions",
    "condition_heads",
    "center_values",
)

logger = logging.getLogger("rlx")


class SourceLoader:
    """Loads the policies of other runs, each once, and detects whether they have changed.

    Attributes:
        records: The `checkpoint` and `sha256` of each loaded policy, by its name in the config.
    """

    def __init__(self, expected_records: object) -> None:
        if not isinstance(expected_records, dict) or not all(
            isinstance(record, dict) and record.keys() >= {"checkpoint", "sha256"}
            for record in expected_records.values()
        ):
            raise ValueError(
                f"each entry of [made_with.{SOURCES_TABLE}] needs checkpoint and sha256"
            )
        self.records: dict[str, dict[str, Any]] = {}
        self._expected_records = expected_records
        self._policies: dict[str, Policy] = {}

    def load_policy(self, key: str, name: str) -> Policy:
        """Return the policy of `name`, which is `DIR` or `DIR@STEPS` in the config's `key`.

        If it differs from the expected one, raise ValueError, or for an opponent log a warning.
        """
        directory, steps = parse_run_reference(name) or (name, None)
        if name not in self._policies:
            run = load(directory)
            self._policies[name] = policy = run.policy(index := run.best(), steps)
            steps = run.get_default_checkpoint(index) if steps is None else steps
            self.records[name] = {"checkpoint": steps, "sha256": _hash_policy(policy)}
        record = self.records[name]
        expected = self._expected_records.get(name, record)
        if expected["sha256"] != record["sha256"]:
            message = (
                f"the policy of {name} ({key}) has changed: this config was written with its "
                f"checkpoint {expected['checkpoint']}, and it now gives {record['checkpoint']}"
            )
            if key != "opponents":
                raise ValueError(f"{message}; choose a checkpoint with {key} = {directory}@STEPS")
            logger.warning("%s", message)
        return self._policies[name]

    def load_agent(self, key: str, env: Env, name: str) -> AgentLike:
        """Return the agent `name` of the config's `key`, through `load_policy` if it is a run."""
        return (
            self.load_policy(key, name) if find_run_reference(env, name) else load_agent(env, name)
        )

    def load_warm_start(self, config: Config, env: Env) -> tuple[Any, Any]:
        """Return the policy of `config.init_from` and the teacher of `config.imitate`, or None."""
        return (
            self.load_policy("init_from", config.init_from) if config.init_from else None,
            self.load_agent("imitate", env, config.imitate) if config.imitate else None,
        )


def read_source_records(
    file_layer: Mapping[str, Any], overridden_keys: Collection[str]
) -> dict[str, Any]:
    """Return the source records in the config file `file_layer`, except for `overridden_keys`."""
    made_with, records = file_layer.get("made_with"), {}
    if not isinstance(made_with, dict):
        return {}
    for key in {"init_from", "imitate", "opponents"}.difference(overridden_keys):
        names = file_layer.get(key, [])
        for name in map(str, names if isinstance(names, list) else [names]):
            if name in made_with.get(SOURCES_TABLE, {}):
                records[name] = made_with[SOURCES_TABLE][name]
            elif SOURCES_TABLE not in made_with and parse_run_reference(name) == (name, None):
                logger.warning(
                    "the config does not record which policy %s (%s) had, so this run uses its "
                    "current one",
                    name,
                    key,
                )
    return records


def attach_opponents(
    config: Config, groups: list[TrialGroup], sources: SourceLoader | None = None
) -> list[TrialGroup]:
    """Return `groups` with the opponents of `config`, which only training needs to load."""
    sources = sources or SourceLoader({})
    env, opponents = groups[0][0].ppo.env, {}
    for index, source in enumerate(config.opponents):
        if source in config.opponents[:index]:
            raise ValueError(f"the opponent {source} is named twice: use opponent_weights")
        is_learner = source in (SELF, PAST)
        if reference := None if is_learner else find_run_reference(env, source):
            require_same_game(load(reference[0]), config.env)
        name = Path(source).name.rpartition(":")[2]
        if name in opponents or (reference and name in (SELF, PAST)):
            name = f"{name}-{index + 1}"
        opponents[name] = source if is_learner else sources.load_agent("opponents", env, source)
    changes = {"opponents": opponents, "opponent_weights": config.opponent_weights}
    return [[x._replace(ppo=x.ppo.replace(**changes)) for x in group] for group in groups]


def _hash_policy(policy: Policy) -> str:
    arrays = jax.tree.leaves((policy.params, policy.obs_moments))
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()


def read_inherited_config(init_from: str | os.PathLike[str] | None) -> ConfigLayer:
    """Return the network and settings of the run `init_from`, as defaults for a new run."""
    if init_from is None or init_from in ("None", "none"):
        return {}
    run = load((parse_run_reference(os.fspath(init_from)) or [init_from])[0])
    trial = run.lanes[run.best()]
    config = apply_sweep_point(run.config, trial.point)
    settings = {name: getattr(trial.ppo, name) for name in _INHERITED_SETTINGS}
    return {"network": config.network, "network_args": config.network_args, **settings}


def compute_warm_start_arrays(config: Config, group: TrialGroup, sources: SourceLoader) -> Arrays:
    """Return the arrays [trials, ...] that a warm start replaces in the initial state, if any."""
    if not (config.init_from or config.imitate):
        return {}
    initial_policy, teacher = sources.load_warm_start(config, group[0].ppo.env)
    trial_arrays = []
    for trial in group:
        policy = initial_policy
        if teacher:
            key = jax.random.key(np.uint32(trial.seed))
            policy = trial.ppo.imitate(key, teacher, config.imitation_steps, initial_policy)
        arrays = flatten_state(trial.ppo.apply_warm_start(get_state_shapes(trial.ppo), policy))
        trial_arrays.append(
            {k: unwrap_key(x) for k, x in arrays.items() if k.startswith(WARM_START_PREFIXES)}
        )
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trial_arrays)
