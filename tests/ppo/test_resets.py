"""Initial states are exact under every reset strategy, and costly ones are drawn sparingly."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import rlx
from rlx.backend import use_backend
from rlx.ppo.random_inputs import get_next_key

NUM_ENVS, LENGTH, UPDATE_COUNT = 64, 50, 4
KEY = jax.random.key(0)

batch_sizes = []  # of each call of a reset that ran


def record_batch_size(x):
    batch_sizes.append(x.size)
    return x


class State(NamedTuple):
    draw: jax.Array  # uniform in [0, 1), fixed for the episode
    time: jax.Array
    episode: jax.Array
    workload: jax.Array


class RandomStartEnv(rlx.Env):
    """An episode ends at `time_limit`, or in each step with `end_probability` times its draw."""

    end_probability: float
    time_limit: int
    # The reset updates `width` numbers `depth` times.
    width: int = rlx.static()
    depth: int = rlx.static()
    counts_episodes: bool = rlx.static(False)
    num_players: int = rlx.static(1)
    offset: float = 1.0  # a traced value that the reset reads

    action_space = rlx.spaces.Discrete(2)

    def reset(self, key):
        draw = jax.random.uniform(key)
        draw = jax.pure_callback(record_batch_size, draw, draw, vmap_method="expand_dims")
        workload = jax.lax.fori_loop(
            0,
            self.depth,
            lambda _, x: -(x[::-1] + self.offset),
            draw + jnp.arange(self.width),
        )
        return self.make_timestep(State(draw, 0, 0, workload.max()))

    def restart(self, key, state):
        start, _ = self.reset(key)
        return self.make_timestep(
            start._replace(episode=state.episode + 1 if self.counts_episodes else 0)
        )

    def step(self, key, state, action):
        state, ts = self.make_timestep(state._replace(time=state.time + 1))
        # Episode lengths depend on the draw, which would expose a selection bias.
        terminated = jax.random.uniform(key) < self.end_probability * (0.5 + state.draw)
        truncated, player = state.time >= self.time_limit, state.time % self.num_players
        return state, ts.replace(terminated=terminated, truncated=truncated, player=player)

    def make_timestep(self, state):
        return state, rlx.TimeStep(state._asdict(), jnp.ones(2, bool))


RESETS = {
    "cheap": {"width": 1, "depth": 1},
    "wide": {"width": 2048, "depth": 2},
    "deep": {"width": 1, "depth": 200},
    "wide and deep": {"width": 128, "depth": 200},
    "reads the last state": {"width": 128, "depth": 200, "counts_episodes": True},
}
# The end probability and the time limit.
EPISODES = {
    "rare ends": (0.01, 10**6),
    "frequent ends": (0.2, 10**6),
    "simultaneous ends": (0.0, 7),
    "one step": (0.0, 1),
}


def get_draw(state):
    return state.draw


def make_ppo(reset, episodes, num_players=1, **settings):
    env = RandomStartEnv(*EPISODES[episodes], **RESETS[reset], num_players=num_players)
    settings |= {"network": rlx.networks.MLP(()), "potential": get_draw}
    return rlx.PPO(env, num_envs=NUM_ENVS, rollout_length=LENGTH, **settings)


@jax.jit
def collect_rollouts(ppo, key):
    """Return `first`, the observations and `done` of consecutive rollouts, [T, N] each."""

    def collect_rollout(state, _):
        _, runner, rollout = rlx.ppo.update.collect_samples(ppo, state)
        state = state.replace(runner=runner, key=get_next_key(state.key))
        return state, (rollout.first, rollout.obs, rollout.terminated | rollout.truncated)

    rollouts = jax.lax.scan(collect_rollout, ppo.init(key), length=UPDATE_COUNT)[1]
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rollouts)


@functools.cache
def collect_on_backend(backend, reset, episodes):
    batch_sizes.clear()
    with use_backend(backend):
        rollouts = jax.device_get(collect_rollouts(make_ppo(reset, episodes), KEY))
    return *rollouts, tuple(batch_sizes)


@pytest.mark.parametrize("episodes", EPISODES)
@pytest.mark.parametrize("reset", RESETS)
def test_initial_states_are_independent_and_uniform(reset, episodes):
    first, obs, done, _ = collect_on_backend("cpu", reset, episodes)
    np.testing.assert_array_equal(first[1:], done[:-1])
    np.testing.assert_array_equal(first, obs["time"] == 0)
    continues = ~first[1:]
    np.testing.assert_array_equal(obs["draw"][1:][continues], obs["draw"][:-1][continues])

    by_time, by_env = obs["draw"][first], obs["draw"].T[first.T]
    assert len(by_time) > 2 * NUM_ENVS
    assert stats.kstest(by_time, "uniform").pvalue > 1e-4
    for draws in (by_time, by_env):
        assert stats.pearsonr(draws[1:], draws[:-1]).pvalue > 1e-4
    # A float32 draw has 2^23 values, so a few repeats occur by chance.
    expected_repeats = len(by_time) ** 2 / 2**24
    assert len(by_time) - len(np.unique(by_time)) <= stats.poisson.ppf(1 - 1e-4, expected_repeats)


@pytest.mark.parametrize("reset", RESETS)
def test_back_ends_sample_same_initial_states(reset):
    for episodes in EPISODES:
        rollouts = (
            collect_on_backend(name, reset, episodes)[:3] for name in ("cpu", "accelerator")
        )
        chex.assert_trees_all_close(*rollouts, atol=1e-6)


@pytest.mark.parametrize("reset", ["wide", "wide and deep", "reads the last state"])
def test_wide_reset_cost_is_proportional_to_ended_episodes(reset):
    *_, done, sizes = collect_on_backend("cpu", reset, "rare ends")
    assert done.sum() <= sum(sizes) - NUM_ENVS <= 2 * done.sum()


@pytest.mark.parametrize(
    ("backend", "reset"),
    [("cpu", "deep"), ("accelerator", "deep"), ("accelerator", "wide and deep")],
)
def test_deep_reset_runs_few_times_per_rollout(backend, reset):
    *_, done, sizes = collect_on_backend(backend, reset, "rare ends")
    assert len(sizes) <= 4 * UPDATE_COUNT < done.any(1).sum() / 4


def test_deep_reset_without_prefetching_matches_cheap_reset():
    _, obs, _ = collect_rollouts(make_ppo("deep", "rare ends", prefetch_resets=False), KEY)
    expected = collect_on_backend("cpu", "cheap", "rare ends")[1]["draw"]
    np.testing.assert_array_equal(obs["draw"], expected)


@pytest.mark.parametrize("reset", RESETS)
def test_simultaneous_episode_ends_use_one_reset_call(reset):
    *_, done, sizes = collect_on_backend("cpu", reset, "simultaneous ends")
    assert sizes == (NUM_ENVS,) * (1 + done.all(1).sum())


@pytest.mark.parametrize("episodes", EPISODES)
def test_restart_receives_final_state_of_same_environment(episodes):
    first, obs, *_ = collect_on_backend("cpu", "reads the last state", episodes)
    np.testing.assert_array_equal(obs["episode"], first.cumsum(0) - 1)


@pytest.mark.parametrize("reset", ["wide", "deep"])
def test_vmapped_trial_equals_single_trial(reset):
    probabilities, ppo = jnp.array([0.01, 0.2]), make_ppo(reset, "rare ends")

    def collect_trial(probability):
        return collect_rollouts(ppo.replace(env=ppo.env.replace(end_probability=probability)), KEY)

    with use_backend("cpu"):
        trials = jax.jit(jax.vmap(collect_trial))(probabilities)
    for index, episodes in enumerate(["rare ends", "frequent ends"]):
        trial = jax.tree.map(lambda x: x[index], trials)  # noqa: B023
        chex.assert_trees_all_close(
            trial, collect_on_backend("cpu", reset, episodes)[:3], atol=1e-6
        )


@pytest.mark.parametrize("reset", ["wide", "deep"])
def test_each_episode_samples_opponent_and_player_index(reset):
    opponents = {"opponents": ["self", "random"], "opponent_weights": [1, 3]}
    ppo = make_ppo(reset, "rare ends", num_players=2, **opponents).replace(rollout_length=800)
    rollout = jax.device_get(
        jax.jit(lambda: rlx.ppo.update.collect_samples(ppo, ppo.init(KEY))[2])()
    )
    assignment = 2 * rollout.turns.assignment.opponent + rollout.turns.assignment.player
    assert ((assignment[1:] == assignment[:-1]) | rollout.first[1:]).all()
    counts = np.bincount(assignment[rollout.first], minlength=4)
    assert stats.chisquare(counts, counts.sum() * np.array([1, 1, 3, 3]) / 8).pvalue > 1e-4
