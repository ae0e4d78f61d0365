"""The Mining networks and the preset."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import rlx
from rlx_envs.mining import CellNetwork, Mining, UnitNetwork
from rlx_envs.rts.planes import find_occupied_cells
from tests.envs.mining.recordings import KEY, replay_recording

find_occupied_cells_jit = jax.jit(find_occupied_cells, static_argnums=1)


@pytest.mark.parametrize("size", [4, 24])
@given(data=st.data())
def test_find_occupied_cells_returns_row_major_order(size, data):
    cells = sorted(data.draw(st.sets(st.integers(0, size * size - 1), max_size=16)))
    occupied = np.isin(np.arange(size * size), cells).reshape(size, size)
    found = np.asarray(find_occupied_cells_jit(occupied, 10))
    assert found[: len(cells)].tolist() == cells[:10]
    assert (found[len(cells) :] >= size * size).all()


def test_unit_network_scatters_logits_to_observed_units():
    network, space = UnitNetwork(max_units=7), Mining(10).action_space
    obs = replay_recording(10)[1].obs[:, 100]
    shapes = jax.eval_shape(lambda: network.init(KEY, obs, space))
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), shapes)
    apply = jax.jit(lambda params, obs: network.apply(params, obs, space))
    logits, value = apply(params, obs)
    occupied = obs[..., 13].reshape(-1, 100) == 0
    observed = occupied & (occupied.cumsum(1) <= 7)
    assert (observed != occupied).any() and (observed.sum(1) < 7).any()
    assert_array_equal(logits[:, :100] != 0, observed)
    assert_array_equal(logits[:, -100:] != 0, observed)
    assert np.isfinite(logits).all() and value.shape == (len(obs),)

    packed = (obs.astype(np.int32) << np.arange(27)).sum(-1, dtype=np.int32)
    np.testing.assert_allclose(apply(params, packed)[0], logits, rtol=1e-4, atol=1e-2)
    with pytest.raises(ValueError, match="without normalize_obs"):
        apply(params, obs.astype(np.float32))


def test_cell_network_has_gradients_only_for_occupied_cells():
    network, space, obs = CellNetwork(), Mining(10).action_space, replay_recording(10)[1].obs[:1, 0]

    def sum_outputs(params):
        return sum(x.sum() for x in network.apply(params, obs, space))

    gradient = jax.jit(lambda: jax.grad(sum_outputs)(network.init(KEY, obs, space)))()["params"]
    assert_array_equal(gradient["Embed_0"]["embedding"].any(-1), obs[..., 13].ravel() == 0)
    assert gradient["actor"]["kernel"].shape[1] == 2 * 100 + 29


def test_unit_network_parameter_shapes_are_independent_of_map():
    def get_parameter_shapes(env):
        obs = jnp.zeros((1, env.size, env.size, 27), jnp.uint8)
        return jax.eval_shape(lambda: UnitNetwork().init(KEY, obs, env.action_space))

    assert get_parameter_shapes(Mining(4)) == get_parameter_shapes(Mining(24))


@pytest.mark.usefixtures("optimized")
@pytest.mark.presets
def test_preset_depletes_near_pile_without_illegal_actions():
    env = Mining(10)
    _, metrics = jax.device_get(rlx.PPO(env, **env.preset).train(KEY))
    returns = metrics["episode_return"][metrics["episodes"] > 0]
    assert returns[0] < 30 and returns[-1] >= 39.5
    assert metrics["illegal_actions"].sum() == 0
