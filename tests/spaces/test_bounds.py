"""Bounds as masks of continuous actions. With `pytest -s`, the worst errors are printed."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import rlx
from rlx.checks.findings import CheckError
from rlx.networks import MLP
from rlx.spaces import Bounds, Box, Dict, Discrete, Each, Tuple
from tests.policy.helpers import make_random_policy
from tests.spaces.helpers import call_jitted

KEY = jax.random.key(0)
INF, NAN = np.inf, np.nan
REAL_LINE = Box(-INF, INF, ())  # its logits are the mean and the log standard deviation
UNIT = Box(-1, 1, ())  # likewise
CASE_COUNT = 1000
MIN_FRACTION = 2.0**-24  # the smallest value of `sample_noise`
INTERVALS = {  # the ranges of the lower bound's distance from the mean and of the width, in std
    "central": ((-4, 3), (0.05, 10)),
    "wide": ((-12, 0), (5, 50)),
    "narrow": ((-8, 8), (1e-5, 0.05)),
    "near tail": ((1, 10), (0.01, 10)),
    "far tail": ((10, 1e4), (1e-5, 10)),
    "one-sided": ((-8, 8), None),
    "one-sided far tail": ((10, 1e4), None),
}


def sample_range(rng, low, high):
    """Sample CASE_COUNT values, log-uniformly if the range is positive."""
    if low > 0:
        return np.exp(rng.uniform(np.log(low), np.log(high), CASE_COUNT))
    return rng.uniform(low, high, CASE_COUNT)


def sample_cases(name):
    """Return logits, bounds and fractions. Half of the intervals are mirrored."""
    rng, (distances, widths) = np.random.default_rng(0), INTERVALS[name]
    log_std, distance = sample_range(rng, -9, 4), sample_range(rng, *distances)
    std, sign = np.exp(log_std), rng.choice([-1, 1], CASE_COUNT)
    width = sample_range(rng, *widths) if widths else INF
    # The interval is near 0, where float32 resolves the distribution.
    start = std * rng.normal(size=CASE_COUNT) * np.minimum(width, 1 / (1 + abs(distance)))
    low, high = np.sort(sign * np.array([start, start + std * width], np.float32), 0)
    logits = np.stack([sign * (start - std * distance), log_std], -1)
    fraction = rng.uniform(size=CASE_COUNT)
    extreme = MIN_FRACTION * (2 * rng.integers(4, size=100) + 1)
    fraction[:200] = np.concatenate([extreme, 1 - extreme])
    return jax.tree.map(np.float32, (logits, Bounds(low, high), fraction))


@jax.jit
@jax.vmap
def evaluate_cases(logits, bounds, fraction):
    """Return the quantile, its log-density with the entropy [2], and their Jacobian [2, 2]."""
    decision = REAL_LINE.choose_action(logits, bounds, fraction[None])

    def compute_scores(logits):
        return jnp.concatenate(REAL_LINE.score_decision(logits, decision))

    action = REAL_LINE.to_action(decision.choices)
    return action, compute_scores(logits), jax.jacrev(compute_scores)(logits)


def make_reference(logits, bounds):
    """Return SciPy's truncated normal distribution, in float64."""
    mean, std = np.float64(logits[..., 0]), np.exp(np.float64(logits[..., 1]))
    return stats.truncnorm(*((np.float64(x) - mean) / std for x in bounds), mean, std)


def integrate_reference(logits, bounds, action):
    """Return the entropy and the Jacobian by Simpson's rule in float64.

    SciPy's closed forms of the entropy and the moments cancel in narrow intervals and in tails.
    """
    reference = make_reference(logits, bounds)
    low, high, mean, std = reference.args
    mode = np.clip(0, low, high)
    radius = np.minimum(9, 40 / np.maximum(abs(mode), 1))
    start, end = np.maximum(low - mode, -radius), np.minimum(high - mode, radius)
    offset = np.linspace(start, end, 1001)
    energy = offset * (offset / 2 + mode)  # z² / 2 minus a constant
    density, spacing = np.exp(-energy), (end - start) / 1000
    total = integrate.simpson(density, axis=0)

    def compute_mean(x):
        return integrate.simpson(x * density, axis=0) / total

    def compute_unnormalized_gradients(offset):
        return offset / std, offset * (offset + 2 * mode)

    on_grid = compute_unnormalized_gradients(offset)
    at_action = compute_unnormalized_gradients((np.float64(action) - mean) / std - mode)
    jacobian = [
        [x - compute_mean(grid) for x, grid in zip(at_action, on_grid, strict=True)],
        [compute_mean((energy - compute_mean(energy)) * grid) for grid in on_grid],
    ]
    return np.log(total * spacing * std) + compute_mean(energy), np.moveaxis(jacobian, -1, 0)


def assert_small_error(label, error, tolerance):
    print(f"\n{label}: {np.max(error):.1e}", end="")
    assert np.max(error) < tolerance, label


@pytest.mark.parametrize("name", INTERVALS)
def test_scores_and_gradients_match_float64(name):
    logits, bounds, fraction = sample_cases(name)
    action, scores, jacobian = jax.device_get(evaluate_cases(logits, bounds, fraction))
    log_density = make_reference(logits, bounds).logpdf(np.float64(action))
    entropy, expected = integrate_reference(logits, bounds, action)
    assert_small_error(f"{name}, log-density", abs(scores[:, 0] - log_density), 2e-5)
    assert_small_error(f"{name}, entropy", abs(scores[:, 1] - entropy), 1e-5)
    # The derivative with respect to the mean is measured per standard deviation.
    scale = np.stack([np.exp(logits[:, 1]), np.ones(CASE_COUNT)], -1)[:, None]
    error = abs(jacobian - expected) * scale / np.maximum(abs(expected) * scale, 1)
    assert_small_error(f"{name}, log-density gradient", error[:, 0], 2e-5)
    assert_small_error(f"{name}, entropy gradient", error[:, 1], 1e-4)


@pytest.mark.parametrize("name", INTERVALS)
def test_quantile_inverts_float64_cdf(name):
    logits, bounds, fraction = sample_cases(name)
    action = np.float64(evaluate_cases(logits, bounds, fraction)[0])
    error = abs(make_reference(logits, bounds).cdf(action) - fraction)
    assert_small_error(f"{name}, CDF at the quantile", error, 1e-5)


def test_infinite_bounds_give_normal_distribution():
    logits, _, fraction = sample_cases("central")
    bounds = Bounds(*np.full((2, CASE_COUNT), [[-INF], [INF]], np.float32))
    action, scores, _ = jax.device_get(evaluate_cases(logits, bounds, fraction))
    reference = stats.norm(np.float64(logits[:, 0]), np.exp(np.float64(logits[:, 1])))
    np.testing.assert_allclose(reference.cdf(action), fraction, atol=1e-5)
    np.testing.assert_allclose(scores[:, 0], reference.logpdf(action), atol=2e-5)
    np.testing.assert_allclose(scores[:, 1], reference.entropy(), atol=1e-5)


@pytest.mark.parametrize("name", ["central", "far tail"])
def test_equal_bounds_fix_action_with_zero_scores_and_gradients(name):
    logits, (low, _), fraction = sample_cases(name)
    action, scores, jacobian = evaluate_cases(logits, Bounds(low, low), fraction)
    np.testing.assert_array_equal(action, low)
    np.testing.assert_array_equal(scores, 0)
    np.testing.assert_array_equal(jacobian, 0)


def sample_extreme_cases(rng):
    """Return logits, bounds and fractions over many orders of magnitude."""
    mean, start = rng.normal(size=(2, CASE_COUNT)) * 10 ** rng.uniform(-3, 6, (2, CASE_COUNT))
    width = sample_range(rng, 1e-9, 1e4) * rng.choice([0, 1, 1, 1, INF], CASE_COUNT)
    ends = rng.choice([-1, 1], CASE_COUNT) * np.array([start, start + width])
    logits = np.stack([mean, sample_range(rng, -12, 7)], -1)
    fraction = sample_range(rng, -0.05, 1.05).clip(MIN_FRACTION, 1 - MIN_FRACTION)
    return jax.tree.map(np.float32, (logits, Bounds(*np.sort(ends, 0)), fraction))


def test_million_samples_stay_within_bounds(optimized):
    rng = np.random.default_rng(0)

    @jax.jit
    @jax.vmap
    def sample_action(logits, bounds, fraction):
        return REAL_LINE.to_action(REAL_LINE.choose_action(logits, bounds, fraction[None]).choices)

    for _ in range(1_000_000 // CASE_COUNT):
        logits, bounds, fraction = sample_extreme_cases(rng)
        action = np.asarray(sample_action(logits, bounds, fraction))
        assert ((bounds.low <= action) & (action <= bounds.high) & np.isfinite(action)).all()


def test_scores_and_gradients_are_finite_in_extreme_cases():
    rng = np.random.default_rng(0)
    for _ in range(30):
        assert all(np.isfinite(x).all() for x in evaluate_cases(*sample_extreme_cases(rng)))


def sample_actions(space, mask, logits=None, use_mask=True):
    """Return 200 decisions with their actions, log-probabilities and entropies per unit."""
    logits = np.zeros(space.num_logits, np.float32) if logits is None else np.float32(logits)

    def sample_action(noise):
        decision = space.choose_action(logits, mask, noise, use_mask)
        return decision, space.to_action(decision.choices), *space.score_decision(logits, decision)

    noise = np.random.default_rng(0).uniform(1e-6, 1 - 1e-6, (200, space.noise_size))
    return jax.device_get(call_jitted(jax.vmap(sample_action), np.float32(noise)))


def get_flags(decision):
    return jax.device_get(call_jitted(lambda x: (x.illegal, x.dead_end), decision))


def test_box_truncates_scaled_gaussian_to_intersection_with_bounds():
    space, mask = Box([0, -4], [10, 0], (2,)), Bounds(np.array([2.0, -9.0]), np.array([INF, -1.0]))
    _, action, log_prob, entropy = sample_actions(space, mask, [0.2, -0.5, -1.0, 0.5])
    parameters = np.array([[6, np.log(5) - 1], [-3, np.log(2) + 0.5]])
    reference = make_reference(parameters, Bounds([2, -4], [10, -1]))
    np.testing.assert_allclose(log_prob[:, 0], reference.logpdf(action).sum(-1), atol=1e-5)
    np.testing.assert_allclose(entropy, reference.entropy().sum(), atol=1e-5)


@pytest.mark.parametrize("mask", [Bounds(0, 0.5), (0, 0.5), [0, 0.5], {"high": 0.5, "low": 0}])
def test_greedy_action_is_mean_clipped_to_bounds_in_any_format(mask):
    space, logits = Box(-1, 1, (3,)), np.float32([-2, 0.25, 0.75, 0, 0, 0])
    action = call_jitted(lambda x: space.choose_action(x, mask, None).choices[0], logits)
    assert action.tolist() == [0, 0.25, 0.5]


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (UNIT, None),
        (UNIT, np.ones(1, bool)),
        (UNIT, np.ones(0)),
        (Dict(x=UNIT), np.ones(0)),
        (Each(UNIT, 1), Box.MASK),
    ],
)
def test_boolean_or_empty_mask_keeps_clipped_gaussian(space, mask):
    decision, action, log_prob, _ = sample_actions(space, mask)
    unclipped = decision.stacks[0].choice.ravel()
    assert abs(unclipped).max() > 1
    np.testing.assert_array_equal(jax.tree.leaves(action)[0].ravel(), unclipped.clip(-1, 1))
    np.testing.assert_allclose(log_prob[:, 0], stats.norm.logpdf(unclipped), atol=1e-5)


def test_judge_flags_illegal_actions_and_dead_ends():
    rows = [  # low, high, action, illegal, dead end
        (0, 0.5, 0, False, False),
        (0, 0.5, 0.5, False, False),
        (0, 0.5, 0.51, True, False),
        (0, 0.5, -0.01, True, False),
        (0, 0.5, NAN, True, False),
        (0, 5, 2, True, False),
        (1, 5, 1, False, False),
        (0.5, 0, 0, False, True),
        (2, 3, 1, False, True),
        (-INF, -INF, -1, False, True),
        (NAN, 1, 0, False, True),
        (0, NAN, 0, False, True),
    ]
    low, high, action, *expected = np.float32(rows).T
    decision = call_jitted(jax.vmap(UNIT.judge), Bounds(low, high), action)
    np.testing.assert_array_equal(get_flags(decision), expected)


def test_bounds_at_box_limit_that_float32_rounds_outward_are_not_empty():
    limits = np.array([0.7, 0.1, 0.1])
    space, bound = Box([0.7, 0, 0.1], [1, 0.1, 0.1], (3,)), np.float32(limits)
    decision, action, _, _ = sample_actions(space, Bounds(bound, bound))
    assert not np.any(get_flags(decision))
    np.testing.assert_allclose(action, np.broadcast_to(limits, action.shape), rtol=2e-7)
    assert (np.float64(action[:, 0]) >= 0.7).all() and (np.float64(action[:, 1]) <= 0.1).all()


@pytest.mark.parametrize("container", [Dict, Tuple])
def test_composite_truncates_only_identical_box_that_has_bounds(container):
    legal, bounds = np.array([True, False, True]), Bounds(0.25, 0.5)
    if container is Dict:
        space, mask = Dict({0: UNIT, 1: Discrete(3), 2: UNIT}), {1: legal, 2: bounds}
    else:
        space, mask = Tuple([UNIT, Discrete(3), UNIT]), (Box.MASK, legal, bounds)
    decision, action, log_prob, entropy = sample_actions(space, mask)
    truncated, unclipped = stats.truncnorm(*bounds), decision.choices[1][:, 0]
    expected = np.log(0.5) + stats.norm.logpdf(unclipped) + truncated.logpdf(action[2])
    assert set(action[1]) == {0, 2} and set(action[0]) >= {-1, 1}
    np.testing.assert_allclose(log_prob[:, 0], expected, atol=1e-5)
    expected = np.log(2) + stats.norm.entropy() + truncated.entropy()
    np.testing.assert_allclose(entropy, expected, atol=1e-5)


@pytest.mark.parametrize("has_parts", [False, True])
def test_each_scores_units_separately_and_skips_empty_intervals(has_parts):
    space, mask = Each(UNIT, 4), Bounds(0.25, np.float32([0.5, 2, 0.25, 0]))
    if has_parts:
        space = Each(Dict(kind=Discrete(2), force=UNIT), 4)
        mask = {"kind": np.array([[True, True]] * 3 + [[False, False]]), "force": mask}
    decision, action, log_prob, entropy = sample_actions(space, mask)
    force, reference = action["force"] if has_parts else action, stats.truncnorm(0.25, [0.5, 1])
    kind_entropy = has_parts * np.log(2) * np.array([1, 1, 1, 0])
    assert not np.any(get_flags(decision))
    assert (force[:, 2:] == [0.25, 0]).all()
    assert (decision.active_units == np.array([True, True, True, False])).all()
    expected = np.pad(reference.logpdf(force[:, :2]), [(0, 0), (0, 2)]) - kind_entropy
    np.testing.assert_allclose(log_prob, expected, atol=1e-5)
    expected = np.pad(reference.entropy(), (0, 2)) + kind_entropy
    np.testing.assert_allclose(entropy[0], expected, atol=1e-5)


def test_each_treats_nan_as_dead_end_and_has_zero_gradient_for_inactive_units():
    space = Each(UNIT, 2)

    def evaluate_bounds(high):
        decision = space.sample(KEY, Bounds(0.0, high))
        gradient = jax.grad(lambda x: sum(space.score_decision(x, decision)).sum())(jnp.ones(4))
        return decision.dead_end, gradient

    highs = np.float32([[1, -1], [-1, -INF], [1, NAN]])
    dead_end, gradient = jax.device_get(call_jitted(jax.vmap(evaluate_bounds), highs))
    assert dead_end.tolist() == [False, False, True]
    assert np.isfinite(gradient).all()
    np.testing.assert_array_equal(gradient != 0, np.repeat(highs > 0, 2, axis=1))


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (Box(0, 1, (2,)), Bounds(np.zeros(3), 1), r"broadcast to \(2,\)"),
        (Box(0, 1, (2,)), np.zeros((2, 2)), r"Bounds\(low, high\)"),
        (UNIT, (0, 1, 2), r"Bounds\(low, high\)"),
        (UNIT, Bounds(None, 1), r"Bounds\(low, high\)"),
        (UNIT, {"low": 0, "upper": 1}, r"Bounds\(low, high\)"),
        (Each(UNIT, 3), Bounds(0, np.ones(2)), "leading axis of 3 units"),
        (Dict(force=UNIT), Bounds(0.0, 1.0), "dict like the action"),
        (Dict(force=UNIT), Bounds(0, 1), "dict like the action"),
        (Dict(force=UNIT), {"low": 0.0, "high": 1.0}, "dict like the action"),
        (Dict(force=UNIT), {"froce": Bounds(0, 1)}, "froce"),
        (Dict(force=UNIT), {"froce": (0, 1)}, "froce"),
        (Tuple([UNIT, UNIT]), Bounds(0.0, 1.0), "tuple like the action"),
    ],
)
def test_malformed_bounds_raise_value_error(space, mask, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: space.sample(KEY, mask))


@pytest.mark.parametrize("regime", ["none", "naive", "off-policy"])
def test_regime_scores_with_box_limits_in_place_of_removed_bounds(regime):
    space, mask = Each(UNIT, 2), Bounds(0.0, np.float32([0.5, -1]))
    decision, action, _, _ = sample_actions(space, mask, use_mask=regime != "none")
    score = call_jitted(lambda x: space.score_with_regime(regime, jnp.zeros((200, 4)), x), decision)
    is_illegal = (action[:, 0] < 0) | (action[:, 0] > 0.5)
    np.testing.assert_array_equal(get_flags(decision)[0], is_illegal)
    assert is_illegal.any() == (regime == "none")
    unmasked, is_active = stats.truncnorm(-1, 1), np.array([True, regime == "none"])
    behavior = stats.truncnorm(0, 0.5) if regime == "off-policy" else unmasked
    expected = behavior.logpdf(action), unmasked.logpdf(action), behavior.entropy() + 0 * action
    np.testing.assert_allclose(score, np.where(is_active, expected, 0), atol=1e-5)


class MovingInterval(rlx.Env):
    """Four steps. The reward is highest at 80% of an interval that the observation starts."""

    final_width: float = 2.0

    action_space = property(lambda self: Box(0, 10, ()))

    def reset(self, key):
        return self._observe(key, jnp.int32(0))

    def step(self, key, state, action):
        time, low = state
        state, ts = self._observe(key, time + 1)
        info = {"illegal": (action < low) | (action > low + 2)}
        return state, ts.replace(reward=-abs(action - low - 1.6), terminated=time == 3, info=info)

    def _observe(self, key, time):
        low = jax.random.uniform(key, maxval=8)
        bounds = Bounds(low, low + jnp.where(time == 3, self.final_width, 2))
        return (time, low), rlx.TimeStep(low[None], bounds)


def test_policy_selects_batches_within_bounds_and_raises_at_dead_end():
    policy = make_random_policy(MovingInterval(), MLP((8,)))
    low = np.random.default_rng(0).uniform(0, 8, (5, 40)).astype(np.float32)
    obs, bounds = low[..., None], Bounds(low, low + 2)
    action = np.asarray(policy.act(KEY, obs, bounds))
    assert ((bounds.low <= action) & (action <= bounds.high)).all()
    logits = np.asarray(policy.logits(obs)) * [5, 1] + [5, np.log(5)]
    fractions = make_reference(logits, bounds).cdf(action).ravel()
    assert stats.kstest(fractions, "uniform").pvalue > 1e-3
    np.testing.assert_allclose(policy.greedy(obs, bounds), logits[..., 0].clip(*bounds), atol=1e-5)
    with pytest.raises(ValueError, match="dead end"):
        policy.greedy(obs, Bounds(low, low - 1))


def test_check_accepts_bounds_and_reports_empty_interval():
    report = rlx.check(MovingInterval(), episodes=8)
    assert (report.mask_source, report.warnings, report.lengths) == ("ts.mask", (), (4,) * 8)
    with pytest.raises(CheckError, match=r"bounds in ts\.mask") as raised:
        rlx.check(MovingInterval(final_width=-1.0), episodes=8)
    assert [(x.kind, x.step) for x in raised.value.report.errors] == [("dead end", 3)]


def test_training_improves_return_without_illegal_actions():
    settings = {"total_steps": 16_384, "num_envs": 32, "rollout_length": 8, "learning_rate": 1e-2}
    _, metrics = rlx.PPO(MovingInterval(), network=MLP((16,)), **settings).train(KEY)
    assert metrics["illegal_actions"].sum() == 0
    chex.assert_tree_all_finite(metrics["episode_return"])
    # A uniform policy has the return -2.72, and one that always selects `high` has -1.6.
    assert metrics["episode_return"][0] < -2 and metrics["episode_return"][-1] > -1
