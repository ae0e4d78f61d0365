"""Upgrades config.toml and manifest.json from earlier formats and revisions."""

import re

from rlx.runs.config.schema import FIELDS, ConfigLayer, merge_layers, to_toml_value

_ADDED = {name: x.metadata["added"] for name, x in FIELDS.items() if x.metadata.get("added")}

FORMAT = 2
REVISION = max(revision for revision, _ in _ADDED.values())
"""Increases when a setting is added. Format 2 began at revision 0, and format 1 counts as -1."""

# The keys that `_upgrade_revision_0` adds to some configs, as manifest.json names them.
_CONDITIONAL_KEYS = (
    "optimizer.adam_weight_decay",
    "average_params",
    "network.raw_padding",
    "env.strict_instance",
)
_ENTITIES_FIELDS = {"width", "rounds", "layout", "actions", "padding", "coordinates", "ignore"}
_INSTANCE_ENVS = re.compile(
    r"(Flexible)?JobShop|rlx_envs\..*:(flexible_)?job_shop|jumanji:(TSP|CVRP|Knapsack)-v\d+"
    r"|jumanji\.environments\b.*:(TSP|CVRP|Knapsack)"
)
# Format 1 stored built-in classes by the modules that defined them.
_FORMAT_1_NAMES = {
    "rlx.adapters.networks:PerItem": "per-item",
    "rlx.adapters.networks:AroundHead": "around-head",
    "rlx_envs.grid.world:Flags": "rlx_envs.grid:Flags",
    "rlx_envs.grid.world:GridWorld": "rlx_envs.grid:GridWorld",
    "rlx_envs.jobshop.env:JobShop": "rlx_envs.jobshop:JobShop",
    "rlx_envs.jobshop.network:JobScorer": "rlx_envs.jobshop:JobScorer",
    "rlx_envs.mining.env:Mining": "rlx_envs.mining:Mining",
    "rlx_envs.mining.network:UnitNetwork": "rlx_envs.mining:UnitNetwork",
}


def upgrade_config(document: ConfigLayer, stored_format: int) -> ConfigLayer:
    """Return the config `document` with the values that reproduce how its run was trained."""
    revision = -1 if stored_format == 1 else document["made_with"].get("revision", 0)
    if not isinstance(revision, int):
        raise ValueError(f"made_with.revision must be an integer, not {revision!r}")
    present = {key.replace("-", "_") for key in document}
    missing = {k: x for k, (added, x) in _ADDED.items() if added > revision and k not in present}
    document = _upgrade_format_1(document) if stored_format == 1 else document
    return missing | (_upgrade_revision_0(document) if revision <= 0 else document)


def upgrade_manifest_config(stored: ConfigLayer, current: ConfigLayer) -> ConfigLayer:
    """Return the `stored` config of a manifest, with the keys of `current` that it predates."""
    old_values = to_toml_value({key: value for key, (_, value) in _ADDED.items()})
    return old_values | {key: current[key] for key in _CONDITIONAL_KEYS if key in current} | stored


def _upgrade_format_1(document: ConfigLayer) -> ConfigLayer:
    upgraded = {key: _FORMAT_1_NAMES.get(str(value), value) for key, value in document.items()}
    if document.get("env") in ("pgx:kuhn_poker", "pgx:leduc_holdem"):
        upgraded["env_args"] = {"history": 0} | document.get("env_args", {})
    return upgraded


def _upgrade_revision_0(document: ConfigLayer) -> ConfigLayer:
    config = merge_layers(document)
    optimizers = config["sweep"].get("optimizer", [config.get("optimizer", "adam")])
    arguments = config["optimizer_args"]
    document = {key.replace("-", "_"): value for key, value in document.items()}
    has_decay = "weight_decay" in arguments or "optimizer.weight_decay" in config["sweep"]
    if "muon" in optimizers and has_decay:
        document["optimizer_args"] = {"adam_weight_decay": 0.0} | arguments
    # A user-defined or unnamed optimizer may be schedule-free too.
    if any(re.search("schedule_free|:|^unnamed$", str(name)) for name in optimizers):
        document.setdefault("average_params", False)
    is_entities = config["network_args"].keys() >= _ENTITIES_FIELDS  # true of a subclass too
    if is_entities and _has_inferred_padding(config["network_args"]):
        document["network_args"] = {"raw_padding": False} | config["network_args"]
    has_instance = config["env_args"].get("instance") or "env.instance" in config["sweep"]
    uses_instances = has_instance or config.get("validation_instances")
    if uses_instances and _INSTANCE_ENVS.fullmatch(config.get("env", "")):
        document["env_args"] = {"strict_instance": False} | config["env_args"]
    return document


def _has_inferred_padding(arguments: ConfigLayer) -> bool:
    """Return whether the `Entities` layout has an entity type without an array in `padding`."""
    entity_types = dict(re.findall(r"(\S+)\[([^\],]+)\]", str(arguments.get("layout"))))
    padded_types = {entity_types.get(name) for name in str(arguments.get("padding")).split()}
    return not padded_types.issuperset(entity_types.values())
