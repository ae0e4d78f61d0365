import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.spaces import Box, Dict, Discrete, Each


class ActionRecorder(rlx.Env):
    """One step, whose final state is the action that the environment received."""

    space: rlx.spaces.Space = rlx.static()
    mask: object

    action_space = property(lambda self: self.space)

    def reset(self, key):
        return self.space.no_action, rlx.TimeStep(jnp.zeros(1), self.mask)

    def step(self, key, state, action):
        return action, rlx.TimeStep(jnp.zeros(1), self.mask, terminated=True)


def run_episode(env, action):
    result = rlx.evaluate(env, lambda key, obs, mask: action, jax.random.key(0), 1)
    return jax.tree.map(lambda x: x[0], result.final_states), int(result.illegal_actions[0])


@pytest.mark.parametrize(
    ("space", "low", "high"),
    [
        (Box([0, -1, -np.inf], [1, 2, 0], (3,)), [0, -1, -np.inf], [1, 2, 0]),
        (Each(Box(-1, 1, (2, 2)), 3), -1, 1),
    ],
)
def test_function_agent_is_clipped_to_box(space, low, high):
    action = np.random.default_rng(0).normal(0, 5, space.no_action.shape).astype(np.float32)
    received, illegal_count = run_episode(ActionRecorder(space, Box.MASK), action)
    np.testing.assert_array_equal(received, np.clip(action, low, high))
    assert illegal_count == 0


def test_function_agent_keeps_illegal_discrete_choice():
    space = Dict(item=Discrete(2), amount=Box(0, 1, ()))
    env = ActionRecorder(space, {"item": jnp.ones(2, bool)})
    assert run_episode(env, {"item": 7, "amount": 5}) == ({"item": 7, "amount": 1}, 1)
