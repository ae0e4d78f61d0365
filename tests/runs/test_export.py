import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import rlx
from rlx.env import Categories
from rlx.runs.config.building import build_trainer
from rlx.runs.config.resolution import resolve_config
from rlx.runs.storage import run_directory
from rlx.runs.storage.arrays import pack_state
from rlx.runs.storage.checkpoints import CheckpointStore
from tests.runs.tiny import TRAP, run_python

SCRIPT_WITHOUT_RLX = """
import json, sys
sys.modules.update(dict.fromkeys(["rlx", "rlx_envs", "flax", "optax", "chex", "tests"]))
import jax, numpy as np
policy = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
data = np.load(sys.argv[2])
def choose_actions(n):
    return policy.call({"cell": data["cell"][:n], "time": data["time"][:n]}, data["mask"][:n])
print(json.dumps([choose_actions(n).tolist() for n in (1, 500)]))
"""


def test_export_matches_policy_without_rlx_installed(finished_run, tmp_path):
    rng = np.random.default_rng(0)
    obs = {"cell": rng.normal(100, 9, 500).astype("f"), "time": rng.normal(0, 9, 500).astype("f")}
    mask = np.array([[1, 1, 0], [1, 0, 0], [0, 1, 0]], bool)[rng.choice(3, 500, p=[0.8, 0.1, 0.1])]
    np.savez(tmp_path / "inputs.npz", mask=mask, **obs)
    exported = rlx.runs.export(finished_run, tmp_path / "policy.jax")
    assert {"cpu", "cuda", "tpu"} <= set(exported.platforms)

    process = run_python("-c", SCRIPT_WITHOUT_RLX, tmp_path / "policy.jax", tmp_path / "inputs.npz")
    single, batch = json.loads(process.stdout or repr(process.stderr))
    assert batch == finished_run.policy().greedy(obs, mask).tolist() and single == batch[:1]
    assert (finished_run.policy().logits(obs).argmax(-1) == TRAP).all()
    assert mask[np.arange(500), batch].all()
    assert set(np.array(batch)[mask.sum(1) == 2]) == {0, 1}


def test_export_returns_invalid_action_for_invalid_input(finished_run, tmp_path):
    obs = {"cell": np.float32([100, np.nan, 100]), "time": np.zeros(3, "f")}
    mask = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 0]], bool)
    assert rlx.runs.export(finished_run, tmp_path / "p.jax").call(obs, mask).tolist() == [0, -1, -1]


def test_export_and_play_default_to_best_trial(swept_run, tmp_path):
    best, first = (
        rlx.runs.export(swept_run, tmp_path / "p", lane=x) for x in (swept_run.best(), 0)
    )
    cell, time = np.random.default_rng(0).normal(0, 30, (2, 2000)).astype("f")
    inputs = {"cell": 100 + cell, "time": time}, np.tile([True, True, False], (2000, 1))
    actions = rlx.runs.export(swept_run, tmp_path / "p").call(*inputs)
    assert (actions == best.call(*inputs)).all() and (actions != first.call(*inputs)).any()
    # The best trial has prize=5, and trial 0 has prize=1.
    assert rlx.runs.play(swept_run, tmp_path / "p").episode_return == np.float32(4.8)


class OneHotEnv(rlx.Env):
    """Encodes a category from 1 to 4 as one-hot, like an adapter."""

    action_space = rlx.spaces.Discrete(9)
    native_inputs = jax.ShapeDtypeStruct((), jnp.int32), jax.ShapeDtypeStruct((9,), bool)

    @property
    def obs_categories(self):
        return {"": Categories((4,), (1,), ())}

    def reset(self, key):
        return (), rlx.TimeStep(jnp.arange(4) == 0, jnp.ones(9, bool), terminated=True)

    def step(self, key, state, action):
        return self.reset(key)


def test_export_takes_native_observation_of_wrapped_env(tmp_path):
    run = make_untrained_run(tmp_path, env=f"{__file__}:OneHotEnv", network_args={"hidden": ()})
    expected = run.policy().logits(np.eye(4, dtype=bool)).argmax(-1).tolist()
    actions = rlx.runs.export(run).call(np.int32([1, 2, 3, 4, 5]), np.ones((5, 9), bool))
    assert actions.tolist() == [*expected, -1] and len(set(expected)) > 1


class PairObservation(NamedTuple):
    z: jax.Array
    a: jax.Array


@struct.dataclass
class PairMask:
    rows: jax.Array
    columns: jax.Array  # [row, column]


def get_head_mask(mask, previous_choices):
    return mask.columns[previous_choices[0]] if previous_choices else mask.rows


class DependentHeads(rlx.Env):
    """Has dependent heads, custom pytree containers, and a PRNG key in its state."""

    action_space = rlx.spaces.Dependent((2, 3), get_head_mask)

    def reset(self, key):
        mask = PairMask(jnp.ones(2, bool), jnp.ones((2, 3), bool))
        return key, rlx.TimeStep(PairObservation(jnp.zeros(2), jnp.zeros(2)), mask, terminated=True)

    def step(self, key, state, action):
        return self.reset(key)


def make_untrained_run(path, **options):
    """Return a run whose checkpoint has random parameters, without compiling a trainer."""
    config = resolve_config(options)
    run_directory.write_config(path, config)
    (path / "metrics.jsonl").touch()
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: pack_state(build_trainer(config).init(jax.random.key(0))))
    arrays = {name: np.ones((1, *x.shape), x.dtype) for name, x in shapes.items()}
    arrays |= {k: rng.normal(size=x.shape).astype("f") for k, x in arrays.items() if "params" in k}
    CheckpointStore(path / "checkpoints").save_checkpoint(
        1, arrays | {"fault": np.zeros(1, np.int32)}
    )
    return rlx.runs.load(path)


def test_export_supports_dependent_heads_recurrence_and_sampling(tmp_path):
    network = rlx.networks.Recurrent(memory_size=4, hidden=())
    run = make_untrained_run(tmp_path, env=f"{__file__}:DependentHeads", network=network)
    rng, policy = np.random.default_rng(0), run.policy()
    z, a = rng.normal(size=(2, 200, 2)).astype("f")
    memory, first = rng.normal(size=(200, 4)).astype("f"), rng.random(200) < 0.5
    rows, columns = np.ones((200, 2), bool), rng.random((200, 2, 3)) < 0.5
    columns[:, 0, 0] = columns[:, 1, 2] = True
    inputs = {"z": z, "a": a}, {"rows": rows, "columns": columns}, memory, first

    def reload_policy(**options):
        rlx.runs.export(run, **options)
        return jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes()))

    action, next_memory = reload_policy().call(*inputs)
    reset_memory = np.where(first[:, None], 0, memory)
    ts = run.env.reset(jax.random.key(0))[1]
    obs, mask = ts.obs._replace(z=z, a=a), ts.mask.replace(rows=rows, columns=columns)
    expected = jax.jit(lambda *args: policy.step(None, *args, greedy=True))(obs, mask, reset_memory)
    np.testing.assert_array_equal(action, expected[0])
    np.testing.assert_allclose(next_memory, expected[1], atol=1e-5)

    sampled = np.asarray(reload_policy(sample=True).call(*inputs, np.array([1, 2], np.uint32))[0])
    assert columns[np.arange(200), sampled[:, 0], sampled[:, 1]].all() and (sampled != action).any()


def test_export_of_cnn_accepts_any_batch_size(tmp_path):
    network = rlx.networks.CNN(channels=(4, 4), kernels=(2, 2), hidden=())
    run = make_untrained_run(tmp_path, env="pgx:tic_tac_toe", network=network)
    obs, mask = np.random.default_rng(0).random((50, 3, 3, 2)) < 0.4, np.ones((50, 9), bool)
    actions = rlx.runs.export(run).call(obs, mask)
    np.testing.assert_array_equal(actions, run.policy().greedy(obs, mask))
    assert len(np.unique(actions)) > 1
