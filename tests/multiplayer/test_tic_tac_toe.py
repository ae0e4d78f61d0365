from functools import cache

import jax
import numpy as np
import pytest

import rlx
from experiments import tic_tac_toe as perfect


@cache
def count_outcomes(board=perfect.EMPTY_BOARD, seat=0):
    """Return the numbers of wins, draws and losses of player 0 over all legal games."""
    if not perfect.get_legal_moves(board):
        return np.eye(3, dtype=int)[(2, 0)[seat] if perfect.is_lost(board) else 1]
    return sum(
        count_outcomes(perfect.apply_move(board, move), 1 - seat)
        for move in perfect.get_legal_moves(board)
    )


def test_rules_give_known_game_counts():
    assert count_outcomes().tolist() == [131_184, 46_080, 77_904]


def test_optimal_policy_has_several_moves_and_never_loses():
    assert perfect.get_optimal_moves(perfect.EMPTY_BOARD) == list(range(9))
    assert perfect.get_optimal_moves(perfect.apply_move(perfect.EMPTY_BOARD, 0)) == [4]
    assert perfect.get_optimal_moves(perfect.apply_move(perfect.EMPTY_BOARD, 4)) == [0, 2, 6, 8]
    assert perfect.compute_loss_probabilities(perfect.get_optimal_moves) == (0, 0)
    assert min(perfect.compute_loss_probabilities(perfect.get_legal_moves)) > 0.5


def test_reference_rules_match_pgx_environment():
    env, key, rng = rlx.make("pgx:tic_tac_toe"), jax.random.key(0), np.random.default_rng(0)
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    for seed in range(30):
        board, (state, ts) = perfect.EMPTY_BOARD, reset(jax.random.key(seed))
        while legal := perfect.get_legal_moves(board):
            assert not ts.terminated
            assert np.flatnonzero(ts.mask).tolist() == legal
            np.testing.assert_array_equal(ts.obs, perfect.make_observations([board])[0])
            move = int(rng.choice(legal))
            board, (state, ts) = perfect.apply_move(board, move), step(key, state, move)
        assert ts.terminated
        assert ts.reward == perfect.is_lost(board)


@pytest.mark.usefixtures("optimized")
@pytest.mark.presets
def test_preset_rarely_loses_to_optimal_policy_as_either_player():
    env = rlx.make("pgx:tic_tac_toe")
    ppo = rlx.PPO(env, **env.preset)
    choices = perfect.get_greedy_moves(ppo.policy(ppo.train(jax.random.key(0))[0]))
    assert max(perfect.compute_loss_probabilities(choices.__getitem__)) < 0.01
