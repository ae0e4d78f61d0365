import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

import rlx
from rlx.masking import masked_quantile

T, F = True, False
logit_arrays = arrays(np.float32, 7, elements=st.floats(-50, 50, width=32))
mask_arrays = arrays(bool, 7).filter(np.any)


@pytest.mark.parametrize(
    ("mask", "gradient"),
    [([T, T, T, T], [3 / 4, -1 / 4, -1 / 4, -1 / 4]), ([T, T, F, T], [2 / 3, -1 / 3, 0, -1 / 3])],
)
def test_masked_log_softmax_gradient_matches_paper_example(variant, mask, gradient):
    compute_gradient = variant(jax.grad(lambda x: rlx.masked_log_softmax(x, jnp.array(mask))[0]))
    chex.assert_trees_all_close(compute_gradient(jnp.ones(4)), jnp.array(gradient), atol=1e-6)


@pytest.mark.parametrize("illegal_logit", [0.0, 1e38, np.inf, -np.inf, np.nan])
def test_masked_functions_ignore_illegal_logit(variant, illegal_logit):
    mask = jnp.array([T, T, F])

    def sum_outputs(logits):
        return (
            rlx.masked_entropy(logits, mask)
            + rlx.masked_log_softmax(logits, mask)[0]
            + rlx.masked_kl(logits, 2 * logits, mask)
        )

    logits = jnp.array([0.0, 0.0, illegal_logit])
    chex.assert_trees_all_close(variant(rlx.masked_entropy)(logits, mask), np.log(2))
    gradient = variant(jax.grad(sum_outputs))(logits)
    chex.assert_trees_all_close(gradient, jnp.array([0.5, -0.5, 0.0]), atol=1e-6)
    assert gradient[2] == 0


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_masked_functions_return_legal_action_for_extreme_logits(variant, dtype):
    rng = np.random.default_rng(0)
    mask = rng.random((200, 5000)) < 0.002
    mask[:, 4321] = True
    largest = float(jnp.finfo(dtype).max)
    logits = jnp.asarray(np.where(mask, -largest * rng.random(mask.shape), largest), dtype)
    log_probs = variant(rlx.masked_log_softmax)(logits, mask)
    chex.assert_type(log_probs, jnp.float32)
    assert (np.exp(log_probs)[~mask] == 0).all()
    rows = np.arange(200)
    assert mask[rows, variant(rlx.masked_sample)(jax.random.key(0), logits, mask)].all()
    assert mask[rows, variant(rlx.masked_greedy)(logits, mask)].all()


@pytest.mark.parametrize("non_finite", [-np.inf, np.inf, np.nan])
def test_masked_functions_return_legal_action_for_non_finite_logits(variant, non_finite):
    logits, mask = jnp.array([5.0, non_finite, non_finite]), jnp.array([F, T, T])
    assert variant(rlx.masked_greedy)(logits, mask) > 0
    assert variant(rlx.masked_sample)(jax.random.key(0), logits, mask) > 0


@given(logit_arrays, mask_arrays, st.sampled_from([0.0, 0.5, 1 - 2**-24]))
def test_masked_quantile_is_legal_at_interval_bounds(logits, mask, uniform):
    assert mask[jax.jit(masked_quantile)(np.float32(uniform), logits, mask)]


def test_masked_kl_is_finite_for_tiny_probabilities(variant):
    kl = variant(rlx.masked_kl)(jnp.array([0.0, -100]), jnp.array([0.0, -110]), jnp.array([T, T]))
    chex.assert_trees_all_close(kl, 0.0, atol=1e-30)


@pytest.mark.parametrize("dtype", [bool, jnp.int8, jnp.float32])
def test_masked_log_softmax_accepts_any_mask_dtype(variant, dtype):
    log_probs = variant(rlx.masked_log_softmax)(jnp.zeros(3), jnp.array([1, 0, 1], dtype))
    chex.assert_trees_all_close(jnp.exp(log_probs), jnp.array([0.5, 0, 0.5]))


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize(
    "function", [rlx.masked_log_softmax, rlx.masked_entropy, rlx.masked_greedy]
)
def test_masked_functions_report_both_shapes_for_wrong_mask_length(variant, function, length):
    with pytest.raises(ValueError, match=rf"\({length},\).*\(3,\)"):
        variant(function)(jnp.zeros(3), jnp.ones(length, bool))


@given(logit_arrays, logit_arrays, mask_arrays)
def test_masked_functions_match_float64_on_legal_actions(logits, other_logits, mask):
    log_p = special.log_softmax(logits[mask].astype(np.float64))
    log_q = special.log_softmax(other_logits[mask].astype(np.float64))
    actual = np.asarray(jax.jit(rlx.masked_log_softmax)(logits, mask))
    np.testing.assert_allclose(actual[mask], log_p, atol=2e-5)
    assert (actual[~mask] == -np.inf).all()
    entropy, kl = stats.entropy(np.exp(log_p)), np.exp(log_p) @ (log_p - log_q)
    np.testing.assert_allclose(jax.jit(rlx.masked_entropy)(logits, mask), entropy, atol=1e-5)
    np.testing.assert_allclose(jax.jit(rlx.masked_kl)(logits, other_logits, mask), kl, atol=1e-4)


def test_masked_sample_follows_masked_distribution():
    rng = np.random.default_rng(0)
    logits, mask = rng.normal(size=40).astype(np.float32), rng.random(40) < 0.5
    samples = jax.jit(rlx.masked_sample)(jax.random.key(0), np.tile(logits, (50_000, 1)), mask)
    counts = np.bincount(samples, minlength=40)
    assert counts[~mask].sum() == 0
    expected = 50_000 * special.softmax(logits[mask].astype(np.float64))
    assert stats.chisquare(counts[mask], expected).pvalue > 1e-3
