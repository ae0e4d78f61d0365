"""The MicroRTS environment, on the recorded states of the map that covers rare cases."""

from functools import partial

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rlx
from rlx.multiplayer.simultaneous import RoundState
from rlx_envs import microrts
from rlx_envs.microrts import game as g
from rlx_envs.microrts import grid, rules, slots
from rlx_envs.rts import units as u
from tests.envs.microrts.recordings import (
    DATA_DIRECTORY,
    load_recording,
    replay_recording,
    select_rows,
)

NAME, KEY = "crowded7x6", jax.random.key(0)
SLOT_COUNT = 20  # enough for every unit
make_env = partial(microrts.micro_rts, DATA_DIRECTORY / "maps" / f"{NAME}.xml")


@pytest.fixture(scope="module")
def games():
    return select_rows(
        replay_recording(NAME)[0], np.flatnonzero(~load_recording(NAME)["done"])[::3]
    )


@jax.jit
@partial(jax.vmap, in_axes=(None, 0, None))
def observe_batch(env, game, seat):
    return env.view(game, seat)


def test_play_matches_recorded_ticks_and_event_rewards():
    recording, (games, raw_rewards) = load_recording(NAME), replay_recording(NAME)
    rows = np.flatnonzero((recording["time"] > 0) & ~recording["versus"][recording["episode"]])
    env = make_env(interface="cells", races="first", rewards="events", max_ticks=50)
    play = jax.vmap(env.play, (None, 0, 0))
    next_games, outcome = play(
        KEY, select_rows(games, rows - 1), recording["cell_orders"][rows, ..., :7]
    )
    chex.assert_trees_all_equal(next_games, select_rows(games, rows))
    assert_allclose(outcome.reward, raw_rewards[rows] @ np.array([10, 1, 1, 0.2, 1, 4]), atol=1e-5)
    game_over = recording["game_over"][rows]
    assert_array_equal(outcome.terminated, game_over)
    assert_array_equal(outcome.truncated, (next_games.time >= 50) & ~game_over)


@pytest.mark.presets
def test_skip_matches_single_ticks_and_result_rewards(games):
    env, waits = make_env(skip=True, slots=SLOT_COUNT), np.ones((2, SLOT_COUNT), np.int32)
    next_games, outcome = jax.vmap(env.play, (None, 0, None))(KEY, games, waits)
    ticks = np.asarray(outcome.duration, int)
    expected = games.replace(
        orders=np.where(games.is_idle(0) | games.is_idle(1), g.WAIT, games.orders)
    )
    assert ticks.max() > 5
    tick = jax.jit(jax.vmap(rules.advance_time))
    for elapsed in range(ticks.max()):
        is_running = elapsed < ticks
        idle = (expected.is_idle(0) | expected.is_idle(1)).any(-1)
        assert not (idle & is_running).any()
        advanced = jax.device_get(tick(expected))
        expected = jax.tree.map(
            lambda a, b, selected=is_running: np.where(selected, a.T, b.T).T, advanced, expected
        )
    chex.assert_trees_all_equal(next_games, expected)
    alive = np.stack([(g.OWNER.get_value(expected.units) == x).any(-1) for x in (1, 2)], -1)
    assert not alive.all()
    assert_array_equal(outcome.reward, np.where(alive.all(-1, keepdims=True), 0, 2 * alive - 1))


def test_slot_orders_match_recorded_masks(games):
    @jax.jit
    @partial(jax.vmap, in_axes=(0, None))
    def get_slot_orders(game, player):
        assigned = slots.assign_slots(game, player, SLOT_COUNT)
        return assigned.cells, assigned.legal, grid.to_components(assigned.orders)

    recording, first_bits = load_recording(NAME), np.cumsum((1, *grid.COMPONENT_SIZES[:-1]))
    masks = np.unpackbits(recording["mask"][~recording["done"]][::3], -1, count=79)
    for player in (0, 1):
        cells, legal, components = jax.device_get(get_slot_orders(games, player))
        row, slot, choice = np.nonzero(legal)
        cell, components = cells[row, slot], components[row, slot, choice]
        expected = masks[:, player].reshape(len(masks), -1, 79)
        actual, order_type = np.zeros_like(expected), components[:, 0]
        actual[row, cell, 0] = 1
        used = True, *(order_type == x for x in (1, 2, 3, 4, u.PRODUCE, u.ATTACK))
        for first_bit, component, is_used in zip(first_bits, components.T, used, strict=True):
            np.maximum.at(actual, (row, cell, first_bit + component), is_used)
        assert (actual <= expected).all()
        # With three or more targets on a side, slots include only the nearest and the farthest.
        expected[g.UNIT_TYPE.get_value(games.units) == u.RANGED, first_bits[-1] :] &= 0
        assert np.argwhere(expected > actual).tolist() == []


def test_view_depends_only_on_recorded_planes_and_masks(games):
    env, recording = make_env(), load_recording(NAME)
    planes, masks = (
        np.unpackbits(recording[name][~recording["done"]][::3], -1, count=count)
        for name, count in (("obs", 27), ("mask", 79))
    )
    reconstruct = jax.jit(jax.vmap(grid.reconstruct_game, (None, 0, 0, None)))
    for seat in (0, 1):
        reconstructed = reconstruct(env.start, planes[:, seat], masks[:, seat], seat)
        chex.assert_trees_all_equal(
            observe_batch(env, reconstructed, seat), observe_batch(env, games, seat)
        )


def test_view_is_symmetric_between_players(games):
    owner = g.OWNER.get_value(games.units)
    units = games.units + g.OWNER.to_bits(np.where(owner > 0, 3 - 2 * owner, 0))
    swapped = games.replace(
        units=units[:, ::-1], orders=games.orders[:, ::-1], stock=games.stock[:, ::-1]
    )
    chex.assert_trees_all_equal(
        observe_batch(make_env(), swapped, 1), observe_batch(make_env(), games, 0)
    )


def test_material_potential_measures_material_advantage():
    env = rlx.make("MicroRTS-8x8")
    potential = jax.jit(lambda game: env.potentials["material"](RoundState(game, 0, None)))
    assert_array_equal(potential(env.start), [0, 0])
    without_worker = env.start.replace(units=env.start.units.at[9].set(0))
    assert_allclose(potential(without_worker), np.tanh([-2 / 16, 2 / 16]), rtol=1e-5)


def test_source_mask_allows_any_order_to_idle_unit():
    env = rlx.make("MicroRTS-8x8", masks="source")
    mask = jax.jit(lambda game: env.view(game, 0)[1])(env.start)
    assert mask[:2].all() and not mask[2:].any()


def test_render_reflects_game_state(games):
    first, later = (
        make_env().render(RoundState(select_rows(games, x), 0, None), None) for x in (0, 5)
    )
    assert first.dtype == np.uint8 and first.shape == later.shape == (460, 480, 3)
    assert (first[:400] != later[:400]).any()


@pytest.mark.parametrize(
    "argument",
    [{"map": 9}, {"rewards": "win"}, {"slots": 0}, {"max_ticks": 1.5}, {"skip": "yes"}],
    ids=str,
)
def test_micro_rts_rejects_invalid_argument(argument):
    with pytest.raises(ValueError, match=f"{next(iter(argument))} .*must be"):
        rlx.make("MicroRTS-8x8", **argument)


def test_tick_rejects_wrong_order_shape():
    with pytest.raises(ValueError, match=r"\(2, 42, 7\)"):
        microrts.tick(make_env().start, np.zeros((2, 64, 7), int))
