"""Compares composite spaces with an enumeration in float64."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import rlx
from rlx.spaces import Box, Dependent, Dict, Discrete, Each, Joint, MultiDiscrete, Tuple
from tests.policy.helpers import make_random_policy
from tests.spaces.helpers import call_jitted, score_actions

KEY = jax.random.key(0)
T, F = True, False
JOINT_MASKS = np.array([[[T, F, F], [F, T, T]], [[T, T, F], [F, F, T]], [[F, F, F], [F, F, F]]])


def mask_above_first(mask, earlier):
    return mask & (jnp.arange(3) > earlier[0]) if earlier else mask


def compute_softmax(logits, legal):
    """Return the masked softmax. An empty `legal` gives choice 0 probability 1."""
    legal = legal if legal.any() else np.arange(len(legal)) == 0
    return special.softmax(np.where(legal, logits, -np.inf))


def enumerate_joint(logits, mask):
    first = compute_softmax(logits[:2], mask.any(1))
    return np.array([first[a] * compute_softmax(logits[2:], mask[a]) for a in range(2)])


def enumerate_dependent(logits, mask):
    first = compute_softmax(logits[:3], mask)
    return np.array(
        [first[a] * compute_softmax(logits[3:], mask & (np.arange(3) > a)) for a in range(3)]
    )


def multiply_tables(*tables):
    return np.prod(np.meshgrid(*map(np.ravel, tables), indexing="ij"), 0).ravel()


UNIT_MASKS = np.array([[T, T, T], [F, T, T]])
CASES = {
    "each joint": (
        Each(Joint((2, 3)), 3),
        JOINT_MASKS,
        lambda x: multiply_tables(*map(enumerate_joint, x.reshape(3, 5), JOINT_MASKS)),
        [np.reshape(a, (3, 2)) for a in itertools.product(*[range(2), range(3)] * 3)],
    ),
    "dict of each": (
        Dict(kind=Discrete(2, start=5), units=Each(Dependent((3, 3), mask_above_first), 2)),
        {"kind": np.array([T, T]), "units": UNIT_MASKS},
        lambda x: multiply_tables(
            special.softmax(x[:2]), *map(enumerate_dependent, x[2:].reshape(2, 6), UNIT_MASKS)
        ),
        [
            {"kind": np.int32(5 + kind), "units": np.reshape(rest, (2, 2))}
            for kind, *rest in itertools.product(range(2), *[range(3)] * 4)
        ],
    ),
    "combinations": (
        Each(Joint((2, 3)), 2).with_parametrization(scaled=True, combined=True),
        JOINT_MASKS[:2],
        lambda x: multiply_tables(
            *map(compute_softmax, x.reshape(2, 6), JOINT_MASKS[:2].reshape(2, 6))
        ),
        [np.reshape(a, (2, 2)) for a in itertools.product(*[range(2), range(3)] * 2)],
    ),
}


def assert_distribution(space, logits, mask, actions, expected=None):
    def score_action(action):
        decision = space.judge(mask, action)
        is_dead_end = space.choose_action(logits, mask, None).dead_end
        # The entry of an inactive head is 0, so any other value duplicates an action.
        duplicates = (
            s.sum_heads(~s.head.is_active(s.legal) & (s.choice != 0)) for s in decision.stacks
        )
        log_prob = score_actions(space, logits, decision)[0]
        return log_prob, decision.illegal, sum(duplicates) > 0, is_dead_end

    stacked = jax.tree.map(lambda *x: np.stack(x), *actions)
    log_prob, is_illegal, is_duplicate, dead_end = jax.jit(jax.vmap(score_action))(stacked)
    assert not dead_end.any()
    probs = np.where(is_duplicate, 0, np.exp(np.asarray(log_prob, float)))
    assert not probs[np.asarray(is_illegal)].any()
    np.testing.assert_allclose(probs.sum(), 1, atol=1e-5)
    if expected is not None:
        np.testing.assert_allclose(probs, expected, atol=1e-6)

    def sample_action(noise):
        return space.to_action(space.choose_action(logits, mask, noise).choices)

    def encode_actions(batch):
        rows = np.hstack([np.reshape(x, (len(x), -1)) for x in jax.tree.leaves(batch)])
        return rows @ 8 ** np.arange(rows.shape[1])

    samples = call_jitted(
        lambda key: jax.vmap(sample_action)(space.sample_noise(key, (20_000,))), KEY
    )
    counts = (encode_actions(samples)[:, None] == encode_actions(stacked)).sum(0)
    assert counts[probs > 0].sum() == 20_000
    assert stats.chisquare(counts[probs > 0], 20_000 * probs[probs > 0] / probs.sum()).pvalue > 1e-3


@pytest.mark.parametrize("case", CASES)
def test_composite_probabilities_and_samples_match_enumeration(case):
    space, mask, expected, actions = CASES[case]
    logits = np.random.default_rng(0).normal(size=space.num_logits) / 2
    assert_distribution(space, jnp.asarray(logits), mask, actions, expected(logits))


def test_conditioned_heads_form_distribution():
    space, mask, _, actions = CASES["dict of each"]

    class ConstantEnv(rlx.Env):
        action_space = space

        def reset(self, key):
            return 0, rlx.TimeStep(jnp.ones(2), mask)

        def step(self, key, state, action):
            return self.reset(key)

    policy = make_random_policy(ConstantEnv(), rlx.networks.MLP((4,)))
    outputs = policy.forward(jnp.ones(2))[0]
    logits = policy.get_head_logits(outputs)
    assert_distribution(space, logits, mask, actions)
    conditioned = call_jitted(jax.vmap(lambda kind: logits((kind,))), np.arange(2))
    assert np.ptp(conditioned, axis=0).max() > 0.05
    with pytest.raises(ValueError, match="depend on earlier choices"):
        policy.logits(jnp.ones(2))


def test_mixed_action_is_product_of_categorical_and_gaussian():
    space = Dict(force=Box(-9, 9, (2,)), kind=Discrete(3)).with_parametrization(
        scaled=False, combined=False
    )
    logits, mask = np.array([0.1, 2.0, -0.4, 1.0, -1.0, 0.3, -0.2]), {"kind": np.array([T, F, T])}
    action = {"kind": jnp.int32(2), "force": jnp.array([0.5, 0.0])}
    normal, probs = (
        stats.norm(logits[3:5], np.exp(logits[5:])),
        compute_softmax(logits[:3], mask["kind"]),
    )
    expected = (
        np.log(probs[2]) + normal.logpdf([0.5, 0]).sum(),
        stats.entropy(probs) + normal.entropy().sum(),
    )
    actual = call_jitted(lambda x: score_actions(space, x, space.judge(mask, action)), logits)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert call_jitted(lambda: space.sample(KEY, {"kind": np.zeros(3, bool)}).dead_end)


@settings(max_examples=6)
@given(st.lists(st.sampled_from([1, 2, 5, 18]), min_size=1, max_size=20), st.integers(1, 18))
def test_large_multi_discrete_preserves_head_order(pattern, repeat_count):
    sizes, rng = pattern * repeat_count, np.random.default_rng(0)
    space = MultiDiscrete(sizes, start=-1)
    logits, mask = rng.normal(size=sum(sizes)), rng.random(sum(sizes)) < 0.7
    probs = list(
        map(compute_softmax, *(np.split(x, np.cumsum(sizes)[:-1]) for x in (logits, mask)))
    )

    @jax.jit
    def select_greedy(logits, mask):
        action = space.to_action(space.choose_action(logits, mask, None).choices)
        log_prob = score_actions(space, logits, space.judge(mask, action))[0]
        return action, log_prob, space.join_logits(space.split_logits(logits))

    action, log_prob, joined = select_greedy(logits, mask)
    assert action.tolist() == [x.argmax() - 1 for x in probs]
    np.testing.assert_allclose(log_prob, sum(np.log(x.max()) for x in probs), rtol=1e-4)
    np.testing.assert_allclose(joined, logits, rtol=1e-6)
    assert len(space.heads) <= 16


def test_each_allows_all_units_inactive_but_rejects_additive_mask():
    space = Each(Discrete(2), 2)
    assert not call_jitted(lambda: space.sample(KEY, np.zeros((2, 2), bool)).dead_end)
    additive = np.array([[0, -np.inf], [0, 0]])
    assert jax.jit(space.sample)(KEY, additive).dead_end
    with pytest.raises(ValueError, match="other than 0 and 1"):
        space.sample(KEY, additive)


def test_tuple_of_each_box_returns_expected_shapes():
    space = Tuple([Each(Box(2, 3, (1,)), 4), Discrete(2)])
    mask = Box.MASK, np.array([F, T])
    forces, kind = call_jitted(lambda: space.to_action(space.sample(KEY, mask).choices))
    chex.assert_shape(forces, (4, 1))
    assert kind == 1 and 2 <= forces.min() <= forces.max() <= 3


@pytest.mark.parametrize(
    ("make_space", "message"),
    [
        (lambda: Each(Discrete(2), 0), "count must be"),
        (lambda: Each(3, 2), "one of rlx.spaces"),
        (Dict, "at least one part"),
        (lambda: Each(Discrete(2), 3).sample(KEY, np.ones(2, bool)), "leading axis of 3 units"),
        (lambda: Dict(a=Discrete(2)).sample(KEY, {"b": np.ones(2, bool)}), "an entry for 'a'"),
    ],
)
def test_composite_rejects_invalid_space_or_mask(make_space, message):
    with pytest.raises(ValueError, match=message):
        make_space()
