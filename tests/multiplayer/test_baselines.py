"""The baselines against which the presets of games are measured."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from experiments import connect_four, poker, tic_tac_toe


@pytest.mark.parametrize(
    ("game", "expected"), [("kuhn_poker", 11 / 24), ("leduc_holdem", 2.373611)]
)
def test_uniform_poker_exploitability_matches_open_spiel(game, expected):
    tree = poker.build_game_tree(rlx.make(f"pgx:{game}"), None)
    assert poker.compute_exploitability(tree) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "moves", "expected_moves"),
    [
        ("minimax-2", [0, 4, 1], {2}),  # block
        ("minimax-4", [0, 1, 4, 8], {3, 6}),  # fork
        ("playouts-200", [0, 3, 1, 4], {2}),  # win
    ],
)
def test_named_agents_choose_optimal_move(name, moves, expected_moves):
    env, board = rlx.make("pgx:tic_tac_toe"), tic_tac_toe.EMPTY_BOARD
    for move in moves:
        board = tic_tac_toe.apply_move(board, move)
    assert expected_moves <= set(tic_tac_toe.get_optimal_moves(board))
    state, ts = jax.jit(connect_four.replay_moves)(env, jnp.array([*moves, -1]))
    choose_moves = jax.vmap(lambda key: env.named_players[name](key, ts.obs, ts.mask, state=state))
    assert (
        set(jax.jit(choose_moves)(jax.random.split(jax.random.key(0), 16)).tolist())
        == expected_moves
    )


@pytest.mark.usefixtures("optimized")
@pytest.mark.presets
@pytest.mark.parametrize(
    ("game", "max_exploitability"), [("kuhn_poker", 0.03), ("leduc_holdem", 2.373611 / 5)]
)
def test_poker_presets_have_low_exploitability(game, max_exploitability):
    env = rlx.make(f"pgx:{game}")
    ppo = rlx.PPO(env, **env.preset)
    policy = ppo.policy(ppo.train(jax.random.key(0))[0])
    assert poker.compute_exploitability(poker.build_game_tree(env, policy)) <= max_exploitability


def test_read_positions_accepts_bom_crlf_and_blank_cells(tmp_path):
    text = "moves,col1,col2,col3,col4,col5,col6,col7\r\n\r\n44 ,-1,0,2,,0,0,0\r\n"
    (path := tmp_path / "p.csv").write_text(text, encoding="utf-8-sig")
    _, moves, results = connect_four.read_positions(path)
    assert moves[0, :3].tolist() == [3, 3, -1]
    np.testing.assert_array_equal(results, [[-1, 0, 1, np.nan, 0, 0, 0]])
