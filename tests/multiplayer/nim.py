"""A game for run directories, with its optimal policy."""

import jax
import jax.numpy as jnp

import rlx


def select_optimal_move(key, obs, mask):
    return jnp.int32(obs.argmax() % 3 == 2)


class Nim(rlx.Env):
    """Take one or two of ten stones; whoever takes the last wins."""

    action_space = rlx.spaces.Discrete(2)
    num_players = 2
    secret: bool = rlx.static(False)

    hidden_information = property(lambda self: self.secret)
    named_players = property(lambda self: {"perfect": select_optimal_move})
    preset = property(
        lambda self: {
            "network": rlx.networks.MLP((8,)),
            **{"total_steps": 2048, "num_envs": 32, "rollout_length": 8, "learning_rate": 1e-2},
            **{"num_epochs": 1, "num_minibatches": 2},
        }
    )

    def make_timestep(self, stones, player):
        ts = rlx.TimeStep(jax.nn.one_hot(stones, 11), jnp.arange(2) < stones, player=player)
        return (stones, player), ts.replace(reward=stones == 0, terminated=stones == 0)

    def reset(self, key):
        return self.make_timestep(10, 0)

    def step(self, key, state, action):
        return self.make_timestep(state[0] - action - 1, 1 - state[1])
