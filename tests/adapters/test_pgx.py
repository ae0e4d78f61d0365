import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pgx.tic_tac_toe import TicTacToe

import rlx
from rlx.adapters import adapt
from tests.adapters.helpers import KEY, make_tiny_ppo, play_random_episodes


@jax.jit
def play_tic_tac_toe(moves):
    """Play `moves` from eight initial states, so that pgx gives the first move to both IDs."""
    env = rlx.make("pgx:tic_tac_toe")

    def play_game(key):
        return jax.lax.scan(lambda s, move: env.step(key, s, move), env.reset(key)[0], moves)

    return jax.vmap(play_game)(jax.random.split(KEY, 8))


@pytest.mark.parametrize("moves", [[0, 3, 1, 4, 2, 0], [0, 3, 1, 4, 8, 5]])
def test_winning_move_is_rewarded_for_either_player_id(moves):
    last = 4 if moves[4] == 2 else 5
    state, ts = jax.device_get(play_tic_tac_toe(np.array(moves)))
    assert set(state.first_player.tolist()) == {0, 1}
    assert (ts.player[:, :5] == np.array([1, 0, 1, 0, 1])).all()
    assert (ts.reward[:, :last] == 0).all() and (ts.reward[:, last] == 1).all()
    assert ts.terminated[:, last].all() and not ts.terminated[:, :last].any()


@pytest.mark.parametrize("move", [0, 9, -1])
def test_occupied_or_out_of_range_cell_is_illegal_and_loses(move):
    _, ts = jax.device_get(play_tic_tac_toe(np.array([0, move, 1, 1, 1, 1])))
    assert (ts.info["illegal"][:, :2] == np.array([False, True])).all()
    assert (ts.reward[:, 1] == -1).all() and ts.terminated[:, 1].all()


def test_player_index_follows_pgx_id_when_turns_repeat():
    state, ts, _ = play_random_episodes(rlx.make("pgx:leduc_holdem"), 32, 4)
    live = ~np.logical_or.accumulate(ts.terminated, axis=1)
    repeats = (ts.player[:, 1:] == ts.player[:, :-1]) & live[:, 1:]
    ids = state.game.current_player
    assert repeats.any() and (ids[:, 1:] == ids[:, :-1])[repeats].all()


def test_time_limit_truncates_and_parameters_can_be_swept():
    def move_paddle(sticky):
        env = rlx.make("pgx:minatar-breakout", sticky_action_prob=sticky, time_limit=2)
        start, _ = env.reset(KEY)
        state, ts = jax.lax.scan(lambda s, _: env.step(KEY, s, jnp.int32(1)), start, length=2)
        return state.game._pos - start.game._pos, ts.truncated, ts.terminated

    moved, truncated, terminated = jax.jit(jax.vmap(move_paddle))(jnp.array([0.0, 1.0]))
    assert moved.tolist() == [-2, 0]
    assert truncated.tolist() == [[False, True]] * 2 and not terminated.any()


def test_make_keeps_board_size_with_other_arguments():
    assert rlx.make("pgx:go_9x9", komi=6.5).action_space == rlx.spaces.Discrete(82)


class UserTicTacToe(TicTacToe):
    pass


class GeneralSumTicTacToe(TicTacToe):
    """The winner's reward is 3, and the loser's is 1."""

    def _step(self, state, action, key):
        state = super()._step(state, action, key)
        return state.replace(rewards=state.rewards + 2 * abs(state.rewards))


@pytest.mark.parametrize(
    ("source", "arguments", "expected"),
    [
        (UserTicTacToe, {}, [1, -1]),
        (UserTicTacToe, {"zero_sum": False}, [1, -1]),
        (GeneralSumTicTacToe, {}, [3, 1]),
    ],
)
def test_user_defined_game_rewards_match_pgx_per_player(source, arguments, expected):
    env = adapt(source, **arguments)
    # The lowest free cell wins for the first player, on the diagonal 2, 4, 6.
    result = rlx.evaluate(env, lambda key, obs, mask: mask.argmax(), KEY, 8)
    assert result.seat_returns.tolist() == [expected] * 8
    assert ("minimax-2" in env.named_players) == (source is UserTicTacToe and not arguments)


def test_cooperative_game_has_reward_per_player():
    env = adapt(type("Team", (TicTacToe,), {"is_cooperative": True}))
    ts = jax.eval_shape(lambda: env.step(KEY, env.reset(KEY)[0], jnp.int32(0))[1])
    assert env.is_cooperative and ts.reward.shape == (2,)


def test_bridge_bidding_requires_results_table():
    with pytest.raises(ValueError, match="requires dds_results_table_path"):
        rlx.make("pgx:bridge_bidding")


def test_ppo_trains_by_self_play():
    _, metrics = make_tiny_ppo(rlx.make("pgx:tic_tac_toe")).train(KEY)
    # pgx ends a game at an illegal move, and none can be won in fewer than five.
    assert (metrics["episode_length"] >= 5).all() and not metrics["illegal_actions"].any()
