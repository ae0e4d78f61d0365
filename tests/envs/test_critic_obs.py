"""The networks of the built-in environments with a critic-only observation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rlx
from rlx_envs import flexible_jobshop, jobshop, microrts, mining

MINING_PLANES = np.ones((4, 4, 27), np.uint8) * (np.arange(27) != 13)  # no cell is empty
MINING_SPACE = mining.Mining(4).action_space


@pytest.mark.parametrize(
    ("network", "obs", "space"),
    [
        (
            jobshop.JobScorer(),
            jobshop.features.Observation(np.ones((3, 24)), np.ones(14)),
            rlx.spaces.Discrete(3),
        ),
        (
            flexible_jobshop.PairScorer(),
            flexible_jobshop.features.Observation(
                np.ones((3, 2, 26)), np.zeros((3, 2), np.int32), np.ones(22)
            ),
            rlx.spaces.Joint((2, 3)),
        ),
        (
            microrts.SideNetwork(),
            {
                "near": np.ones((2, 4, 48)),
                "sides": np.ones((2, 4, 12)),
                "units": np.ones((2, 12)),
                "totals": np.ones(33),
            },
            rlx.spaces.Each(rlx.spaces.Discrete(14), 2),
        ),
        (mining.UnitNetwork(), MINING_PLANES, MINING_SPACE),
        (mining.CellNetwork(), MINING_PLANES, MINING_SPACE),
    ],
    ids=["JobScorer", "PairScorer", "SideNetwork", "UnitNetwork", "CellNetwork"],
)
def test_critic_obs_changes_value_but_not_logits(network, obs, space):
    batch, rng = jax.tree.map(lambda x: x[None], obs), np.random.default_rng(0)
    critic_observations = [{"demand": np.full((1, 2, 2), x, np.float32)} for x in (0, 1)]
    shapes = jax.eval_shape(
        lambda: network.init(jax.random.key(0), batch, space, critic_obs=critic_observations[0])
    )
    params = jax.tree.map(lambda x: 0.1 * rng.standard_normal(x.shape, np.float32), shapes)
    apply_network = jax.jit(lambda params, obs, x: network.apply(params, obs, space, critic_obs=x))
    (logits, value), (other_logits, other_value) = jax.device_get(
        [apply_network(params, batch, x) for x in critic_observations]
    )
    assert_array_equal(logits, other_logits)
    assert value.shape == (1,) and abs(value - other_value) > 1e-4
