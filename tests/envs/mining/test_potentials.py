"""The Mining potentials, on the recorded episode with the maximum return."""

import jax
import numpy as np
from numpy.testing import assert_array_equal

from rlx_envs.mining import Mining
from rlx_envs.rts import units as u
from tests.envs.mining.recordings import get_transitions, load_recording, replay_recording

POTENTIALS = Mining(10).potentials


def evaluate_on_best_episode(name):
    recording = load_recording(10)
    episode = np.flatnonzero(recording["policy"] == 4)[0]
    length = recording["length"][episode]
    states = jax.tree.map(lambda leaf: leaf[episode, : length + 1], replay_recording(10)[0])
    return jax.jit(jax.vmap(POTENTIALS[name]))(states), recording["action"][episode, :length]


def test_distance_potential_counts_steps_to_next_target():
    values, _ = evaluate_on_best_episode("distance")
    # Move, harvest, move, return: each target is one step from the previous one.
    assert_array_equal(values[:5], [-0.5, 0, -0.5, 0, -0.5])
    assert values.min() == -0.5 * 15  # from (1, 1) to a cell beside (9, 9)
    assert values[-1] == 0


def test_subgoal_potential_rewards_trajectory_and_far_base():
    terms, actions = evaluate_on_best_episode("subgoal")
    assert (terms["route"][0], terms["bases"][0]) == (-0.5 * (1 + 16), -0.5 * (25 + 25))
    assert terms["route"][-1] == terms["bases"][-1] == 0
    (build_step,) = np.flatnonzero(actions[:, 1] == u.PRODUCE)
    assert terms["route"][build_step] == 0
    assert np.diff(terms["bases"])[build_step] == 0.5 * 25


def test_potentials_are_bounded_and_maximal_at_goal():
    states = get_transitions(10)[0]
    values = jax.jit(
        jax.vmap(lambda state: [potential(state) for potential in POTENTIALS.values()])
    )(states)
    for value in jax.tree.leaves(values):
        assert value.min() >= -25 and value.max() == 0
