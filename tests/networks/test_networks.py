import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import rlx
from tests.policy.helpers import make_random_policy, sample_params
from tests.ppo.probes import make_bandit_ppo

pytestmark = pytest.mark.usefixtures("full_precision")

KEY = jax.random.key(0)
SPACE = rlx.spaces.MultiDiscrete((2, 3))


@pytest.mark.parametrize(
    ("options", "features"),
    [({}, 3 * 3 * 32), ({"padding": "same"}, 7 * 7 * 32), ({"padding": "same", "pool": 2}, 32)],
)
def test_cnn_convolves_images_and_flattens_other_leaves(options, features):
    obs = {"board": jnp.ones((4, 7, 7, 2), jnp.uint8), "stock": jnp.ones((4, 3))}
    network = rlx.networks.CNN(**options)
    outputs, variables = jax.eval_shape(lambda: network.init_with_output(KEY, obs, SPACE))
    chex.assert_shape(outputs, [(4, 5), (4,)])
    chex.assert_shape(variables["params"]["actor"]["Dense_0"]["kernel"], (features + 3, 128))


def test_cnn_uses_separate_actor_and_critic_filters():
    obs = np.random.default_rng(0).normal(size=(2, 6, 6, 3)).astype(np.float32)
    network = rlx.networks.CNN(channels=(4, 5), hidden=())
    params = sample_params(jax.eval_shape(lambda: network.init(KEY, obs, SPACE))["params"])
    outputs = jax.jit(network.apply, static_argnums=2)({"params": params}, obs, SPACE)
    for prefix, output in zip(("actor", "critic"), outputs, strict=True):
        x = obs.astype(float)
        for layer in (params[f"{prefix}0_conv0"], params[f"{prefix}0_conv1"]):
            windows = sliding_window_view(x, (3, 3), axis=(1, 2))
            x = (np.einsum("bhwcyx,yxcf->bhwf", windows, layer["kernel"]) + layer["bias"]).clip(0)
        output_layer = params[prefix]["Dense_0"]
        expected = x.reshape(2, -1) @ output_layer["kernel"] + output_layer["bias"]
        np.testing.assert_allclose(output, expected.squeeze(), atol=1e-5)


def test_tower_initial_weights_are_uniformly_orthogonal():
    tower = rlx.networks.Tower((6, 6), "tanh", 2, output_gain=0.1)
    params = jax.jit(jax.vmap(tower.init, (0, None)))(jax.random.split(KEY, 400), jnp.ones(3))
    kernels = [np.asarray(layer["kernel"]) for layer in params["params"].values()]
    assert [kernel.shape[1:] for kernel in kernels] == [(3, 6), (6, 6), (6, 2)]
    for kernel, gain in zip(kernels, (2**0.5, 2**0.5, 0.1), strict=True):
        np.testing.assert_allclose(np.linalg.svdvals(kernel), gain, rtol=1e-5)
        assert np.abs(kernel.mean(0)).max() < 4 * gain / np.sqrt(6 * 400)
    # Moments of uniformly random orthogonal matrices, within four standard errors.
    square = kernels[1] / 2**0.5
    assert abs(np.linalg.det(square).mean()) < 0.2
    assert np.mean(np.trace(square, axis1=1, axis2=2) ** 2) == pytest.approx(1, abs=0.28)
    np.testing.assert_allclose(np.mean(square**2, 0), 1 / 6, atol=0.04)


def test_tower_accepts_empty_observation():
    output, _ = jax.jit(rlx.networks.Tower((), "tanh", 2).init_with_output)(KEY, jnp.ones((3, 0)))
    np.testing.assert_array_equal(output, np.zeros((3, 2)))


@pytest.mark.parametrize(
    ("network", "shape", "message"),
    [
        (rlx.networks.CNN(), (1, 4), "needs an observation of shape"),
        (rlx.networks.CNN(), (1, 4, 4, 1), r"kernels\[1\]=3 exceeds"),
        (rlx.networks.CNN(pool=2), (1, 8, 8, 1), "pool=2 exceeds"),
        (rlx.networks.CNN(channels=(4,)), (1, 9, 9, 1), "differ in length"),
        (rlx.networks.MLP(activation="tan"), (1, 4), "activation must be one of"),
    ],
)
def test_network_rejects_invalid_fields(network, shape, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: network.init(KEY, jnp.ones(shape), SPACE))


class WrongSize(nn.Module):
    @nn.compact
    def __call__(self, obs, space):
        return nn.Dense(3)(obs["cue"]), nn.Dense(1)(obs["cue"])


def test_train_rejects_wrong_logit_count():
    with pytest.raises(ValueError, match="WrongSize must return 4 logits"):
        make_bandit_ppo(network=WrongSize()).train(KEY)


@pytest.mark.parametrize("network", [rlx.networks.MLP(), rlx.networks.CNN(kernels=(2, 2))])
def test_policy_supports_forward_mode_differentiation(network):
    policy = make_random_policy(rlx.make("gymnax:Catch-bsuite"), network)
    obs = np.random.default_rng(0).normal(size=(10, 5)).astype(np.float32)
    # Small weights keep float32 rounding errors below the absolute tolerance.
    policy = policy.replace(params=jax.tree.map(lambda x: 0.5 * x, policy.params))
    forward, reverse = (jax.jit(f(policy.logits))(obs) for f in (jax.jacfwd, jax.jacrev))
    np.testing.assert_allclose(forward, reverse, atol=1e-7)
    assert np.abs(forward).max() > 1e-4
