"""A small environment, with valid and invalid bonuses."""

import jax
import jax.numpy as jnp

import rlx

PHI = jnp.array([3.0, -1.0, 4.0, 1.5, 9.0])


class Ring(rlx.Env):
    """A ring of five cells, with actions forward, backward and stay. Cell 4 may be terminal."""

    has_terminal: bool = rlx.static(True)
    slow_stay: bool = rlx.static(False)
    players: int = rlx.static(1)

    @property
    def action_space(self):
        return rlx.spaces.Discrete(3)

    @property
    def num_players(self):
        return self.players

    def reset(self, key):
        state = {"cell": jnp.int32(1), "player": jnp.int32(0)}
        return state, rlx.TimeStep(get_observation(state), jnp.ones(3, bool))

    def step(self, key, state, action):
        cell = (state["cell"] + jnp.array([1, -1, 0])[action]) % 5
        state = {"cell": cell, "player": (state["player"] + (action < 2)) % self.players}
        return state, rlx.TimeStep(
            get_observation(state),
            jnp.ones(3, bool),
            reward=-1.0,
            terminated=self.has_terminal & (cell == 4),
            player=state["player"],
            duration=jnp.where(self.slow_stay & (action == 2), 2.0, 1.0),
        )


def get_observation(state):
    return jax.nn.one_hot(state["cell"], 5)


def get_potential(state):
    return PHI[state["cell"]]


def compute_shaping(state, action, next_state, gamma, terminated):
    return gamma * jnp.where(terminated, 0, get_potential(next_state)) - get_potential(state)


def reward_progress_only(state, action, next_state):
    return jnp.maximum(get_potential(next_state) - get_potential(state), 0)


def shape_with_action_bias(state, action, next_state, gamma, terminated):
    return compute_shaping(state, action, next_state, gamma, terminated) + 0.05 * (action == 2)


def shape_without_gamma(state, action, next_state, terminated):
    return compute_shaping(state, action, next_state, 1.0, terminated)


def shape_with_terminal_potential(state, action, next_state, gamma):
    return compute_shaping(state, action, next_state, gamma, False)


def shape_with_fixed_gamma(state, action, next_state, terminated):
    return compute_shaping(state, action, next_state, 0.9, terminated)
