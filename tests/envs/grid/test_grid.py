import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rlx
from rlx_envs.grid import Flags, GridWorld

KEY = jax.random.key(0)
UP, RIGHT, DOWN, LEFT = range(4)


def run_actions(env, actions):
    history = [env.reset(KEY)]
    for action in actions:
        history.append(env.step(KEY, history[-1][0], jnp.int32(action)))
    return history


@pytest.mark.parametrize(
    ("name", "steps"),
    [("GridWorld-10x10", 22.00), ("GridWorld-50x50", 120.68), ("Flags-5x5", 27.53)],
)
def test_mdp_optimal_step_count_matches_reference(name, steps):
    mdp = rlx.make(name).mdp()
    assert -mdp.start @ rlx.tabular.solve(mdp).values == pytest.approx(steps, abs=0.005)


@pytest.mark.parametrize("env", [GridWorld(3, "goal"), Flags(slip=0.5)])
def test_step_distribution_matches_mdp(env):
    mdp, states = env.mdp(), env.states()
    size, sample_count = len(mdp.mask), 2000
    assert_array_equal(jax.vmap(env.index)(states), np.arange(size))

    def step(key, state, action):
        state, ts = env.step(key, state._replace(time=0), action)
        return env.index(state), ts.reward, ts.terminated, ts.mask

    for axes in ((0, None, None), (None, None, 0), (None, 0, None)):
        step = jax.vmap(step, axes)
    next_index, reward, terminated, mask = jax.device_get(
        jax.jit(step)(jax.random.split(KEY, sample_count), states, jnp.arange(4))
    )
    for state, action in np.argwhere(mdp.probs.any(-1)):
        index = state, action
        assert_array_equal(terminated[index], mdp.terminal[next_index[index]])
        assert_array_equal(mask[index], mdp.mask[next_index[index]])
        expected = np.bincount(mdp.next_states[index], mdp.probs[index], size)
        assert_allclose(
            np.bincount(next_index[index], minlength=size) / sample_count, expected, atol=0.04
        )
        outcome = (next_index[index][:, None] == mdp.next_states[index]).argmax(-1)
        assert_array_equal(reward[index], mdp.rewards[index][outcome])


@pytest.mark.parametrize(
    ("reward", "expected_rewards"), [("step", [-1] * 5), ("goal", [0, 0, 0, 0, 1])]
)
def test_step_follows_path_to_goal(reward, expected_rewards):
    env = GridWorld(3, reward, slip=0.0, max_steps=5)
    states, steps = zip(*run_actions(env, [LEFT, UP, UP, RIGHT, RIGHT]), strict=True)
    assert [s.position.tolist() for s in states] == [[2, 0], [2, 0], [1, 0], [0, 0], [0, 1], [0, 2]]
    assert [ts.reward for ts in steps[1:]] == expected_rewards
    assert [ts.info["illegal"] for ts in steps] == [0, 1, 0, 0, 0, 0]
    assert [ts.terminated for ts in steps] == [0, 0, 0, 0, 0, 1]
    assert not any(ts.truncated for ts in steps)
    assert steps[0].mask.tolist() == [True, True, False, False]
    assert steps[2].obs.tolist() == [0, 1, 0, 1, 0, 0]


def test_time_limit_truncates_episode():
    steps = [ts for _, ts in run_actions(GridWorld(2, slip=0.0), [UP, DOWN] * 20)]
    assert [ts.truncated for ts in steps] == [False] * 40 + [True]
    assert not steps[-1].terminated


def test_flags_are_collected_only_in_order():
    env = Flags(slip=0.0)
    path = [RIGHT] * 4 + [UP] * 4 + [LEFT] * 3 + [DOWN, DOWN, DOWN, LEFT, DOWN]
    history = run_actions(env, path + [RIGHT] * 4 + [UP] * 4)
    reached = [int(state.reached) for state, _ in history]
    assert [reached.index(n) for n in range(6)] == [0, 5, 12, 15, 20, 24]
    assert [ts.terminated for _, ts in history] == [False] * 24 + [True]


def test_potentials_estimate_state_value():
    start = Flags().reset(KEY)[0]
    assert Flags().potentials["distance"](start) == pytest.approx(-22 / 0.8)
    assert Flags().potentials["subgoal"](start) == pytest.approx(-27.5 * 4.5 / 5)
    env = Flags(slip=0.0)  # with slip=0, the distance potential is exact
    distance = jax.vmap(env.potentials["distance"])(env.states())
    assert_allclose(distance, rlx.tabular.solve(env.mdp()).values)
    env = GridWorld(3, "goal")
    assert_allclose(jax.vmap(env.potentials["distance"])(env.states())[::2], [0.5, 1, 0.5, 0, 0.5])


def test_slip_supports_vmap():
    def measure_up_fraction(slip):
        env = GridWorld(slip=slip)
        step = jax.vmap(env.step, (0, None, None))
        return (
            step(jax.random.split(KEY, 4000), env.reset(KEY)[0], UP)[0].position[:, 0] == 8
        ).mean()

    assert_allclose(
        jax.jit(jax.vmap(measure_up_fraction))(jnp.array([0, 0.2, 0.8])), [1, 0.85, 0.4], atol=0.03
    )


@pytest.mark.parametrize("env", [Flags(), GridWorld(50)])
def test_render_shows_legal_moves(env):
    state, ts = env.reset(KEY)
    image = env.render(state, ts)
    assert (image.shape, image.dtype) == ((500, 500, 3), np.uint8)
    assert (image != env.render(state, ts.replace(mask=ts.mask.at[UP].set(False)))).any()


@pytest.mark.parametrize(
    "arguments",
    [
        {"size": 1},
        {"size": 2.5},
        {"reward": "x"},
        {"slip": 1},
        {"slip": "x"},
        {"slip": (0.1, 0.2)},
        {"slip": True},
        {"slip": None},
        {"max_steps": 0},
    ],
)
def test_grid_world_rejects_invalid_argument(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        rlx.make("GridWorld-10x10", **arguments).reset(KEY)


@pytest.mark.usefixtures("optimized")
@pytest.mark.presets
def test_distance_potential_speeds_up_sparse_reward_training():
    env = rlx.make("GridWorld-50x50", reward="goal")
    ppo = rlx.PPO(env, potential="distance", **(env.preset | {"total_steps": 40 * 1024}))
    train = jax.jit(lambda ppo, keys: jax.lax.map(ppo.train, keys)[1]["episode_length"])

    def count_updates_to_solve(scale):
        solved = (
            np.asarray(train(ppo.replace(shaping_scale=scale), jax.random.split(KEY, 8))) <= 156.9
        )
        return np.where(solved, np.arange(1, 41), 41).min(1)

    shaped, unshaped = count_updates_to_solve(1.0), count_updates_to_solve(0.0)
    assert shaped.max() <= 20
    assert 3 * np.median(shaped) <= np.median(unshaped)
