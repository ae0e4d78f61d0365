import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import rlx
from rlx.ppo.random_inputs import get_next_key, sample_random_inputs, shuffle_minibatches
from rlx.ppo.settings import Settings
from rlx.spaces.base import convert_bits_to_uniform

BOX = rlx.spaces.Box(-1, 1, (2,))


def sample_minibatches(epochs, count, size):
    bits = np.random.default_rng(0).integers(2**32, size=(epochs, 2 * size + count), dtype="uint32")
    return jax.jit(shuffle_minibatches, static_argnums=1)(bits, count)


@settings(max_examples=6)
@given(st.integers(1, 9), st.integers(1, 40))
def test_shuffle_uses_every_sample_once_per_epoch(count, size):
    minibatches = sample_minibatches(3, count, size)
    assert (np.sort(minibatches.reshape(3, -1)) == np.arange(count * size)).all()


def test_shuffle_pairs_samples_as_often_as_uniform_permutation():
    count, size, epochs = 4, 32, 4000
    minibatches = sample_minibatches(epochs, count, size)
    minibatch = np.argsort(minibatches.reshape(epochs, -1)) // size
    np.testing.assert_allclose((minibatch == 0).mean(0), 1 / count, atol=0.03)
    pair_frequency = (minibatch[:, :, None] == minibatch[:, None, :]).mean(0)
    off_diagonal = pair_frequency[~np.eye(count * size, dtype=bool)]
    np.testing.assert_allclose(off_diagonal, (size - 1) / (count * size - 1), atol=0.035)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_inputs_are_independent_across_updates_and_devices(impl):
    def sample_two_updates(_):
        key = jax.random.key_data(jax.random.key(0))
        return [
            sample_random_inputs(Settings(), BOX, key_data, False, ("devices",))
            for key_data in (key, get_next_key(key))
        ]

    with jax.default_prng_impl(impl):
        updates = jax.jit(jax.vmap(sample_two_updates, axis_name="devices"))(jnp.arange(2))
    noise = np.concatenate([inputs.action_noise.reshape(2, -1) for inputs in updates])
    assert stats.kstest(noise.ravel(), stats.uniform.cdf).pvalue > 1e-3
    assert np.abs(np.corrcoef(noise) - np.eye(4)).max() < 4 / np.sqrt(noise.shape[1])
    keys = np.array([jax.random.key_data(keys) for inputs in updates for keys in inputs[:2]])
    assert len(np.unique(keys.reshape(-1, keys.shape[-1]), axis=0)) == 4 * Settings().batch_size


def test_extreme_bits_give_finite_noise():
    noise = convert_bits_to_uniform(np.array([0, 2**32 - 1], "uint32"))
    assert np.isfinite(np.log(-np.log(noise))).all()
    assert np.isfinite(BOX.choose_action(jnp.zeros(4), BOX.MASK, noise).choices).all()
