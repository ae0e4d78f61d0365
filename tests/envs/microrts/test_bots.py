"""The bots, compared with µRTS's bots on recorded states."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rlx.multiplayer.simultaneous import RoundState
from rlx_envs import microrts
from rlx_envs.microrts import game as g
from rlx_envs.microrts import grid
from rlx_envs.microrts.bots import BOTS
from rlx_envs.microrts.bots.paths import find_path_directions
from rlx_envs.rts import units as u
from tests.envs.microrts.recordings import (
    DATA_DIRECTORY,
    load_recording,
    replay_recording,
    select_rows,
)

KEY = jax.random.key(0)
CROWDED = microrts.read_map(DATA_DIRECTORY / "maps" / "crowded7x6.xml")


@pytest.mark.parametrize(("bot", "label"), [("worker-rush", 12), ("light-rush", 13)])
def test_rush_bots_match_recorded_orders_except_ties(bot, label):
    recording, (games, _) = load_recording("crowded7x6"), replay_recording("crowded7x6")
    episodes = recording["versus"] & (recording["policy"][:, 1] == label)
    rows = np.flatnonzero((recording["time"] > 0) & episodes[recording["episode"]])
    before = select_rows(games, rows - 1)
    choose_orders = jax.jit(jax.vmap(BOTS[bot], (None, 0, None, None)))
    actual = np.asarray(choose_orders(KEY, before, 1, select_rows(games, 0)))
    idle = before.is_idle(1)
    expected = np.asarray(jax.jit(grid.to_orders)(recording["cell_orders"][rows, 1, :, :7]))
    assert idle.sum() > 100 and not actual[~idle].any()
    assert (np.where(actual == g.WAIT, 0, actual) == expected)[idle].mean() > 0.95


def test_random_biased_samples_by_weight_without_conflicts():
    sample_orders = jax.jit(jax.vmap(lambda key: BOTS["random-biased"](key, CROWDED, 0, CROWDED)))
    orders = np.asarray(sample_orders(jax.random.split(KEY, 1000)))
    assert ((orders != 0) == np.asarray(CROWDED.is_idle(0))).all()
    game, cell = np.nonzero(g.claims_cell(orders))
    claims = set(
        zip(
            game,
            cell + CROWDED.get_index_offset(*g.get_target_offset(orders[game, cell])),
            strict=True,
        )
    )
    assert len(claims) == len(game) > 1000
    # The worker in the corner can only harvest or wait.
    assert (g.ORDER_TYPE.get_value(orders[:, 0]) == u.HARVEST).mean() == pytest.approx(
        5 / 6, abs=0.05
    )


def test_passive_bot_waits_with_slots_interface():
    env, state = microrts.MicroRTS(CROWDED, slots=16), RoundState(CROWDED, 1, None)

    @jax.jit
    def compute_orders():
        return env.decode_action(CROWDED, 1, env.named_players["passive"](KEY, None, None, state))

    assert_array_equal(compute_orders(), np.where(CROWDED.is_idle(1), g.WAIT, 0))


def test_bot_action_satisfies_mask_with_cells_interface():
    env, recording = microrts.MicroRTS(CROWDED, interface="cells"), load_recording("crowded7x6")
    mask = np.unpackbits(recording["mask"][0, 0], -1, count=79).reshape(-1, 79)[:, 1:] == 1

    @jax.jit
    def validate_action():
        action = env.named_players["passive"](KEY, None, mask, RoundState(CROWDED, 0, None))
        return action, env.action_space.judge(mask, action).illegal

    action, illegal = jax.device_get(validate_action())
    assert not illegal and not action[:, 0].any() and action[:, 1:].any()


def test_find_path_directions_avoids_wall_on_wide_map():
    game = CROWDED.replace(units=np.zeros(3 * 40, np.int32), width=40)
    passable, goal = np.ones((3, 40), bool), game.cells == 39
    passable[:2, 31] = False
    find_directions = jax.jit(find_path_directions)
    assert find_directions(game, 30, goal, passable.ravel()).tolist() == [False, False, True, False]
    passable[2, 31] = False
    assert not find_directions(game, 30, goal, passable.ravel()).any()
