import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlx
from rlx.backend import enable_layer_kernels, use_backend
from rlx.backend.cpu import CpuBackend, sparse
from tests.backend.helpers import OneHotGrid

pytestmark = pytest.mark.usefixtures("full_precision")

ROW_COUNT, FEATURE_COUNT, MAX_COUNT = 64, 523, 52
ROWS = np.r_[5, 5, 63:0:-2]


def make_inputs(rng, delta_count):
    """Return two-valued features, of which `delta_count` differ from the mode in row 5."""
    mode, other = rng.normal(size=(2, FEATURE_COUNT))
    x = np.tile(mode, (ROW_COUNT, 1))
    for row in range(ROW_COUNT):
        count = delta_count if row == 5 else rng.integers(min(delta_count, 20) + 1)
        indices = rng.choice(FEATURE_COUNT, count, replace=False)
        x[row, indices] = other[indices]
    return x.astype(np.float32)


def apply_layer(x, weights):
    return sparse.multiply_rows(sparse.build_table(x), ROWS, weights)


def apply_with_gradients(x, weights, gradient):
    output, backward = jax.vjp(apply_layer, x, weights)
    return output, *backward(gradient)


def compute_reference(x, weights, gradient):
    x, selector = np.float64(x), np.eye(ROW_COUNT)[ROWS]
    return selector @ x @ weights, selector.T @ gradient @ weights.mT, (selector @ x).mT @ gradient


apply_to_two_trials = jax.jit(jax.vmap(apply_with_gradients))


@settings(max_examples=30)
@given(
    st.integers(0, 2**32),
    st.sampled_from([0, 1, 5, MAX_COUNT, MAX_COUNT + 1, FEATURE_COUNT]),
    st.booleans(),
)
def test_multiply_rows_and_gradients_match_float64(seed, delta_count, third_value):
    rng = np.random.default_rng(seed)
    x = np.stack([make_inputs(rng, delta_count), make_inputs(rng, 7)])
    x[0, 1:3, rng.integers(FEATURE_COUNT)] += third_value * rng.normal(size=2)
    weights, gradient = (
        rng.normal(size=(2, FEATURE_COUNT, 8)) / 20,
        rng.normal(size=(2, len(ROWS), 8)),
    )
    expected = compute_reference(x, weights, gradient)
    chex.assert_trees_all_close(apply_to_two_trials(x, weights, gradient), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_multiply_rows_accepts_bool_and_uint8(dtype):
    rng = np.random.default_rng(0)
    x = (
        (rng.random((ROW_COUNT, FEATURE_COUNT)) < 0.02) ^ (rng.random(FEATURE_COUNT) < 0.5)
    ).astype(dtype)
    weights = rng.normal(size=(FEATURE_COUNT, 8))
    assert jax.jit(sparse.build_table)(x).is_sparse
    np.testing.assert_allclose(jax.jit(apply_layer)(x, weights), x[ROWS] @ weights, atol=1e-4)


@pytest.mark.parametrize(
    ("delta_count", "extra_values", "is_sparse"),
    [(MAX_COUNT, [], True), (MAX_COUNT + 1, [], False), (3, [7, 8], False), (3, [np.nan], False)],
)
def test_table_is_sparse_only_with_few_two_valued_deltas(delta_count, extra_values, is_sparse):
    x = make_inputs(np.random.default_rng(0), delta_count)
    x[: len(extra_values), -1] = extra_values
    assert jax.jit(sparse.build_table)(x).is_sparse == is_sparse


def apply_gathered_layer(x, weights):
    def apply_on_device(x, weights):
        rows = sparse.all_gather(
            CpuBackend(), sparse.SparseBatch(None, sparse.build_table(x, "d")), "d"
        )
        return sparse.multiply_rows(rows.table, ROWS, weights)

    mesh, replicated = jax.sharding.Mesh(np.array(jax.devices()[:1]), "d"), jax.P()
    specs = {"in_specs": replicated, "out_specs": replicated, "check_vma": False}
    return jax.shard_map(apply_on_device, mesh=mesh, **specs)(x, weights)


@pytest.mark.parametrize("layer", [apply_layer, apply_gathered_layer])
def test_multiply_rows_has_second_derivatives(layer):
    rng = np.random.default_rng(0)
    x, weights = make_inputs(rng, 10), rng.normal(size=(FEATURE_COUNT, 8)) / 20
    direction = rng.normal(size=weights.shape)

    def compute_directional_derivative(x, weights):
        return (jax.grad(lambda w: (layer(x, w) ** 2).sum() / 2)(weights) * direction).sum()

    gram = np.eye(ROW_COUNT)[ROWS].T @ np.eye(ROW_COUNT)[ROWS] @ np.float64(x)
    expected = gram @ (weights @ direction.T + direction @ weights.T), x.T @ gram @ direction
    actual = jax.jit(jax.grad(compute_directional_derivative, (0, 1)))(x, weights)
    chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=1e-2)
    weight_gradient = jax.jit(jax.grad(compute_directional_derivative, 1))(
        x, weights
    )  # the table has no tangent
    np.testing.assert_allclose(weight_gradient, expected[1], rtol=1e-3, atol=1e-2)


class DenseMLP(rlx.networks.MLP):
    """A subclass may read its observation, so it gets dense arrays."""


def make_trainers(env, normalize_obs):
    sizes = {"num_envs": 4, "rollout_length": 16, "num_epochs": 2, "normalize_obs": normalize_obs}
    ppo = rlx.PPO(env, network=rlx.networks.MLP((16,)), optimizer="sgd", learning_rate=0.1, **sizes)
    return ppo, ppo.replace(network=DenseMLP((16,)))


@pytest.mark.parametrize("name", ["Mining-10x10", "OneHotGrid"])
def test_board_rollout_is_compressed_except_for_mlp_subclass(name):
    env = OneHotGrid() if name == "OneHotGrid" else rlx.make(name, masks="paper")
    ppo, dense_ppo = make_trainers(env, normalize_obs=True)
    state = ppo.init(jax.random.key(0))

    @jax.jit
    def is_rollout_sparse(state):
        obs = rlx.ppo.update.collect_samples(ppo, state)[2].obs
        with enable_layer_kernels():
            assert dense_ppo.policy(state).compress_obs(obs) is obs
            return ppo.policy(state).compress_obs(obs).table.is_sparse

    with use_backend("cpu"):
        assert is_rollout_sparse(state)


@pytest.mark.parametrize(("normalize_obs", "is_vmapped"), [(True, False), (False, True)])
def test_sparse_update_matches_dense_update(normalize_obs, is_vmapped):
    ppo, dense_ppo = make_trainers(OneHotGrid(), normalize_obs)
    state = ppo.init(jax.random.key(0))
    if is_vmapped:
        states = jax.tree.map(lambda *x: jnp.stack(x), ppo.init(jax.random.key(1)), state)
        actual = jax.tree.map(lambda x: np.asarray(x)[1], jax.vmap(ppo.update)(states)[0].params)
    else:
        actual = ppo.update(state)[0].params
    chex.assert_trees_all_close(actual, dense_ppo.update(state)[0].params, atol=1e-5)
