import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import rlx
from rlx.tabular import evaluate, solve
from tests.tabular.random_mdps import (
    dense_mdps,
    make_deterministic_mdp,
    make_mixing_mdp,
    make_random_mdp,
    run_value_iteration,
)


def make_grid(gamma, size=6, **arguments):
    env = rlx.make("GridWorld-10x10", size=size, **arguments)
    rows, columns = np.divmod(np.arange(size * size), size)
    return env.mdp(gamma), -(rows + size - 1.0 - columns)


def compute_dense_residual(dense, bonus):
    """Return the least-squares residual of `bonus`, from a dense decomposition."""
    state, _, next_s = np.nonzero(dense.possible)
    eye = np.eye(len(bonus))[:, ~dense.terminal]
    matrix, target = dense.gamma * eye[next_s] - eye[state], bonus[dense.possible]
    return target - matrix @ np.linalg.lstsq(matrix, target)[0]


def assert_policy_changes(example, bonus):
    mdp, state, action, bonus_action = example
    unshaped, with_bonus = run_value_iteration(mdp)[state], run_value_iteration(mdp, bonus)[state]
    assert unshaped[action] > unshaped[bonus_action] + 1e-9
    assert with_bonus[bonus_action] > with_bonus[action] + 1e-9
    assert (solve(mdp).policy[state], solve(mdp.with_bonus(bonus)).policy[state]) == example[2:]


@given(dense_mdps, st.sampled_from([1e-9, 1.0, 1e9]), st.sampled_from([np.float32, np.float64]))
def test_audit_accepts_shaping_and_recovers_potential(dense, scale, dtype):
    phi = (scale * dense.potential).astype(dtype)
    bonus = np.where(dense.possible, dtype(dense.gamma) * phi - phi[:, None, None], np.nan)
    audit = rlx.audit_bonus(dense.mdp, bonus)
    assert audit.is_potential
    assert_allclose(audit.potential, phi, atol=1e-3 * scale)
    assert (audit.cycle, audit.harm, audit.counterexample) == (None, None, None)


@given(dense_mdps, st.sampled_from([1e-9, 1.0, 1e9]))
def test_audit_detects_single_invalid_transition_at_any_scale(dense, scale):
    bonus = dense.shaping.copy()
    bonus[tuple(dense.rng.choice(np.argwhere(dense.possible)))] += 1e-3
    expected = np.abs(compute_dense_residual(dense, bonus)).max()
    assume(not 1e-12 < expected < 1e-4)
    assert rlx.audit_bonus(dense.mdp, scale * bonus).is_potential == (expected < 1e-12)


@given(dense_mdps)
def test_nearest_bonus_matches_dense_least_squares(dense):
    bonus = dense.rng.normal(size=dense.transitions.shape)
    audit = rlx.audit_bonus(dense.mdp, bonus)
    nearest = audit.nearest(*np.nonzero(dense.possible))
    assert_allclose(
        bonus[dense.possible] - nearest, compute_dense_residual(dense, bonus), atol=1e-8
    )
    assert rlx.audit_bonus(dense.mdp, audit.nearest).is_potential


@given(dense_mdps, st.sampled_from(["transition", "action", "state pair"]))
def test_counterexample_changes_optimal_policy(dense, depends_on):
    size = len(dense.mask)
    shape = {"transition": (size, 3, size), "action": (1, 3, 1), "state pair": (size, 1, size)}
    bonus = dense.shaping + dense.rng.normal(size=shape[depends_on])
    audit = rlx.audit_bonus(dense.mdp, bonus)
    assert not audit.is_potential
    assert_policy_changes(audit.counterexample, bonus)
    assert dense.possible[audit.counterexample.mdp.transitions].all()


def test_counterexample_exists_for_error_in_single_action_state():
    transitions = np.zeros((4, 2, 4))
    transitions[0, 0, 1] = transitions[0, 1, 3] = 1
    transitions[1, 0, 2:] = 0.6, 0.4
    mask, terminal = np.array([[1, 1], [1, 0], [0, 0], [0, 0]]), np.arange(4) > 1
    mdp = rlx.tabular.MDP.from_dense(transitions, 0, mask=mask, terminal=terminal, gamma=1)
    bonus = np.zeros((4, 2, 4))
    bonus[1, 0, 3] = 1
    assert_policy_changes(rlx.audit_bonus(mdp, bonus).counterexample, bonus)


@given(dense_mdps)
def test_regret_matches_value_iteration(dense):
    bonus = dense.rng.normal(size=dense.transitions.shape)
    mdp, harm = dense.mdp, rlx.audit_bonus(dense.mdp, bonus).harm
    unshaped, with_bonus = (
        run_value_iteration(mdp).argmax(-1),
        run_value_iteration(mdp, bonus).argmax(-1),
    )
    assert sorted(harm.states) == np.flatnonzero(unshaped != with_bonus).tolist()
    lost = mdp.start @ (evaluate(mdp, unshaped).values - evaluate(mdp, with_bonus).values)
    assert harm.return_lost == pytest.approx(lost, abs=1e-9)


@pytest.mark.parametrize("gamma", [0.99, 1.0])
@pytest.mark.parametrize("slip", [0.0, 0.2])
def test_audit_finds_cycle_for_one_sided_progress_bonus(gamma, slip):
    mdp, phi = make_grid(gamma, size=10, reward="goal", slip=slip)
    bonus = np.broadcast_to(phi > phi[:, None, None], (100, 4, 100))
    audit = rlx.audit_bonus(mdp, bonus)
    states, actions, total_bonus = audit.cycle
    moves = np.array([-10, 1, 10, -1])[actions]
    assert (states + moves).tolist() == np.roll(states, -1).tolist()
    assert total_bonus == bonus[states, actions, np.roll(states, -1)].sum() > 0
    assert audit.harm.endless == (gamma == 1)
    assert audit.harm.return_lost > 0.5
    assert_policy_changes(audit.counterexample, bonus)
    assert "This cycle collects" in str(audit)


@pytest.mark.parametrize("gamma", [0.9, 0.999])
@pytest.mark.parametrize("error_type", ["action", "missing gamma", "terminal"])
def test_audit_detects_common_errors(gamma, error_type):
    mdp, phi = make_grid(gamma)
    bonus = {
        "action": lambda s, a, next_s: gamma * phi[next_s] - phi[s] + 0.01 * (a == 1),
        "missing gamma": lambda s, a, next_s: phi[next_s] - phi[s],
        "terminal": lambda s, a, next_s: gamma * (phi[next_s] + 10) - (phi[s] + 10),
    }[error_type]
    audit = rlx.audit_bonus(mdp, bonus)
    assert not audit.is_potential
    assert_policy_changes(audit.counterexample, np.fromfunction(bonus, (36, 4, 36), dtype=int))


def test_undiscounted_audit_requires_equal_terminal_potentials():
    mdp = make_deterministic_mdp([[1, 2], [1, 1], [2, 2]], 1, terminal=[1, 2])
    for phi, expected in (([0, 5, 5], True), ([0, 5, 6], False)):
        bonus = np.array(phi) - np.array(phi)[:, None, None]
        assert rlx.audit_bonus(mdp, bonus).is_potential == expected


def test_negative_potential_is_not_reported_as_cycle():
    mdp, phi = make_grid(0.9, slip=0.0)
    audit = rlx.audit_bonus(mdp, lambda s, a, next_s: 0.9 * phi[next_s] - phi[s] - (s == 14))
    assert not audit.is_potential
    assert audit.cycle is None


def test_nonterminating_components_are_fitted_separately():
    mdp = make_deterministic_mdp([[1, 0], [0, 1], [3, 2], [2, 3], [5, 4], [5, 5]], 1, terminal=[5])
    phi = np.array([7.0, 9, -3, 1, 4, 0])
    audit = rlx.audit_bonus(mdp, mdp.shaping(phi))
    assert audit.is_potential
    assert_allclose(audit.potential, [0, 2, 0, 4, 4, 0], atol=1e-12)
    invalid = rlx.audit_bonus(mdp, lambda s, a, next_s: phi[next_s] - phi[s] + (s == 3) * (a == 0))
    assert sorted(invalid.cycle.states) == [2, 3]
    assert invalid.harm.endless


@pytest.mark.parametrize("gamma", [0.999999, 1 - 1e-9])
def test_audit_detects_invalid_bonus_with_gamma_near_one(gamma):
    mdp = make_deterministic_mdp([[1, 0], [0, 1]], gamma)
    assert rlx.audit_bonus(mdp, mdp.shaping([3.0, 4.0])).is_potential
    assert not rlx.audit_bonus(mdp, lambda s, a, next_s: next_s > s).is_potential


def test_large_potential_does_not_mask_error_in_other_state():
    mdp, phi = make_grid(0.99)
    phi = np.float32(np.where(np.arange(36) == 0, -1e6, phi))

    def compute_shaping(s, a, next_s):
        return np.float32(0.99) * phi[next_s] - phi[s]

    assert rlx.audit_bonus(mdp, compute_shaping).is_potential
    invalid = rlx.audit_bonus(
        mdp, lambda s, a, next_s: compute_shaping(s, a, next_s) + 0.01 * (s == 28)
    )
    assert not invalid.is_potential


@given(dense_mdps, st.sampled_from([0.99, 0.9999]))
def test_audit_tolerates_rounding_with_mixed_magnitudes(dense, gamma):
    phi = np.float32(dense.potential * 10.0 ** dense.rng.integers(-3, 4, len(dense.mask)))
    bonus = np.float32(gamma) * phi - phi[:, None, None]
    assert rlx.audit_bonus(dense._replace(gamma=gamma).mdp, bonus).is_potential


def test_audit_detects_error_on_long_cycle():
    size = 20_000
    mdp = make_deterministic_mdp((np.arange(size)[:, None] + 1) % size, 1)
    phi = np.abs(np.arange(size) - size / 2)
    assert rlx.audit_bonus(mdp, mdp.shaping(phi)).is_potential
    audit = rlx.audit_bonus(mdp, lambda s, a, next_s: phi[next_s] - phi[s] + 10 * (s == 0))
    assert not audit.is_potential


def test_float64_bonus_supports_tighter_rtol():
    dense = make_random_mdp(0, 0.9)
    assert rlx.audit_bonus(dense.mdp, dense.shaping, rtol=1e-12).is_potential
    invalid = dense.shaping + 1e-9 * np.arange(3)[:, None]
    assert not rlx.audit_bonus(dense.mdp, invalid, rtol=1e-12).is_potential


@pytest.mark.parametrize("topology", ["grid", "mixing"])
def test_audit_scales_to_large_sparse_mdps(topology):
    mdp = make_grid(0.999, size=100)[0] if topology == "grid" else make_mixing_mdp(8000, 0.999)
    phi = np.float32(np.random.default_rng(0).normal(100, 10, len(mdp.mask)) * ~mdp.terminal)

    def compute_shaping(s, a, next_s):
        return np.float32(0.999) * phi[next_s] - phi[s]

    audit = rlx.audit_bonus(mdp, compute_shaping)
    assert audit.is_potential
    assert_allclose(audit.potential, phi, atol=0.02)
    invalid = rlx.audit_bonus(
        mdp, lambda s, a, next_s: compute_shaping(s, a, next_s) + 0.01 * (s == 777)
    )
    assert not invalid.is_potential


def test_audit_rejects_malformed_bonus():
    mdp = make_random_mdp(0, 0.9).mdp
    with pytest.raises(ValueError, match=r"must have shape \(7, 3, 7\)"):
        rlx.audit_bonus(mdp, np.zeros((7, 7)))
    with pytest.raises(ValueError, match="state 0 has a bonus that is not finite"):
        rlx.audit_bonus(mdp, np.inf)
