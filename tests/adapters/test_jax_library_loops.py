"""The JAX adapters against the wrapped libraries' native loops, on seeded random episodes."""

import copy
from functools import cache

import chex
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pgx
import pytest
from jumanji.environments.routing.connector.generator import UniformRandomGenerator
from jumanji.environments.routing.maze.generator import RandomGenerator

import rlx
from rlx import episodes
from rlx.ppo.rewards import compute_rewards
from rlx.trees import unwrap_key
from tests.adapters.helpers import KEY, make_tiny_ppo

EPISODE_COUNT = 256


def hash_state(state):
    """Return a potential that depends on every element of `state`."""
    leaves = map(unwrap_key, jax.tree.leaves(state))
    return sum(jnp.sin(jnp.float32(x) + index).mean() for index, x in enumerate(leaves))


def split_keys(length):
    """Return the keys for the reset [episodes] and for the steps [episodes, length]."""
    keys = jax.random.split(KEY, (EPISODE_COUNT, length + 1))
    return keys[:, 0], keys[:, 1:]


def play_adapter(env, record_state, length):
    """Play random legal actions. Return the initial state, and records [episodes, length]."""

    def take_step(current, key):
        decision = env.action_space.sample(jax.random.fold_in(key, 1), current.mask)
        action = env.action_space.to_action(decision.choices)
        following, ts = episodes.step_episode(env, key, current, action)
        return following, (action, ts, *record_state(following.state))

    def play_episode(reset_key, step_keys):
        start = episodes.start_episode(env, reset_key)
        return start, *jax.lax.scan(take_step, start, step_keys)[1]

    return jax.device_get(jax.jit(jax.vmap(play_episode))(*split_keys(length)))


def get_valid_steps(done):
    """Return which steps [episodes, length] are at or before the first `done`."""
    assert done.any(1).all()
    return np.arange(done.shape[1]) <= done.argmax(1)[:, None]


def assert_equal_where(live, actual, expected):
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(
            np.float64(actual_leaf[live]), np.float64(expected_leaf[live]), atol=1e-5
        )


def make_jumanji_player(library_env, actions):
    """Return a function from a time limit to the records of `actions`. It compiles once."""

    def play_episode(time_limit, key, actions):
        env = copy.copy(library_env)
        env.time_limit = time_limit

        def take_step(state, action):
            state, time_step = env.step(state, action)
            return state, (time_step, hash_state(state))

        state, first = env.reset(jax.random.key_data(key))
        return first, *jax.lax.scan(take_step, state, actions)[1]

    play_episodes = jax.jit(jax.vmap(play_episode, (None, 0, 0)))
    reset_keys = split_keys(actions.shape[1])[0]
    return lambda time_limit: jax.device_get(play_episodes(time_limit, reset_keys, actions))


def flatten_observation(observation):
    leaves = jax.tree.leaves_with_path(observation)
    return {".".join(entry.name for entry in path): leaf for path, leaf in leaves}


@pytest.mark.parametrize(
    ("name", "arguments", "time_limit"),
    [
        ("CVRP-v1", {}, None),
        ("Maze-v0", {"generator": RandomGenerator(3, 3)}, 4),
        ("Tetris-v0", {"num_rows": 6, "num_cols": 5}, 4),  # a joint mask
        ("Connector-v3", {"generator": UniformRandomGenerator(3, 2)}, 4),  # a discount per agent
    ],
)
def test_jumanji_adapter_matches_library_loop(name, arguments, time_limit):
    limit = {"time_limit": time_limit} if time_limit else {}
    env = rlx.make(f"jumanji:{name}", **arguments, **limit)
    start, actions, ts, potentials = play_adapter(
        env, lambda state: [hash_state(state)], time_limit or 40
    )
    play_jumanji = make_jumanji_player(jumanji.make(name, **arguments, **limit), actions)
    first, expected, expected_potentials = play_jumanji(time_limit)
    chex.assert_trees_all_close(start.obs, flatten_observation(first.observation))
    live = get_valid_steps(expected.last())
    mask = np.stack(ts.mask, 2) if isinstance(ts.mask, tuple) else ts.mask
    assert_equal_where(live, mask, expected.observation.action_mask)
    assert_equal_where(live, ts.obs, flatten_observation(expected.observation))
    assert_equal_where(live, ts.reward, expected.reward.reshape(*live.shape, -1).sum(-1))
    assert_equal_where(live, (ts.done, potentials), (expected.last(), expected_potentials))
    # jumanji does not flag truncation, so a step is terminal if it also ends a longer episode.
    unlimited = play_jumanji(1000)[1] if limit else expected
    assert_equal_where(live, ts.terminated, unlimited.last())
    assert ts.terminated[live].any() and (ts.done & ~ts.terminated)[live].any() == bool(limit)


@cache
def play_pgx_adapter(name, time_limit):
    env = rlx.make(f"pgx:{name}", time_limit=time_limit, history=0)

    def record_state(state):
        return hash_state(state.game), state.game.current_player, state.game.rewards

    return play_adapter(env, record_state, time_limit)


@pytest.mark.parametrize(
    ("name", "time_limit"),
    [("tic_tac_toe", 7), ("leduc_holdem", 3), ("minatar-breakout", 9), ("sparrow_mahjong", 22)],
)
def test_pgx_adapter_matches_library_loop(name, time_limit):
    game = pgx.make(name)
    start, actions, ts, potentials, *_ = play_pgx_adapter(name, time_limit)

    def take_step(state, inputs):
        following = game.step(state, *inputs)
        return following, (state.current_player, following, hash_state(following))

    def play_episode(reset_key, step_keys, actions):
        first = game.init(reset_key)
        return first, *jax.lax.scan(take_step, first, (actions, step_keys))[1]

    first, actor_ids, expected, expected_potentials = jax.device_get(
        jax.jit(jax.vmap(play_episode))(*split_keys(time_limit), actions)
    )
    chex.assert_trees_all_equal(start[1:3], (first.observation, first.legal_action_mask))
    done = expected.terminated | (np.arange(time_limit) == time_limit - 1)
    live = get_valid_steps(done)
    assert_equal_where(live, (ts.obs, ts.mask), (expected.observation, expected.legal_action_mask))
    assert_equal_where(live, (ts.terminated, ts.done), (expected.terminated, done))
    assert_equal_where(live, potentials, expected_potentials)
    assert ts.terminated[live].any() and (ts.done & ~ts.terminated)[live].any()

    actor_indices = np.column_stack([start.player, ts.player[:, :-1]])
    for episode, steps in enumerate(live):
        pairs = set(zip(actor_indices[episode, steps], actor_ids[episode, steps], strict=True))
        assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))  # one-to-one
        rewards, expected_rewards = ts.reward[episode, steps], expected.rewards[episode, steps]
        for index, player_id in pairs:
            if rewards.ndim == 1:
                actual = np.where(actor_indices[episode, steps] == index, rewards, -rewards)
            else:
                actual = rewards[:, index]
            np.testing.assert_array_equal(actual, expected_rewards[:, player_id])


def test_pgx_adapter_orders_three_players_and_their_rewards_by_turn():
    start, _, ts, _, current_ids, rewards_by_id = play_pgx_adapter("sparrow_mahjong", 22)
    ids = np.column_stack([start.state.first_player, current_ids[:, :2]])
    last = ts.terminated.argmax(1)
    all_moved = last >= 2
    assert (ts.player[all_moved, :2] == np.array([1, 2])).all()
    assert len(np.unique(ids[all_moved], axis=0)) == 6
    actual, expected = (x[np.arange(EPISODE_COUNT), last] for x in (ts.reward, rewards_by_id))
    expected = np.take_along_axis(expected, ids, 1)
    np.testing.assert_array_equal(actual[all_moved], expected[all_moved])
    assert actual[all_moved].any() and rlx.make("pgx:sparrow_mahjong").hidden_information


def count_marks(board):
    """Return a potential that weights the current player's marks by 3, and the opponent's by 1."""
    return 1.0 + 3 * board[..., 0].sum((-1, -2)) + board[..., 1].sum((-1, -2))


@pytest.mark.parametrize(
    ("name", "arguments", "from_state", "from_obs"),
    [
        (
            "gymnax:CartPole-v1",
            {"max_steps_in_episode": 16},
            lambda state: 2 + state.x_dot,
            lambda obs: 2 + obs[..., 1],
        ),
        (
            "jumanji:Maze-v0",
            {"num_rows": 3, "num_cols": 3, "time_limit": 4},
            lambda state: 1.0 + state.agent_position.row + state.step_count,
            lambda obs: 1.0 + obs["agent_position.row"] + obs["step_count"],
        ),
        (
            "pgx:tic_tac_toe",
            {"time_limit": 7},
            lambda state: count_marks(state.game.observation),
            count_marks,
        ),
    ],
    ids=["gymnax", "jumanji", "pgx"],
)
def test_discounted_shaping_telescopes_in_every_episode(name, arguments, from_state, from_obs):
    gamma, env = 0.9, rlx.make(name, **arguments)
    sizes = {"num_envs": 8, "rollout_length": 64, "total_steps": 512}
    ppo = make_tiny_ppo(env, potential=from_state, gamma=gamma, optimizer="adam", **sizes)

    @jax.jit
    def collect_rewards(key):
        state = ppo.init(key)
        rollout = rlx.ppo.update.collect_samples(ppo, state)[2]
        rewards = compute_rewards(ppo, env, rollout, state.update)
        return rollout, (rewards.total - rewards.task)[..., 0]

    rollout, shaping = jax.device_get(collect_rewards(KEY))
    # A game's potential is the current player's, and `shaping` is player 0's.
    before = from_obs(rollout.obs) * (1 - 2 * rollout.turns.player)
    after = from_obs(rollout.next_obs) * (1 - 2 * rollout.turns.next_player)
    end_types = set()
    for column in range(8):
        ends = np.flatnonzero((rollout.terminated | rollout.truncated)[:, column])
        for first, last in zip([0, *ends[:-1] + 1], ends, strict=True):
            terms, terminated = shaping[first : last + 1, column], rollout.terminated[last, column]
            final = 0 if terminated else after[last, column]
            expected = gamma ** len(terms) * final - before[first, column]
            assert terms @ gamma ** np.arange(len(terms)) == pytest.approx(expected, abs=1e-4)
            end_types.add(bool(terminated))
    assert end_types == {False, True}
