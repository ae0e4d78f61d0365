"""Time each feature at a base size and at ten times that size, to detect superlinear growth."""

import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import jax
import numpy as np
import tyro

import rlx
from benchmarks.processes import call_in_subprocess
from benchmarks.selection import select_by_name
from benchmarks.tasks.cells import Cells
from benchmarks.tasks.picking import Picking
from benchmarks.timing import time_call
from experiments.tables import print_header, print_row

Call = Callable[[], object]

_BATCH_SETTINGS: dict[str, Any] = {"num_envs": 32, "rollout_length": 16, "num_epochs": 1}


class Feature(NamedTuple):
    """The unit of a feature's size, its base size, and a function from a size to a timed call."""

    unit: str
    base_size: int
    make_call: Callable[[int], Call]


def _make_update_call(env: rlx.Env, **settings: Any) -> Call:
    ppo = rlx.PPO(env, **_BATCH_SETTINGS | settings)
    state = ppo.init(jax.random.key(0))
    return lambda: ppo.update(state)


def _make_entities_call(item_count: int) -> Call:
    return _make_update_call(Picking((item_count,)), network=rlx.networks.Entities())


def _make_board_call(cell_count: int) -> Call:
    return _make_update_call(Picking((6, cell_count // 6)), network=rlx.networks.Board())


def _make_opponents_call(pool_size: int) -> Call:
    env = Picking(player_count=2)
    return _make_update_call(env, opponents=["self", "past"], pool_size=pool_size)


def _make_search_call(simulation_count: int) -> Call:
    env, key = rlx.make("pgx:connect_four"), jax.random.key(0)
    ppo = rlx.PPO(env)
    policy, (state, ts) = ppo.policy(ppo.init(key)), env.reset(key)
    search = jax.jit(lambda state, ts: rlx.search(env, policy, key, state, ts, simulation_count))
    return lambda: search(state, ts)


def _make_onnx_call(cell_count: int) -> Call:
    """Return a call of an ONNX model. The first call also exports the model."""
    import onnxruntime

    env, key = Cells(cell_count), jax.random.key(0)
    ppo = rlx.PPO(env, **_BATCH_SETTINGS)
    policy, (_, ts) = ppo.policy(ppo.init(key)), env.reset(key)
    inputs = {"obs": np.asarray(ts.obs)[None], "mask": np.asarray(ts.mask)[None]}

    @cache
    def get_session() -> onnxruntime.InferenceSession:
        with tempfile.TemporaryDirectory() as directory:
            model = rlx.runs.export_policy(env, policy, Path(directory, "policy.onnx"))
        return onnxruntime.InferenceSession(model)

    return lambda: get_session().run(["action"], inputs)


FEATURES = {
    "units": Feature("cells of seven heads", 16, lambda size: _make_update_call(Cells(size))),
    "entities": Feature("items", 20, _make_entities_call),
    "board": Feature("cells", 36, _make_board_call),
    "seats": Feature("players", 3, lambda size: _make_update_call(Picking(player_count=size))),
    "opponents": Feature("snapshots", 8, _make_opponents_call),
    "search": Feature("simulations", 64, _make_search_call),
    "onnx": Feature("cells of seven heads", 16, _make_onnx_call),
}


def _time_feature(name: str, size: int) -> tuple[float, float]:
    """Return the duration of the first call and the median duration of later calls, in seconds."""
    jax.config.update("jax_enable_compilation_cache", False)
    call = FEATURES[name].make_call(size)
    return time_call(call), median(time_call(call) for _ in range(9))


def main(names: tyro.conf.Positional[tuple[str, ...]] = ()) -> None:
    """Time an update of 512 steps, one search, or one call of an ONNX model.

    Args:
        names: The features to time; all of them by default.
    """
    print_header("feature", "sizes", "first call, s", "later calls, ms", "growth")
    for name, (unit, size, _) in select_by_name(FEATURES, names).items():
        small_first, small_later = call_in_subprocess(_time_feature, name, size)
        large_first, large_later = call_in_subprocess(_time_feature, name, 10 * size)
        print_row(
            name,
            f"{size} and {10 * size} {unit}",
            f"{small_first:.1f}, {large_first:.1f}",
            f"{1e3 * small_later:.2f}, {1e3 * large_later:.2f}",
            f"{large_later / small_later:.1f}",
        )
