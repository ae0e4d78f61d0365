"""Mining beyond the recordings: random play, edge cases, arguments and rendering."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rlx
from rlx_envs.mining import Mining, board
from rlx_envs.rts import units as u
from tests.envs.mining.recordings import KEY, load_recording, replay_recording

ENV = Mining(4)
WORKER_CELL, BASE_CELL = 5, 6  # on the 4x4 map
UP = 0
compute_head_mask = jax.jit(ENV.action_space.head_mask)


def make_action(source, order_type, direction=0, product=0, target=0):
    return np.array([source, order_type, *[direction] * 4, product, target])


def get_legal_choices(ts, *previous_choices):
    return np.flatnonzero(compute_head_mask(ts.mask, tuple(map(np.int32, previous_choices))))


def run_random_episode(key):
    def step(carry, key):
        decision = ENV.action_space.sample(key, carry[1].mask)
        carry = ENV.step(key, carry[0], ENV.action_space.to_action(decision.choices))
        return carry, (carry[0], carry[1].info, decision.dead_end)

    return jax.lax.scan(step, ENV.reset(key), jax.random.split(key, 200))[1]


def test_random_legal_actions_are_accepted_and_conserve_resources():
    run_episodes = jax.jit(jax.vmap(run_random_episode))
    state, info, empty_mask = jax.device_get(run_episodes(jax.random.split(KEY, 100)))
    assert not empty_mask.any()
    assert not any(flags.any() for flags in info.values())
    cells = np.where(board.CLAIMED.get_value(state.cells), 0, state.cells)
    price = np.array([0, 0, 10, 5, 1, 2, 2, 2])[board.UNIT_TYPE.get_value(cells)]
    unit_cost = np.where(board.OWNER.get_value(cells) == board.AGENT, price, 0).sum(-1)
    assert_array_equal(
        board.LOAD.get_value(cells).sum(-1) + state.stock + unit_cost, 40 + 5 + 10 + 1
    )


def test_head_masks_in_initial_state():
    ts = ENV.reset(KEY)[1]
    assert get_legal_choices(ts).tolist() == [WORKER_CELL, BASE_CELL]
    assert get_legal_choices(ts, WORKER_CELL).tolist() == [u.NO_OP, u.MOVE, u.PRODUCE, u.ATTACK]
    assert get_legal_choices(ts, WORKER_CELL, u.MOVE).tolist() == [0, 3]
    # A production ignores the move head.
    assert get_legal_choices(ts, WORKER_CELL, u.PRODUCE).tolist() == []
    # The stock covers a barracks, but not a base.
    assert get_legal_choices(ts, WORKER_CELL, u.PRODUCE, 0, 0, 0, 0).tolist() == [2]
    assert get_legal_choices(ts, WORKER_CELL, u.ATTACK, 0, 0, 0, 0, 0).tolist() == [9]


def test_mask_allows_only_no_op_while_all_units_are_busy():
    state = ENV.reset(KEY)[0]
    state, ts = ENV.step(KEY, state, make_action(WORKER_CELL, u.PRODUCE, product=5))
    assert ts.info["illegal"]
    assert get_legal_choices(ts).tolist() == [BASE_CELL]  # the worker waits but appears idle
    assert ENV.step(KEY, state, make_action(WORKER_CELL, u.NO_OP))[1].info["illegal"]

    state, ts = ENV.step(KEY, state, make_action(BASE_CELL, u.PRODUCE, UP, product=3))
    assert get_legal_choices(ts).tolist() == [WORKER_CELL, BASE_CELL]
    for unit in (WORKER_CELL, BASE_CELL):
        assert get_legal_choices(ts, unit).tolist() == [u.NO_OP]
        assert not any(ENV.step(KEY, state, make_action(unit, u.NO_OP))[1].info.values())
    assert ENV.step(KEY, state, make_action(0, u.NO_OP))[1].info["illegal"]


def test_step_supports_board_full_of_workers():
    state = board.make_initial_state(4)
    cells = jnp.where(state.cells == 0, state.cells[WORKER_CELL], state.cells)
    ts = ENV.step(KEY, state._replace(cells=cells), make_action(1, u.HARVEST, 3))[1]
    assert ts.reward == 1 and len(get_legal_choices(ts)) == 12


def test_totals_and_packed_planes_match_recording():
    recording, (states, _) = load_recording(10), replay_recording(10)
    episode = np.flatnonzero(recording["policy"] == 4)[0]
    state = jax.tree.map(lambda leaf: leaf[episode, 139], states)
    obs = (
        Mining(10, totals=True, packed=True)
        .step(KEY, state, recording["action"][episode, 139])[1]
        .obs
    )
    piles = recording["unit_resources"][episode, 140] * (recording["unit_type"][episode, 140] == 1)
    expected = [piles[0, 0], piles[9, 9], recording["stock"][episode, 140, 0]]
    np.testing.assert_allclose(10 * obs["totals"], expected, rtol=1e-6)
    planes = obs["planes"][..., None] >> np.arange(27) & 1
    assert_array_equal(np.packbits(planes, axis=-1), recording["obs"][episode, 140])


@pytest.mark.parametrize("size", [4, 10, 16, 24])
def test_registered_names_create_expected_env(size):
    assert rlx.make(f"Mining-{size}x{size}") == Mining(size, "full")
    space = rlx.make(f"Mining-{size}x{size}", masks="paper").action_space
    assert isinstance(space, rlx.spaces.MultiDiscrete) and space.num_logits == 2 * size**2 + 29


@pytest.mark.parametrize("arguments", [{"size": 5}, {"masks": "none"}, {"totals": "no"}])
def test_mining_rejects_invalid_argument(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be"):
        Mining(**arguments)


def test_step_rejects_wrong_action_shape():
    with pytest.raises(ValueError, match=r"\(8,\), got \(7,\)"):
        ENV.step(KEY, board.make_initial_state(4), jnp.zeros(7, int))


def test_render_highlights_legal_sources():
    state, ts = ENV.step(
        KEY, board.make_initial_state(4), make_action(WORKER_CELL, u.PRODUCE, product=5)
    )
    for masks, highlighted in (("full", [BASE_CELL]), ("paper", [WORKER_CELL, BASE_CELL])):
        image = Mining(4, masks).render(state, ts)
        assert image.dtype == np.uint8 and image.shape == (528, 480, 3)
        corners = image[4:480:120, 4::120].reshape(16, 3)
        assert np.flatnonzero(corners[:, 2] > corners[:, 0]).tolist() == highlighted
