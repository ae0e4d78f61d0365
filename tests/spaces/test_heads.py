import itertools
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from rlx import masking, spaces
from tests.spaces.helpers import call_jitted, score_actions

T, F = True, False


def sample_decisions(space, logits, mask, count, variant=jax.jit):
    noise = call_jitted(lambda: space.sample_noise(jax.random.key(0), (count,)))
    return variant(jax.vmap(partial(space.choose_action, logits, mask)))(noise)


def compute_probability(space, logits, mask, action):
    decision = masking.judge(space, mask, jnp.array(action))
    return jnp.exp(score_actions(space, logits, decision)[0])


def test_inactive_head_has_no_probability_entropy_or_gradient(variant):
    space, mask = spaces.MultiDiscrete((3, 3)), (jnp.array([T, T, F]), jnp.array([F, F, F]))
    decision = call_jitted(space.sample, jax.random.key(0), mask)
    assert not decision.illegal
    assert not decision.dead_end
    assert decision.choices[1] == 0
    compute_scores = variant(lambda x: score_actions(space, x, decision))
    chex.assert_trees_all_close(compute_scores(jnp.zeros(6)), (-np.log(2), np.log(2)))
    gradient = jax.grad(lambda x: sum(compute_scores(x)))(jnp.arange(6.0))
    chex.assert_trees_all_equal(gradient[2:], jnp.zeros(4))


def test_decision_is_dead_end_when_all_masks_are_empty():
    space, mask = spaces.MultiDiscrete((3, 20)), (jnp.zeros(3, bool), jnp.zeros(20, bool))
    assert call_jitted(lambda: space.sample(jax.random.key(0), mask).dead_end)


def test_joint_never_samples_illegal_combination(variant):
    space, mask = spaces.Joint((2, 3)), jnp.array([[T, F, F], [F, T, T]])
    get_probability = variant(partial(compute_probability, space, jnp.zeros(5), mask))
    chex.assert_trees_all_close(
        [get_probability(a) for a in ([0, 0], [1, 1], [1, 2])], [0.5, 0.25, 0.25]
    )
    pairs, counts = np.unique(
        np.transpose(sample_decisions(space, jnp.zeros(5), mask, 8000, variant).choices),
        axis=0,
        return_counts=True,
    )
    assert pairs.tolist() == [[0, 0], [1, 1], [1, 2]]
    assert stats.chisquare(counts, [4000, 2000, 2000]).pvalue > 1e-3
    assert masking.judge(space, mask, jnp.array([0, 1])).illegal


def test_joint_entropy_gradient_favors_larger_branch():
    space, mask = spaces.Joint((2, 3)), jnp.array([[T, F, F], [F, T, T]])

    def compute_entropy(logits, action):
        return score_actions(space, logits, masking.judge(space, mask, action))[1]

    differentiate = jax.jit(jax.vmap(jax.value_and_grad(compute_entropy), (None, 0)))
    values, gradients = differentiate(jnp.zeros(5), jnp.array([[0, 0], [1, 1], [1, 2]]))
    probs = np.array([0.5, 0.25, 0.25])
    np.testing.assert_allclose(probs @ values, stats.entropy(probs), atol=1e-6)
    np.testing.assert_allclose(
        probs @ gradients, np.log(2) / 4 * np.array([-1, 1, 0, 0, 0]), atol=1e-6
    )


def test_multi_discrete_matches_product_of_softmaxes():
    rng = np.random.default_rng(1)
    space = spaces.MultiDiscrete((20, 2, 20, 5, 17))
    logits = rng.normal(size=space.num_logits).astype(np.float32)
    mask = tuple(np.append(rng.random(size - 2) < 0.5, [T, T]) for size in space.sizes)
    decisions = sample_decisions(space, logits, mask, 20_000)
    all_choices = jax.device_get(call_jitted(lambda x: x.choices, decisions))
    log_prob, entropy = np.zeros(20_000), 0.0
    for head, head_logits in enumerate(np.split(logits, np.cumsum(space.sizes)[:-1])):
        probs = special.softmax(np.where(mask[head], head_logits.astype(np.float64), -np.inf))
        choices = all_choices[head]
        counts = np.bincount(choices, minlength=len(head_logits))
        assert stats.chisquare(counts[mask[head]], 20_000 * probs[mask[head]]).pvalue > 1e-3
        log_prob += np.log(probs[choices])
        entropy += stats.entropy(probs)
    actual = call_jitted(partial(score_actions, space), np.tile(logits, (20_000, 1)), decisions)
    np.testing.assert_allclose(actual[0], log_prob, atol=1e-5)
    np.testing.assert_allclose(actual[1], entropy, atol=1e-5)
    assert abs(np.corrcoef(all_choices[0], all_choices[2])[0, 1]) < 0.03


def test_dependent_probabilities_sum_to_one_with_inactive_head():
    def mask_second_head(mask, earlier):
        return (earlier[0] == 1) & mask if earlier else jnp.ones(2, bool)

    space, mask = spaces.Dependent((2, 3), mask_second_head), jnp.array([T, F, T])
    logits = jnp.array([0.3, -0.2, 1.0, 2.0, 3.0])
    get_probability = jax.jit(partial(compute_probability, space, logits, mask))
    total = sum(get_probability(action) for action in ([0, 0], [1, 0], [1, 2]))
    is_illegal = jax.jit(lambda action: masking.judge(space, mask, jnp.array(action)).illegal)
    chex.assert_trees_all_close(total, 1.0)
    pairs = itertools.product(range(2), range(3))
    assert list(filter(is_illegal, pairs)) == [(1, 1)]


@pytest.mark.parametrize("action", [-1, 3])
def test_judge_rejects_action_out_of_range(action):
    assert masking.judge(spaces.Discrete(3), jnp.ones(3, bool), jnp.array(action)).illegal


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (spaces.Discrete(3), jnp.ones(1, bool), r"\(1,\).*\(3,\)"),
        (spaces.MultiDiscrete((2, 3)), (jnp.ones(2), jnp.ones(4)), r"\(4,\).*\(3,\)"),
        (spaces.MultiDiscrete((2, 3)), (jnp.ones(2),), "each of 2 heads"),
    ],
)
def test_sample_rejects_mask_of_wrong_shape(space, mask, message):
    with pytest.raises(ValueError, match=message):
        space.sample(jax.random.key(0), mask)


def test_gaussian_head_matches_scipy():
    space, logits = spaces.Box(-1, 1, (2,)), jnp.array([0.5, -2.0, 0.1, -1.0])
    decisions = sample_decisions(space, logits, spaces.Box.MASK, 5000)
    normal = stats.norm([0.5, -2.0], np.exp([0.1, -1.0]))
    log_prob, entropy = call_jitted(
        partial(score_actions, space), np.tile(logits, (5000, 1)), decisions
    )
    np.testing.assert_allclose(log_prob, normal.logpdf(decisions.choices[0]).sum(1), atol=1e-4)
    np.testing.assert_allclose(entropy, normal.entropy().sum(), rtol=1e-5)
    assert stats.kstest(normal.cdf(decisions.choices[0]).ravel(), "uniform").pvalue > 1e-3
    assert np.abs(call_jitted(jax.vmap(space.to_action), decisions.choices)).max() == 1
    assert not decisions.illegal.any()
    assert not decisions.dead_end.any()


@pytest.mark.parametrize(
    ("regime", "old", "new"),
    [
        ("masked", 1 / 2, 1 / 2),
        ("naive", 1 / 4, 1 / 4),
        ("none", 1 / 12, 1 / 12),
        ("off-policy", 1 / 2, 1 / 4),
    ],
)
def test_score_with_regime_masks_expected_probabilities(regime, old, new):
    space, mask = spaces.MultiDiscrete((4, 3)), (jnp.array([T, T, F, F]), jnp.array([F, F, F]))
    decision = masking.judge(space, mask, jnp.array([1, 0]))
    score = call_jitted(partial(space.score_with_regime, regime), jnp.zeros(7), decision)
    chex.assert_trees_all_close(jnp.exp(score.old_log_prob), old)
    chex.assert_trees_all_close(jnp.exp(score.log_prob), new)
