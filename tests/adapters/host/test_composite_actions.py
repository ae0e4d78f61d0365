"""Gymnasium's Tuple, Dict and large MultiDiscrete actions."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import rlx
from tests.adapters.helpers import KEY, make_tiny_ppo

ONLY_LAST = np.array([False, False, True])
ONLY_FIRST = ONLY_LAST[::-1]
FORCE = spaces.Box(2, 3, (2,), np.float64)
CHOICE = spaces.Discrete(3, start=-1)

# Each case is an action space, a mask, and a predicate for the actions that the mask allows.
CASES = {
    "dict": (
        spaces.Dict(type=CHOICE, force=FORCE, nested=spaces.Tuple([spaces.MultiDiscrete([3, 3])])),
        {"type": ONLY_LAST, "nested": ((ONLY_LAST, ONLY_FIRST),)},
        lambda action: action["type"] == 1 and list(action["nested"][0]) == [2, 0],
    ),
    "tuple_with_flat_mask": (
        spaces.Tuple([CHOICE, FORCE, spaces.Discrete(3)]),
        np.append(ONLY_LAST, ONLY_FIRST),
        lambda action: (action[0], action[2]) == (1, 0),
    ),
    "long_tuple": (
        spaces.Tuple([CHOICE] * 20),
        (ONLY_LAST, ONLY_FIRST) * 10,
        lambda action: list(action) == [1, -1] * 10,
    ),
    "long_tuple_of_rows": (
        spaces.Tuple([spaces.MultiDiscrete([3, 3])] * 20),
        (np.append(ONLY_LAST, ONLY_FIRST),) * 20,
        lambda action: np.array_equal(action, [[2, 0]] * 20),
    ),
    "large_multi_discrete": (
        spaces.MultiDiscrete([3, 3] * 20),
        np.tile(np.append(ONLY_LAST, [False] * 3), 20),
        lambda action: list(action) == [2, 0] * 20,
    ),
}


class ActionCheckEnv(gymnasium.Env):
    """The reward is 1 if the action satisfies the predicate of `CASES[case]`."""

    observation_space = spaces.Discrete(1)

    def __init__(self, case):
        self.action_space, self.flags, self.is_expected = CASES[case]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return 0, float(self.is_expected(action)), True, False, {}

    def action_masks(self):
        return self.flags


@pytest.mark.parametrize("case", CASES)
def test_train_passes_masked_actions_in_native_format(case):
    ppo = make_tiny_ppo(rlx.adapters.adapt(ActionCheckEnv, case=case))
    state, metrics = ppo.train(KEY)
    assert metrics["episode_return"].tolist() == [1, 1]
    _, mask, is_expected = CASES[case]
    action = jax.jit(lambda state: ppo.policy(state).act(KEY, 0, mask))(state)
    assert is_expected(jax.device_get(action))
