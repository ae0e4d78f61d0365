"""Comparison of Mining with every step recorded from µRTS."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rlx
from rlx_envs.mining import Mining, board, rules
from tests.envs.mining.recordings import (
    KEY,
    SIZES,
    get_transitions,
    load_recording,
    replay_recording,
)

parametrize_sizes = pytest.mark.parametrize("size", SIZES)


@parametrize_sizes
def test_time_steps_match_recording(size):
    recording, (_, ts) = load_recording(size), replay_recording(size)
    states, steps = recording["states"], recording["steps"]
    assert ts.obs.dtype == np.uint8
    assert_array_equal(np.packbits(ts.obs, axis=-1)[states], recording["obs"][states])
    assert ts.obs.shape[2:] == (size, size, 27) and ts.obs.max() == 1
    source, *others, target = ts.mask
    assert_array_equal(source[states], recording["source_mask"][states])
    assert_array_equal(target[states], recording["target_mask"][states])
    assert_array_equal(np.concatenate(others, -1), np.ones((*states.shape, 29), bool))
    for name in ("reward", "terminated", "truncated"):
        assert_array_equal(getattr(ts, name)[:, 1:][steps], recording[name][steps])
    names = [f"num_invalid_action_{suffix}" for suffix in ("null", "ownership", "busy_unit")]
    counters = np.stack([ts.info[name] for name in names], -1)
    assert_array_equal(counters[:, 1:][steps], recording["invalid"][steps])
    assert_array_equal(Mining(size, "paper").violations(ts, None), counters.sum(-1))


@parametrize_sizes
def test_states_match_recording(size):
    recording, (state, _) = load_recording(size), replay_recording(size)
    valid = recording["states"]
    cells = np.asarray(board.hide_claims(state.cells[valid])).reshape(-1, size, size)
    fields = {
        "unit_type": board.UNIT_TYPE,
        "unit_owner": board.OWNER,
        "unit_hp": board.HEALTH,
        "unit_resources": board.LOAD,
        "order_type": board.ORDER_TYPE,
        "order_ticks_left": board.TICKS,
    }
    for name, field in fields.items():
        assert_array_equal(field.get_value(cells), recording[name][valid], err_msg=name)
    assert_array_equal(state.stock[valid], recording["stock"][valid][:, 0])


@parametrize_sizes
def test_full_masks_allow_exactly_accepted_orders(size):
    env, recording = Mining(size), load_recording(size)
    states, actions, outcome = get_transitions(size)

    def classify_action(state, action):
        return (
            rules.apply_action(state, action)[1].outcome,
            rlx.masking.judge(env.action_space, state, action).illegal,
            env.step(KEY, state, action)[1].info["illegal"],
        )

    actual_outcome, masked_out, flagged = jax.jit(jax.vmap(classify_action))(states, actions)
    idle = (recording["unit_owner"] == 1) & (recording["order_ticks_left"] == 0)
    all_busy = ~idle.any((2, 3))[:, :-1][recording["steps"]]
    forced_no_op = all_busy & ~recording["invalid"][recording["steps"]].any(-1)
    assert_array_equal(actual_outcome, outcome)
    assert_array_equal(masked_out, (outcome != 1) & ~forced_no_op)
    assert_array_equal(flagged, masked_out)
