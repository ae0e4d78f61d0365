"""Comparison with every tick recorded from Gym-µRTS, in self-play and against its bots."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rlx_envs import microrts
from tests.envs.microrts.recordings import (
    load_recording,
    replay_recording,
    select_rows,
    to_recording_arrays,
)

# Each map size needs its own compilation. The first map covers rare cases; the second has walls.
MAPS = [
    "crowded7x6",
    *(
        pytest.param(name, marks=pytest.mark.presets)
        for name in (
            "basesWorkers8x8Obstacle",
            "basesWorkers8x8",
            "basesWorkers10x10",
            "basesWorkers16x16",
            "NoWhereToRun9x8",
        )
    ),
]


@pytest.mark.parametrize("name", MAPS)
def test_replay_matches_recorded_states_and_rewards(name):
    recording, (games, raw_rewards) = load_recording(name), replay_recording(name)
    assert set(recording["versus"]) == {False, True}
    for array_name, actual in to_recording_arrays(games).items():
        assert_array_equal(actual, recording[array_name], array_name)
    assert_array_equal(raw_rewards, recording["raw_reward"])
    game_over = ~jax.jit(jax.vmap(microrts.Game.is_alive))(games).all(-1)
    assert_array_equal(game_over, recording["game_over"])
    assert_array_equal(
        game_over | (games.time == recording["max_steps"][recording["episode"]]), recording["done"]
    )


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize(
    ("observe", "array_name", "count"),
    [(microrts.planes, "obs", 27), (microrts.cell_masks, "mask", 79)],
)
def test_planes_and_masks_match_recording(name, observe, array_name, count):
    recording, (games, _) = load_recording(name), replay_recording(name)
    # After a game's last tick, Gym-µRTS returns the next game's initial observation.
    observed_games = select_rows(
        games, np.where(recording["done"], 0, np.arange(len(recording["done"])))
    )
    observe_batch = jax.jit(jax.vmap(observe, (0, None)))
    for player in (0, 1):
        actual = observe_batch(observed_games, player)
        assert actual.shape[1:] == (*recording["walls"].shape, count)
        assert_array_equal(np.packbits(actual, -1), recording[array_name][:, player])


def test_tick_ignores_out_of_range_orders_and_keeps_dtypes_under_x64():
    start, orders = microrts.micro_rts(8).start, np.zeros((4, 2, 64, 7), int)
    orders[0, 0, 9, 0], orders[1, 0, 9, :2], orders[2, 0, 9, :2] = 9, (1, 4), (1, -1)
    orders[3, 0, 10] = 4, 0, 0, 0, 2, 11, 0
    with jax.enable_x64():
        final_game, raw_rewards = jax.lax.scan(microrts.tick, start, orders)
    assert not final_game.orders.any() and not raw_rewards.any() and raw_rewards.dtype == np.int32
