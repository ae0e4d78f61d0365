import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import rlx
from rlx import masking, spaces
from tests.spaces.helpers import call_jitted, score_actions

KEY = jax.random.key(0)
T, F = True, False


@pytest.mark.parametrize(
    ("make_space", "message"),
    [
        (lambda: spaces.Box(1, -1, (2,)), "low <= high"),
        (lambda: spaces.Box(np.nan, 1, (2,)), "low <= high"),
        (lambda: spaces.Box(0, 1, 2), "tuple of sizes"),
        (lambda: spaces.Discrete(2.7), "only integers"),
        (lambda: spaces.Discrete((2, 3)), "n must be one integer"),
        (lambda: spaces.Joint(("2", "3")), "only integers"),
        (lambda: spaces.MultiDiscrete((2, 3), shape=(3,)), "shape must have 2 elements"),
    ],
)
def test_space_rejects_invalid_arguments(make_space, message):
    with pytest.raises(ValueError, match=message):
        make_space()


@jax.jit
def is_dead_end(second_mask):
    return spaces.MultiDiscrete((2, 3)).sample(KEY, (np.ones(2), second_mask)).dead_end


@pytest.mark.parametrize("mask", [[-np.inf, 0, 0], [-1e9, 0, 0], [0, 1, 2], [2, 1, -1]])
def test_non_binary_mask_raises_or_is_empty_under_jit(mask):
    with pytest.raises(ValueError, match="other than 0 and 1"):
        rlx.masked_sample(KEY, np.zeros(3), np.array(mask))
    assert (jax.jit(rlx.masked_log_softmax)(np.zeros(3), np.array(mask)) == -np.inf).all()
    assert is_dead_end(np.array(mask))


def test_multi_discrete_applies_start_and_shape():
    space = spaces.MultiDiscrete((2, 3), start=(5, -1), shape=(2, 1))
    flat_mask = np.array([F, T, T, F, F])
    action = call_jitted(lambda: space.to_action(space.sample(KEY, flat_mask).choices))
    assert action.tolist() == [[6], [-1]]
    assert not call_jitted(
        lambda: masking.judge(space, (flat_mask[:2], flat_mask[2:]), action).illegal
    )
    assert call_jitted(lambda: masking.judge(space, flat_mask, jnp.array([[1], [0]])).illegal)


@pytest.mark.parametrize(
    ("low", "high", "mean", "std"),
    [
        (0, 1000, 500, 500),
        (-1e-3, 1e-3, 0, 1e-3),
        (50, np.inf, 51, 1),
        (np.finfo("f").min, np.finfo("f").max, 0, 1),
    ],
)
def test_box_initial_distribution_matches_bounds(low, high, mean, std):
    space, logits = spaces.Box(low, high, (1,)), np.zeros(2, np.float32)

    def sample_and_score(noise):
        decision = space.choose_action(logits, space.MASK, noise)
        return decision.choices[0][0], score_actions(space, logits, decision)[0]

    noise = call_jitted(lambda key: space.sample_noise(key, (2000,)), KEY)
    actions, log_prob = call_jitted(jax.vmap(sample_and_score), noise)
    actions, normal = np.asarray(actions, float), stats.norm(mean, std)
    assert stats.kstest(actions, normal.cdf).pvalue > 1e-3
    np.testing.assert_allclose(log_prob, normal.logpdf(actions), atol=1e-4)


@given(st.floats(-1e6, 1e6), st.floats(1, 1e6))
def test_box_clips_to_bounds_not_representable_in_float32(low, width):
    clipped = np.asarray(
        spaces.Box(low, low + width, (2,)).to_action((np.array([-9e9, 9e9], "f"),)), float
    )
    assert low <= clipped[0] <= clipped[1] <= low + width
    np.testing.assert_allclose(clipped, [low, low + width], rtol=2e-7, atol=1e-37)
