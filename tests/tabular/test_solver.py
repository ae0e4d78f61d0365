import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

import rlx
from rlx.tabular import MDP, evaluate, solve
from tests.tabular.random_mdps import (
    compute_dense_values,
    dense_mdps,
    make_deterministic_mdp,
    make_mixing_mdp,
    make_random_mdp,
    make_random_policy,
    run_value_iteration,
)


@given(dense_mdps)
def test_evaluate_matches_dense_solve(dense):
    policy = make_random_policy(dense)
    assert_allclose(
        evaluate(dense.mdp, policy).values, compute_dense_values(dense, policy), atol=1e-9
    )


@given(dense_mdps)
def test_solve_matches_value_iteration(dense):
    values, q, policy = solve(dense.mdp)
    assert_allclose(q, run_value_iteration(dense.mdp), atol=1e-7)
    assert_allclose(values, compute_dense_values(dense, np.eye(3)[policy]), atol=1e-9)
    assert dense.mask[np.arange(len(policy)), policy].all()


@given(dense_mdps)
def test_shaping_preserves_optimal_policy(dense):
    unshaped, shaped = solve(dense.mdp), solve(dense.mdp.with_bonus(dense.shaping))
    assert_array_equal(shaped.policy, unshaped.policy)
    assert_allclose(shaped.values, unshaped.values - dense.potential, atol=1e-9)


@given(dense_mdps)
def test_shaping_subtracts_potential_from_policy_values(dense):
    mdp, policy = dense.mdp, make_random_policy(dense)
    # The potential of a terminal state must be ignored.
    shaped = evaluate(mdp.with_bonus(mdp.shaping(dense.potential + 5 * dense.terminal)), policy)
    unshaped = evaluate(mdp, policy)
    assert_allclose(shaped.values, unshaped.values - dense.potential, atol=1e-9)
    assert_allclose(shaped.q, unshaped.q - dense.potential[:, None], atol=1e-9)


@given(dense_mdps)
def test_all_policies_are_optimal_with_only_shaping_rewards(dense):
    mdp = dense._replace(rewards=dense.shaping).mdp
    assert_allclose(evaluate(mdp, make_random_policy(dense)).values, solve(mdp).values, atol=1e-9)


def test_solve_tolerates_float32_rounding_in_shaping():
    mdp = rlx.make("GridWorld-10x10").mdp().replace(rewards=0.0)
    phi = np.where(mdp.terminal, 0, np.random.default_rng(0).normal(size=100))
    rounded = mdp.with_bonus(lambda s, a, next_s: np.float32(phi[next_s] - phi[s]))
    assert_allclose(solve(rounded).values, -phi, atol=1e-5)


def test_solve_returns_terminating_policy_with_zero_reward_cycles():
    mdp = rlx.make("GridWorld-10x10", reward="goal", slip=0.0).mdp()
    assert_allclose(solve(mdp).values, ~mdp.terminal)


def test_solver_rejects_undiscounted_nontermination():
    with pytest.raises(ValueError, match="no policy terminates from state 1"):
        solve(make_deterministic_mdp([[2], [1], [2]], 1, terminal=[2]))
    loop = make_deterministic_mdp([[0, 1], [1, 1]], 1, terminal=[1], rewards=1.0)
    with pytest.raises(ValueError, match="optimal return of mdp is unbounded"):
        solve(loop)
    with pytest.raises(ValueError, match="never terminates from state 0"):
        evaluate(loop, [0, 0])
    # Random slips terminate every episode, but the optimal policy takes about 1e40 steps.
    slippery = rlx.make("GridWorld-10x10", size=20).mdp()
    with pytest.raises(ValueError, match="optimal return of mdp is unbounded"):
        solve(slippery.replace(rewards=-slippery.rewards))


@pytest.mark.parametrize("gamma", [0.99, 1.0])
def test_solve_satisfies_bellman_equation_on_large_mixing_mdp(gamma):
    mdp = make_mixing_mdp(8000, gamma)
    values = solve(mdp).values
    q = (mdp.probs * (mdp.rewards + gamma * values[mdp.next_states])).sum(-1)
    assert_allclose(q.max(-1), values, atol=1e-5)


def test_solve_handles_long_chain_with_hub():
    size = 5000  # the hub selects the iterative solver, which does not converge on a chain
    targets = np.stack([np.minimum(np.arange(size) + 1, size - 1), np.zeros(size, int)], -1)
    is_terminal = np.arange(size) == size - 1
    mdp = MDP.from_sparse(targets[:, None], [1 - 1e-4, 1e-4], -1.0, terminal=is_terminal, gamma=1)
    assert solve(mdp).values[0] == pytest.approx(-((1 - 1e-4) ** (1 - size) - 1) / 1e-4)


def test_solve_bounds_peak_memory_on_large_grid():
    tracemalloc.start()
    mdp = rlx.make("GridWorld-50x50", size=160).mdp()
    steps = -mdp.start @ solve(mdp).values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 318 < steps < 318 / 0.8
    assert peak < 100e6


def test_from_dense_ignores_impossible_entries_and_renormalizes():
    dense = make_random_mdp(0, 1.0)
    live = (dense.mask & ~dense.terminal[:, None])[..., None]
    with_nans = dense._replace(
        transitions=np.where(live, dense.transitions, np.nan).astype(np.float32),
        rewards=np.where(dense.possible, dense.rewards, np.nan),
        mask=dense.mask.astype(np.int8),
    )
    assert_allclose(with_nans.mdp.probs.sum(-1), live[..., 0], atol=1e-15)
    assert_allclose(solve(with_nans.mdp).values, solve(dense.mdp).values, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": np.ones((2, 1, 3))}, r"shape \[S, A, S\]"),
        ({"transitions": np.ones((2, 1, 2))}, "action 0 in state 0 .* do not sum to 1"),
        ({"transitions": [[[2, -1]], [[0, 1]]]}, "negative"),
        ({"rewards": np.ones(2)}, "rewards must have shape"),
        ({"rewards": np.nan}, "not finite"),
        ({"mask": [[True], [False]]}, "state 1 is not terminal, but has no legal action"),
        ({"mask": [[0], [-np.inf]]}, "only True and False"),
        ({"terminal": [1]}, "terminal must have shape"),
        ({"gamma": 1.5}, "gamma"),
        ({"start": 2}, "start"),
    ],
)
def test_from_dense_rejects_malformed_arguments(change, message):
    valid = {"transitions": np.full((2, 1, 2), 0.5), "rewards": 0.0, "gamma": 0.9}
    with pytest.raises(ValueError, match=message):
        MDP.from_dense(**(valid | change))


def test_evaluate_rejects_illegal_policy():
    with pytest.raises(ValueError, match=r"state 0 has a policy .* legal actions"):
        evaluate(rlx.make("GridWorld-10x10").mdp(), np.zeros(100, int))
