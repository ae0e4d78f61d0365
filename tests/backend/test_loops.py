import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlx.backend.cpu.loops import (
    MAX_PRODUCT_COUNT,
    MIN_THREADED_TRIALS,
    choose_vmap_batch_size,
    limit_vmap_batch_size,
)

RNG = np.random.default_rng(0)
PER_TRIAL, SHARED = RNG.normal(size=(2, 12, 5)), RNG.normal(size=(5, 3))


def make_limited_function(max_size):
    def compute_outputs(inputs):
        return {"product": inputs @ SHARED, "shared": jnp.sum(SHARED)}

    return lambda inputs: limit_vmap_batch_size(lambda: compute_outputs(inputs), max_size)


@pytest.mark.parametrize(("trial_count", "max_size"), [(12, 1), (12, 5), (12, 12), (11, 8)])
def test_limit_vmap_batch_size_preserves_results(trial_count, max_size):
    mapped, inputs = jax.vmap(make_limited_function(max_size)), PER_TRIAL[0, :trial_count]
    expected = {"product": inputs @ SHARED, "shared": np.full(trial_count, SHARED.sum())}
    chex.assert_trees_all_close(jax.jit(mapped)(inputs), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("trial_count", "max_size", "expected_size"), [(12, 5, 4), (12, 12, 12), (11, 8, 11)]
)
def test_limit_vmap_batch_size_uses_largest_suitable_divisor(trial_count, max_size, expected_size):
    batch_sizes = []

    def record_batch_size(x):
        batch_sizes.append(len(x))
        return x

    def call_host(x):
        return jax.pure_callback(record_batch_size, x, x, vmap_method="expand_dims")

    jax.vmap(lambda x: limit_vmap_batch_size(lambda: call_host(x), max_size))(
        jnp.ones(trial_count)
    ).block_until_ready()
    assert batch_sizes == [expected_size] * (trial_count // expected_size)


def test_choose_vmap_batch_size_is_one_only_with_dedicated_core():
    def choose_in_shard_map(product_count):
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "d")
        return jax.shard_map(
            lambda: jnp.int32(choose_vmap_batch_size(product_count)),
            mesh=mesh,
            in_specs=(),
            out_specs=jax.P(),
        )()

    small, large = MAX_PRODUCT_COUNT // 100, 2 * MAX_PRODUCT_COUNT
    assert choose_vmap_batch_size(small) == choose_in_shard_map(small) == 100
    assert (choose_vmap_batch_size(large), choose_in_shard_map(large)) == (MIN_THREADED_TRIALS, 1)


def test_limit_vmap_batch_size_works_without_vmap_and_nested():
    unbatched, nested = make_limited_function(2), jax.vmap(jax.vmap(make_limited_function(2)))
    np.testing.assert_allclose(
        unbatched(PER_TRIAL[0, 0])["product"], PER_TRIAL[0, 0] @ SHARED, atol=1e-5
    )
    np.testing.assert_allclose(nested(PER_TRIAL)["product"], PER_TRIAL @ SHARED, atol=1e-5)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_limit_vmap_batch_size_is_differentiable(derivative):
    gradient = jax.jit(
        derivative(lambda inputs: jax.vmap(make_limited_function(2))(inputs)["product"].sum())
    )(PER_TRIAL[0])
    np.testing.assert_allclose(gradient, np.tile(SHARED.sum(1), (12, 1)), atol=1e-5)
