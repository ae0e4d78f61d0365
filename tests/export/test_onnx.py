"""ONNX models, run by ONNX Runtime in a process that cannot import JAX."""

import subprocess
import sys
from subprocess import PIPE

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.networks import CNN, MLP, Board, Entities, Recurrent
from rlx.spaces import Box, Dict, Discrete, Each, Joint, MultiDiscrete, Tuple
from tests.policy.helpers import make_random_policy

KEY = jax.random.key(0)
BATCH_SIZE = 1000
SERVER_SOURCE = """
import sys
sys.modules["jax"] = None
import numpy as np, onnxruntime
for line in sys.stdin:
    directory = line.strip()
    session = onnxruntime.InferenceSession(f"{directory}/policy.onnx")
    results = session.run(None, dict(np.load(f"{directory}/inputs.npz")))
    names = [output.name for output in session.get_outputs()]
    np.savez(f"{directory}/outputs.npz", **dict(zip(names, results)))
    print("done", flush=True)
"""


class RandomInputs(rlx.Env):
    """Random observations and masks of given shapes."""

    space: rlx.spaces.Space = rlx.static()
    shape: tuple = rlx.static()
    mask_shape: tuple = rlx.static()

    action_space = property(lambda self: self.space)

    def reset(self, key):
        obs = {"x": 50 + 9 * jax.random.normal(key, self.shape), "fuel": jax.random.uniform(key)}
        uniform = jax.random.uniform(jax.random.fold_in(key, 1), self.mask_shape)
        mask = (uniform < 0.4) | (uniform == uniform.min())
        return 0, rlx.TimeStep(obs, {"kind": mask} if isinstance(self.space, Dict) else mask)

    def step(self, key, state, action):
        return self.reset(key)


CASES = {
    "mlp, single": (MLP(), RandomInputs(Discrete(20), (3,), (20,))),
    "mlp, joint": (MLP(), RandomInputs(Joint((3, 4)), (3,), (3, 4))),
    "mlp, per unit": (MLP(), RandomInputs(Each(Joint((2, 3)), 4), (3,), (4, 2, 3))),
    "mlp, mixed": (MLP(), RandomInputs(Dict(kind=Discrete(3), force=Box(0, 9, (2,))), (3,), (3,))),
    "cnn, independent": (CNN(pool=2), RandomInputs(MultiDiscrete((3, 4)), (10, 10, 2), (7,))),
    "recurrent, single": (Recurrent(), RandomInputs(Discrete(4), (3,), (4,))),
    "entities, per unit": (
        Entities(coordinates="x"),
        RandomInputs(Each(Joint((2, 3)), 5), (5, 2), (5, 2, 3)),
    ),
    "board, joint": (Board(), RandomInputs(Joint((4, 5)), (4, 5, 2), (4, 5))),
    "board, per unit": (Board(), RandomInputs(MultiDiscrete((3, 2) * 20), (4, 5, 2), (100,))),
}


def make_policy(env, network):
    return make_random_policy(env, network, moments=(45.0, 900.0), normalize_obs=True)


@pytest.fixture(scope="module")
def server():
    command = [sys.executable, "-c", SERVER_SOURCE]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        yield process


@pytest.fixture
def run_model(server, tmp_path):
    """A function that exports a policy, and returns the model's outputs for named inputs."""

    def run_exported_model(env, policy, inputs):
        rlx.runs.export_policy(env, policy, tmp_path / "policy.onnx")
        np.savez(tmp_path / "inputs.npz", **inputs)
        print(tmp_path, file=server.stdin, flush=True)
        assert server.stdout.readline() == "done\n"
        return dict(np.load(tmp_path / "outputs.npz"))

    return run_exported_model


@pytest.mark.parametrize("case", CASES)
def test_model_matches_policy_and_selects_legal_actions(case, run_model):
    network, env = CASES[case]
    policy, space = make_policy(env, network), env.action_space
    reset = jax.jit(lambda key: jax.vmap(env.reset)(jax.random.split(key, BATCH_SIZE))[1])
    ts, rng = jax.device_get(reset(jax.random.key(1))), np.random.default_rng(0)
    is_mixed = isinstance(space, Dict)
    inputs = {"obs.x": ts.obs["x"], "obs.fuel": ts.obs["fuel"]}
    inputs |= {"mask.kind": ts.mask["kind"]} if is_mixed else {"mask": ts.mask}
    memory = rng.standard_normal((BATCH_SIZE, 64), "f") if isinstance(network, Recurrent) else None
    outputs = run_model(env, policy, inputs | ({} if memory is None else {"memory": memory}))

    expected, next_memory = policy.step(None, ts.obs, ts.mask, memory, greedy=True)
    action = (
        {name: outputs[f"action.{name}"] for name in expected} if is_mixed else outputs["action"]
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), action, expected)
    assert not jax.jit(lambda *x: jax.vmap(space.judge)(*x).illegal.any())(ts.mask, action)
    if is_mixed:
        means = outputs["gaussians"][np.arange(BATCH_SIZE), action["kind"], :2]
        np.testing.assert_allclose(means.clip(0, 9), np.asarray(expected["force"]), atol=1e-4)
        assert not outputs["probabilities"][~ts.mask["kind"]].any()
    if memory is not None:
        np.testing.assert_allclose(outputs["next_memory"], next_memory, atol=1e-5)
    if isinstance(space, Discrete | Joint):  # the table is the distribution that the policy samples
        table = outputs["probabilities"]
        assert not table[~ts.mask].any()
        np.testing.assert_allclose(table.reshape(BATCH_SIZE, -1).sum(1), 1, atol=1e-5)
        first_repeated = jax.tree.map(
            lambda x: x[:1].repeat(BATCH_SIZE, 0), (ts.obs, ts.mask, memory)
        )
        samples = np.asarray(policy.step(KEY, *first_repeated)[0]).reshape(BATCH_SIZE, -1)
        counts = np.zeros(space.sizes)
        np.add.at(counts, tuple(samples.T), 1)
        np.testing.assert_allclose(counts / BATCH_SIZE, table[0], atol=0.06)


def test_model_accepts_native_integer_and_returns_no_action_at_dead_end(run_model):
    env = rlx.make("gymnasium:Taxi-v4")
    policy, obs = (
        make_random_policy(env, MLP(), normalize_obs=True),
        np.arange(BATCH_SIZE, dtype=np.int32) % 500,
    )
    mask = (np.random.default_rng(0).random((BATCH_SIZE, 6)) < 0.5) | (
        obs[:, None] % 6 == np.arange(6)
    )
    mask[0] = False
    outputs = run_model(env, policy, {"obs": obs, "mask": mask})
    assert outputs["action"].tolist() == [-1, *policy.greedy(obs[1:], mask[1:]).tolist()]
    assert np.isnan(outputs["probabilities"][0]).all()


class ConcatenatedMask(RandomInputs):
    def reset(self, key):
        return 0, rlx.TimeStep(
            jax.random.normal(key, self.shape), np.ones(self.mask_shape, np.int8)
        )


TOOL_AND_BAY = Dict(tool=Discrete(3), bay=Discrete(2))


@pytest.mark.parametrize(
    ("space", "names"),
    [
        (TOOL_AND_BAY, ("tool", "bay")),
        (Tuple([Discrete(3), Box(0, 1, ()), Discrete(2)]), ("0", "2")),
        (Each(TOOL_AND_BAY, 2), ("tool", "bay")),
    ],
)
def test_model_accepts_concatenated_mask_of_composite_action(space, names, run_model):
    unit_shape, rng = space.heads[0].units, np.random.default_rng(0)
    env = ConcatenatedMask(space, (3,), (*unit_shape, 5))
    tool, bay = (rng.integers(size, size=(20, *unit_shape)) for size in (3, 2))
    mask = np.concatenate([np.eye(3, dtype=bool)[tool], np.eye(2, dtype=bool)[bay]], -1)
    inputs = {"obs": rng.normal(size=(20, 3)).astype(np.float32), "mask": mask}
    outputs = run_model(env, make_policy(env, MLP((8,))), inputs)
    np.testing.assert_array_equal([outputs[f"action.{name}"] for name in names], [tool, bay])


class HostCallback(nn.Module):
    @nn.compact
    def __call__(self, obs, space):
        x = jax.pure_callback(np.tanh, obs["x"], obs["x"], vmap_method="expand_dims")
        return nn.Dense(space.num_logits)(x), x[:, 0]


def test_export_names_unconvertible_network(tmp_path):
    env = CASES["mlp, single"][1]
    with pytest.raises(ValueError, match=r"HostCallback cannot be converted.*pure_callback"):
        rlx.runs.export_policy(env, make_policy(env, HostCallback()), tmp_path / "x.onnx")
    assert not list(tmp_path.iterdir())


class PrivilegedInputs(RandomInputs):
    def reset(self, key):
        return 0, super().reset(key)[1].replace(critic_obs={"demand": jnp.ones(2)})


class UnconvertibleCritic(nn.Module):
    """Its value and its extra output cannot be converted, but its logits can."""

    @nn.compact
    def __call__(self, obs, space, critic_obs):
        demand = critic_obs["demand"]
        x = jax.pure_callback(np.tanh, demand, demand, vmap_method="expand_dims")
        return nn.Dense(space.num_logits)(obs["x"]), x[:, 0], {"cost": x[:, 1]}


def test_exports_omit_critic_obs_and_extras(run_model, tmp_path):
    env, rng = PrivilegedInputs(Discrete(4), (3,), (4,)), np.random.default_rng(0)
    policy = make_random_policy(env, UnconvertibleCritic())
    obs = {"x": rng.standard_normal((20, 3), "f"), "fuel": np.zeros(20, "f")}
    layer, mask = policy.params["Dense_0"], np.ones((20, 4), bool)
    expected = (obs["x"] @ layer["kernel"] + layer["bias"]).argmax(-1)
    outputs = run_model(env, policy, {"obs.x": obs["x"], "obs.fuel": obs["fuel"], "mask": mask})
    assert outputs.keys() == {"action", "probabilities"}
    np.testing.assert_array_equal(outputs["action"], expected)
    exported = rlx.runs.export_policy(env, policy, tmp_path / "policy.jax")
    np.testing.assert_array_equal(exported.call(obs, mask), expected)
