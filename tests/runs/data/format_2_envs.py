"""User-defined environments of the runs in format_2, which import this file: never edit it."""

import jax
import jax.numpy as jnp

import rlx
from rlx.spaces import Box, Dependent, Dict, Discrete, Each


class ThreeStepEnv(rlx.Env):
    """Base class for episodes of three steps, each with a new random observation."""

    def reset(self, key):
        return self.make_time_step(key, jnp.int32(0), 0.0)

    def step(self, key, state, action):
        return self.make_time_step(key, state[1] + 1, self.compute_reward(state[0], action))

    def make_time_step(self, key, step_count, reward):
        obs, mask = self.sample_observation(key)
        ts = rlx.TimeStep(obs, mask, reward, terminated=step_count == 3)
        return (obs, step_count), ts.replace(player=step_count % self.num_players)


class PaddedItems(ThreeStepEnv):
    """Select one of up to five items. Rows of zeros are padding."""

    action_space = Discrete(5)

    def sample_observation(self, key):
        item_key, count_key = jax.random.split(key)
        mask = jnp.arange(5) < jax.random.randint(count_key, (), 2, 6)
        items = mask[:, None] * jax.random.uniform(item_key, (5, 3), minval=1, maxval=4)
        return {"items": items, "current_index": mask.sum() - 1}, mask

    def compute_reward(self, obs, action):
        return obs["items"][action, 0]


def select_largest_item(key, obs, mask):
    return obs["items"][:, 0].argmax()


def get_head_mask(mask, earlier):
    return mask.any() & (jnp.arange(3) != earlier[0]) if earlier else mask


class GridUnits(ThreeStepEnv):
    """Each occupied cell of a 3 by 4 grid makes two dependent choices."""

    action_space = Each(Dependent((2, 3), get_head_mask), 12)

    def sample_observation(self, key):
        grid = jax.random.normal(key, (3, 4, 2))
        return grid, jnp.repeat(grid[..., 0].reshape(12, 1) > 0, 2, axis=1)

    def compute_reward(self, obs, action):
        return (obs[..., 1].ravel() * (action[:, 1] - action[:, 0])).mean()


class Auction(ThreeStepEnv):
    """A zero-sum game for two players, whose action has a discrete and a continuous part."""

    num_players = 2
    action_space = Dict(lot=Discrete(3), bid=Box(0.0, 2.0, ()))

    def sample_observation(self, key):
        values = jax.random.uniform(key, (3,))
        return values, {"lot": jnp.arange(3) != values.argmin()}

    def compute_reward(self, obs, action):
        return 1 - jnp.abs(obs[action["lot"]] - action["bid"])
