"""Saving a state that was trained in Python as a run directory, and restoring it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from jax.tree_util import Partial

from rlx.ppo import PPO, TrainState
from rlx.registry.scripts import get_running_script, require_main_guard
from rlx.runs.config.building import load_optimizer
from rlx.runs.config.extensions import name_extensions
from rlx.runs.config.import_paths import (
    UNNAMED,
    check_no_code_inside,
    get_object_spec,
    make_name_absolute,
    make_paths_absolute,
)
from rlx.runs.config.schema import SETTINGS, Config, merge_layers
from rlx.runs.storage import run_directory
from rlx.runs.storage.arrays import (
    EPISODE_PREFIXES,
    get_state_shapes,
    pack_state,
    select_arrays,
    unpack_state,
)
from rlx.runs.storage.manifest import Manifest, compute_file_digests, flatten_config
from rlx.runs.storage.metrics import METRICS_FILE
from rlx.shaping import make_pytree_function


def save(path: str | os.PathLike[str], ppo: PPO, state: TrainState) -> Path:
    """Write `state` to a new run directory, which the commands can evaluate, export and resume.

    If a component of `ppo` has no import path, such as a lambda, some commands cannot use the run.
    `restore` works with any components.

    Args:
        path: The new run directory.
        ppo: The trainer. A subclass of `PPO` raises TypeError.
        state: The state of one trial of `ppo`.

    Returns:
        `path`, as a `Path`.
    """
    if type(ppo) is not PPO:
        raise TypeError(
            f"ppo must be an rlx.PPO, not the subclass {type(ppo).__name__}, because the commands "
            "would open and resume the run without its overrides: pass an rlx.PPO with the same "
            "settings, and read the state back with rlx.runs.restore"
        )
    path, config = Path(path), _infer_config(ppo)
    ppo.policy(state)  # rejects a failed or batched state
    run_directory.require_local_path(path)
    check_no_code_inside(path, config)
    arrays = {name: np.asarray(x)[None] for name, x in pack_state(state).items()}
    with run_directory.lock_directory(path):
        run_directory.require_unused_directory(path)
        run_directory.open_checkpoint_store(path, 0).save_checkpoint(
            int(state.update) * ppo.batch_size, arrays, milestone=True, total_steps=ppo.total_steps
        )
        config_values = flatten_config(config)
        Manifest(
            config=config_values,
            files=compute_file_digests(config_values),
            changed=[],
            groups=[[0]],
            failed=[],
            maskless=[0] if ppo.env.mask_source is None else [],
            num_players=ppo.env.num_players,
        ).write_to(path)
        (path / METRICS_FILE).touch()
        run_directory.write_config(path, config)
    return path


def restore(path: str | os.PathLike[str], ppo: PPO) -> TrainState:
    """Read the newest state of a run that has one trial.

    Args:
        path: A `Run`, or its directory.
        ppo: A trainer with the same environment, network and optimizer as the run.

    Returns:
        The state, for `ppo.update` or `ppo.policy`.
    """
    stores = [run_directory.open_checkpoint_store(Path(path), group) for group in (0, 1)]
    _, saved = next(stores[0].iterate_newest_first(), (None, None))
    if saved is None or len(saved["update"]) != 1 or stores[1].path.exists():
        raise ValueError(f"{path} must hold a checkpoint of a single trial")
    ppo = ppo.replace(checks_optimizer=False)  # an earlier release may have accepted its settings
    template = get_state_shapes(ppo)
    shapes = jax.eval_shape(pack_state, template)
    if ppo.env.on_host:  # host episodes are not saved, so new ones start
        template = ppo.init(jax.random.fold_in(jax.random.key(0), saved["update"][0]))
        shapes = {name: x for name, x in shapes.items() if not name.startswith(EPISODE_PREFIXES)}
    arrays = select_arrays(saved, shapes)
    return unpack_state({name: jax.numpy.asarray(x[0]) for name, x in arrays.items()}, template)


def _infer_config(ppo: PPO) -> Config:
    """Return a config that rebuilds `ppo`, with `UNNAMED` for components without an import path."""
    layer: dict[str, Any] = {name: getattr(ppo, name) for name in SETTINGS}
    components = {key: getattr(ppo, key) for key in ("env", "network", "optimizer", "schedule")}
    for key, component in (components | {"potential": _unwrap_potential(ppo)}).items():
        name, arguments = _get_component_spec(component)
        if key in ("optimizer", "potential") and name and not _is_loadable(key, name):
            name, arguments = UNNAMED, {}  # acting needs neither, so the run can still be opened
        layer[key] = name and make_name_absolute(name)
        layer |= {f"{key}_args": make_paths_absolute(arguments)} if arguments else {}
    extensions = name_extensions(ppo.extensions, UNNAMED)
    if not all(_is_loadable("extension", name) for name in extensions["extensions"]):
        extensions = {"extensions": (UNNAMED,) * len(ppo.extensions)}
    layer |= extensions | {
        "opponents": [UNNAMED if opponent.agent else opponent.name for opponent in ppo.opponents],
        "cost_limits": {name: float(x) for name, x in ppo.active_cost_limits.items()},
        "opponent_weights": list(map(float, ppo.opponent_weights)),
    }
    if callable(ppo.learning_rate):
        layer |= {"schedule": UNNAMED, "learning_rate": SETTINGS["learning_rate"].default}
    return Config.from_layer(merge_layers(layer))


def _is_loadable(key: str, name: str) -> bool:
    try:
        if (script := get_running_script()) and name.startswith(f"{script}:"):
            require_main_guard(script)
        is_interactive = key == "extension" and name.startswith("__main__:")
        return bool(load_optimizer(name)) if key == "optimizer" else not is_interactive
    except ValueError:
        return False


def _get_component_spec(component: object) -> tuple[str | None, dict[str, Any]]:
    """Return the name and arguments of `component` for a config."""
    if component is None or isinstance(component, str):
        return component and str(component), {}
    with suppress(ValueError):  # it has an argument that a config cannot hold
        if not isinstance(component, Partial) and (spec := get_object_spec(component))[0]:
            return spec[:2]
    return UNNAMED, {}


def _unwrap_potential(ppo: PPO) -> object:
    """Return the name of `ppo.potential` in the environment, or else the original function."""
    potential: Any = ppo.potential
    leaves, structure = jax.tree.flatten(potential)
    for name, function in ppo.env.potentials.items():
        env_leaves, env_structure = jax.tree.flatten(make_pytree_function(function))
        if cast(Any, env_structure) == structure and all(map(np.array_equal, env_leaves, leaves)):
            return name
    is_wrapper = isinstance(potential, Partial) and not (potential.args or potential.keywords)
    return potential.func if is_wrapper else potential
