"""The script that plays in Gym-µRTS, tested against a fake engine built on rlx's rules."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.microrts.play import Agent, play_games
from rlx_envs import microrts
from rlx_envs.microrts import game as g
from tests.envs.microrts.recordings import DATA_DIRECTORY

KEY, TICKS = jax.random.key(0), 120


class FakeEngine:
    """A fake of the Gym-µRTS wrapper, with one game against a passive bot."""

    def __init__(self, start):
        self.game = start

    def reset(self):
        return np.asarray(microrts.planes(self.game, 0))[None]

    def get_action_mask(self):
        masks = np.asarray(microrts.cell_masks(self.game, 0), np.int32).reshape(1, -1, 79)
        self.source_unit_mask = masks[..., 0]
        return masks[..., 1:]

    def step(self, orders):
        self.game, raw_rewards = microrts.tick(self.game, np.concatenate([orders, 0 * orders]))
        raw_rewards = np.asarray(raw_rewards)[0]
        return (
            self.reset(),
            raw_rewards[:1],
            [int(self.game.time) == TICKS],
            [{"raw_rewards": raw_rewards}],
        )


class ObservationHashPolicy:
    """A deterministic policy whose choices are sensitive to each unit's observation."""

    def initial_memory(self):
        return None

    def bind_env(self, env, obs):
        return self

    def step(self, key, obs, mask, memory=None, greedy=False):
        scores = obs["near"].sum((1, 2))[:, None] * jnp.arange(3, 17) ** 2 % 31
        return jnp.where(mask, scores, -1).argmax(-1), None


@pytest.mark.presets
def test_play_games_reproduces_training_environment_trajectory():
    env = microrts.micro_rts(DATA_DIRECTORY / "maps" / "crowded7x6.xml")
    engine = FakeEngine(env.start)
    assert play_games(engine, Agent(env, ObservationHashPolicy(), KEY, False), 1) == ({0: 1}, TICKS)

    game, actions, act = env.start, [], jax.jit(ObservationHashPolicy().step)
    for _ in range(TICKS):
        actions.append(np.asarray(act(KEY, *env.view(game, 0))[0]))
        game, _ = env.play(KEY, game, np.stack([actions[-1], 0 * actions[-1]]))
    assert 1 in np.array(actions) and len(np.unique(actions)) > 5  # waits and other orders
    # Gym-µRTS has no wait action, so a waiting unit is idle there.
    orders = np.where(g.ORDER_TYPE.get_value(game.orders) == 0, 0, game.orders)
    chex.assert_trees_all_equal(engine.game, game.replace(orders=orders))
