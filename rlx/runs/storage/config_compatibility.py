"""Decides whether an edited config is compatible with the checkpoints of its run."""

import json
import logging
from collections.abc import Collection
from pathlib import Path

from rlx.ppo.settings import EditPolicy
from rlx.runs.config.extensions import (
    list_extension_fields,
    load_extension_classes,
    match_field_names,
)
from rlx.runs.config.schema import FIELDS, Config
from rlx.runs.config.unused_settings import require_effect
from rlx.runs.storage.manifest import (
    Manifest,
    compute_file_digests,
    find_changed_files,
    flatten_config,
    locate_source,
)
from rlx.runs.storage.migration.configs import upgrade_manifest_config

logger = logging.getLogger("rlx")


def check_config_edits(
    file: Path, config: Config, manifest: Manifest, overridden: Collection[str], resuming: bool
) -> None:
    """Raise ValueError for an edit that the checkpoints contradict, and warn of accepted edits.

    Args:
        file: The path of config.toml, for messages.
        config: Its current contents.
        manifest: What the run was trained with.
        overridden: The environment arguments that the caller replaces, which are not compared.
        resuming: Whether the run is about to train. Otherwise training settings are irrelevant.
    """
    ignored = {f"env.{name}" for name in overridden}
    values = {key: value for key, value in flatten_config(config).items() if key not in ignored}
    stored, digests = upgrade_manifest_config(manifest.config, values), compute_file_digests(values)
    has_failed_group = any(map(set(manifest.failed).issuperset, manifest.groups))
    for key in values | stored:
        old, new = stored.get(key), values.get(key)
        if key in ignored or _is_equivalent(old, new, manifest.files, digests):
            continue
        policy = _get_edit_policy(key, config)
        if key.startswith("cost_limits.") and {old, new}.isdisjoint((None, "None")):
            policy = "warn"  # the value of a limit may change, but its critic must exist
        change = " to ".join("unset" if x is None else json.dumps(x) for x in (old, new))
        if policy == "reject" or (policy == "after_failure" and not has_failed_group):
            count = sum(map(len, manifest.groups))
            note = f" (it has {count} trials, not {config.num_trials})" * (
                count != config.num_trials
            )
            raise make_edit_error(file, key, f"from {change}{note}")
        if resuming and policy == "warn":
            require_effect(key, config, manifest.num_players)
        if policy == "after_failure" or (resuming and policy == "warn"):
            logger.warning("%s has changed from %s since the run was saved", key, change)
    for name in manifest.changed:
        logger.warning("%s changed while the run was stopped: the metrics mix both versions", name)
    for name in find_changed_files(manifest, values, digests):
        logger.warning("%s has changed since the run was trained with it", name)


def _get_edit_policy(key: str, config: Config) -> EditPolicy:
    if key.startswith("env."):
        return "after_failure"
    if key.startswith("extension."):  # a static field may determine the shape of the state
        classes = load_extension_classes(config.extensions)
        names = match_field_names(key.removeprefix("extension."), classes)
        is_leaf = [list_extension_fields(classes)[x].metadata.get("pytree_node", 1) for x in names]
        return "warn" if all(is_leaf) else "reject"
    # A schedule counts gradient steps, so their number per update must not change.
    has_schedule = config.schedule or "schedule" in config.sweep
    if has_schedule and key in ("num_epochs", "num_minibatches", "target_kl"):
        return "reject"
    return FIELDS[key].metadata.get("on_edit", "reject") if key in FIELDS else "reject"


def make_edit_error(file: Path, key: str, detail: str) -> ValueError:
    """Return the error for an incompatible edit of `key` in the config `file`."""
    return ValueError(
        f"{key} has changed since the run was saved, {detail}: undo the edit of {file}, "
        "or start a new run from it with `rlx train --config`"
    )


def _is_equivalent(
    old: object, new: object, old_digests: dict[str, str], new_digests: dict[str, str]
) -> bool:
    """Return whether `old` equals `new`, except for the paths of files that have moved."""
    if isinstance(old, dict) and isinstance(new, dict):
        old, new = (list(map(list, sorted(table.items()))) for table in (old, new))
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(
            _is_equivalent(*pair, old_digests, new_digests) for pair in zip(old, new, strict=True)
        )
    if old == new or repr(old) == repr(new):  # NaN is not equal to itself
        return True
    if not (isinstance(old, str) and isinstance(new, str) and old in old_digests):
        return False
    if new not in new_digests or not old.endswith(locate_source(new)[1]):
        return False
    # A file that was also modified is identified by name, unless it is another input of the run.
    is_modified = Path(old).name == Path(new).name and new_digests[new] not in old_digests.values()
    return is_modified or old_digests[old] == new_digests[new]
