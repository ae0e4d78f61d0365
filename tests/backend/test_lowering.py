"""Training and evaluation lower for CUDA and for TPU, without calls to the host."""

from importlib.metadata import entry_points

import jax
import jax.numpy as jnp
import pytest

import rlx
from rlx import networks, spaces
from rlx.backend import use_backend
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.trials import make_trials
from rlx.runs.training.sources import attach_opponents

pytestmark = pytest.mark.lowering

BUILT_IN_ENVS = [x.name for x in entry_points(group="rlx.envs") if x.dist.name == "rlx"]
SUITE_ENVS = ["gymnax:Breakout-MinAtar", "jumanji:TSP-v1", "pgx:connect_four"]

NETWORKS = {
    networks.MLP: "GridWorld-10x10",
    networks.Recurrent: "GridWorld-10x10",
    networks.CNN: "gymnax:Breakout-MinAtar",
    networks.Board: "pgx:tic_tac_toe",
    networks.Entities: "jumanji:Knapsack-v1",
}

ALL_LEGAL, BOX = jnp.ones(3, bool), spaces.Box(-1, 1, (2,))
SPACES_AND_MASKS = [
    (spaces.Discrete(3), ALL_LEGAL),
    (spaces.MultiDiscrete((3, 3)), (ALL_LEGAL, ALL_LEGAL)),
    (spaces.Joint((3, 2)), jnp.ones((3, 2), bool)),
    (spaces.Dependent((3, 3), lambda mask, earlier: jnp.roll(mask, sum(earlier))), ALL_LEGAL),
    (BOX, spaces.Box.MASK),
    (BOX, spaces.Bounds(jnp.zeros(2), jnp.ones(2))),
    (spaces.Each(spaces.Discrete(3), 4), jnp.ones((4, 3), bool)),
    (spaces.Dict(kind=spaces.Discrete(3), amount=BOX), {"kind": ALL_LEGAL}),
    (spaces.Tuple([spaces.Discrete(3), BOX]), (ALL_LEGAL, spaces.Box.MASK)),
]


class Bandit(rlx.Env):
    mask: object
    action_space: spaces.Space = rlx.static(None)

    def reset(self, key):
        return 0, rlx.TimeStep(jax.random.normal(key, (4,)), self.mask)

    def step(self, key, state, action):
        reward = sum(x.sum() for x in jax.tree.leaves(action))
        return state, self.reset(key)[1].replace(reward=reward, terminated=True)


def assert_lowers(ppo):
    def train_and_evaluate(key):
        state, metrics = ppo.train(key)
        return metrics, rlx.evaluate(ppo.env, ppo.policy(state), key).returns

    with use_backend("accelerator"):
        traced = jax.jit(train_and_evaluate).trace(jax.random.key(0))
    for platform in ("cuda", "tpu"):
        module = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.dot_general" in module
        assert "callback" not in module and "lapack" not in module


@pytest.mark.parametrize("name", BUILT_IN_ENVS + SUITE_ENVS)
def test_env_lowers_with_accelerator_settings(name):
    with use_backend("accelerator"):
        config = resolve_config({}, {"env": name})
    assert_lowers(attach_opponents(config, [make_trials(config)])[0][0].ppo)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("network", NETWORKS)
def test_builtin_network_lowers(network, precision):
    assert_lowers(rlx.PPO(rlx.make(NETWORKS[network]), network=network(), precision=precision))


@pytest.mark.parametrize(("space", "mask"), SPACES_AND_MASKS, ids=lambda x: type(x).__name__)
def test_action_space_lowers(space, mask):
    assert_lowers(rlx.PPO(Bandit(mask, space)))


def test_lowering_cases_cover_all_networks_and_spaces():
    assert "Mining-10x10" in BUILT_IN_ENVS
    covered = {x.__name__ for x in NETWORKS} | {type(x).__name__ for x, _ in SPACES_AND_MASKS}
    other_exports = {"Tower", "flatten", "offer", "Bounds", "Decision", "Heads", "Space"}
    other_exports |= {"NetworkProperties", "from_nnx"}
    assert covered == {*networks.__all__, *spaces.__all__} - other_exports
