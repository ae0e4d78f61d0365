"""Comparing the host adapters with Gymnasium's and PettingZoo's documented loops."""

from collections import Counter
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import pytest
from gymnasium import spaces

import rlx
from rlx.adapters import adapt, in_workers
from rlx.shaping import shaping_reward
from tests.adapters.helpers import KEY

pettingzoo = pytest.importorskip("pettingzoo")

from pettingzoo.utils import conversions, wrappers  # noqa: E402

from tests.adapters.host.random_envs import AGENTS, RandomAEC, RandomParallel, make_random_walk  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:The `infos` dictionary")

GAMMA = 0.9


def record_steps(env, row_count, step_count):
    """Return each row's seed with its `step_count` steps of random legal play."""
    keys, generator = jax.random.split(KEY, row_count), np.random.default_rng(0)

    @jax.jit
    @jax.vmap
    def step_and_restart(state, action):
        state, ts = env.step(KEY, state, action)
        first_state, first_ts = env.restart(KEY, state)
        continued = state, ts.obs, ts.mask, ts.player
        restarted = first_state, first_ts.obs, first_ts.mask, first_ts.player
        return state, ts, jax.tree.map(partial(jax.numpy.where, ts.done), restarted, continued)

    get_potential = env.potentials["own"]
    state, ts = jax.jit(jax.vmap(env.reset))(keys)
    start, history = (state, ts.obs, ts.mask, ts.player), []
    for _ in range(step_count):
        action = (generator.random(start[2].shape) * np.asarray(start[2])).argmax(-1)
        state, ts, next_start = step_and_restart(start[0], action)
        previous = StepInput(get_potential(start[0]), *start[1:])
        history.append(StepRecord(previous, action, ts, get_potential(state)))
        start = next_start
    seeds = jax.jit(jax.vmap(partial(jax.random.bits, shape=(1,))))(keys).ravel().tolist()
    history = jax.device_get(history)
    rows = [[jax.tree.map(lambda x, i=i: x[i], x) for x in history] for i in range(row_count)]
    return zip(seeds, rows, strict=True)


class StepInput(NamedTuple):
    potential: Any
    obs: Any
    mask: Any
    player: Any


class StepRecord(NamedTuple):
    start: StepInput
    action: Any
    ts: rlx.TimeStep
    potential: Any


def sum_discounted_shaping(steps):
    total, discount = 0.0, 1.0
    for start, _, ts, potential in steps:
        gamma = GAMMA**ts.duration
        term = shaping_reward(start.potential, potential, gamma=gamma, terminated=ts.terminated)
        total, discount = total + discount * np.asarray(term), discount * gamma
    return total


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("worker_count", [0, 3])
def test_gymnasium_adapter_matches_library_loop(worker_count):
    env, end_counts = adapt(make_random_walk), Counter()
    for seed, steps in record_steps(in_workers(env, worker_count) if worker_count else env, 8, 24):
        reference = make_random_walk()
        get_potential = reference.unwrapped.shaping_potential
        obs, info = reference.reset(seed=seed)
        episode, first_potential = [], get_potential()
        for step in steps:
            assert_close(step.start.obs, obs)
            assert_close(step.start.mask, info["action_mask"])
            assert_close(step.start.potential, get_potential())
            obs, reward, terminated, truncated, info = reference.step(step.action)
            assert_close(step.ts.obs, obs)
            assert_close(step.ts.reward, reward)
            assert (step.ts.terminated, step.ts.truncated) == (terminated, truncated)
            episode.append(step)
            if terminated or truncated:
                last_potential = 0.0 if terminated else get_potential()
                expected = GAMMA ** len(episode) * last_potential - first_potential
                assert_close(sum_discounted_shaping(episode), expected)
                end_counts[terminated, truncated] += 1
                obs, info = reference.reset()
                episode, first_potential = [], get_potential()
    assert len(end_counts) == 3


def get_potentials(reference, players, agents):
    return np.array(
        [reference.unwrapped.shaping_potential(x) if x in agents else 0 for x in players]
    )


def rotate_agents(first):
    return np.roll(AGENTS, -AGENTS.index(first)).tolist()


def assert_same_start(start, agent, obs, info, players, potentials):
    assert players[start.player] == agent
    assert_close(start.obs, obs)
    assert_close(start.mask, info["action_mask"])
    assert_close(start.potential, potentials)


def assert_same_end(episode, players, final_observations, expected_shaping):
    """Assert that `episode` ends as expected. `final_observations` maps each truncated agent."""
    *earlier, last = (step.ts for step in episode)
    assert not any(ts.done for ts in earlier)
    assert (last.terminated, last.truncated) == (not final_observations, bool(final_observations))
    if last.truncated:
        assert_close(last.obs, final_observations[players[last.player]])
    assert_close(sum_discounted_shaping(episode), expected_shaping)


@pytest.mark.parametrize(
    ("make_game", "worker_count"),
    [
        (lambda: RandomAEC(), 0),
        (lambda: wrappers.OrderEnforcingWrapper(wrappers.ClipRewardV1(RandomAEC())), 0),
        (lambda: conversions.parallel_to_aec(RandomParallel()), 0),
        (lambda: RandomAEC(), 2),
    ],
)
def test_aec_adapter_matches_library_loop(make_game, worker_count):
    env, end_counts = adapt(make_game, show_agent=False), Counter()
    for seed, steps in record_steps(in_workers(env, worker_count) if worker_count else env, 32, 18):
        reference = make_game()
        reference.reset(seed=seed)
        players = rotate_agents(reference.agent_selection)
        first_potentials = get_potentials(reference, players, AGENTS)
        episode, final_observations, last_potentials = [], {}, np.zeros(3)
        returns = np.zeros(3)
        for agent in reference.agent_iter():
            obs, reward, terminated, truncated, info = reference.last()
            returns[players.index(agent)] += reward
            assert_close(
                sum(x.ts.reward[players.index(agent)] for x in episode),
                returns[players.index(agent)],
            )
            if terminated or truncated:
                if not terminated:
                    final_observations[agent] = obs.copy()
                    last_potentials += get_potentials(reference, players, [agent])
                reference.step(None)
                continue
            episode.append(step := steps[len(episode)])
            potentials = get_potentials(reference, players, reference.agents)
            assert_same_start(step.start, agent, obs, info, players, potentials)
            reference.step(step.action)
        expected = GAMMA**reference.unwrapped.step_count * last_potentials - first_potentials
        assert_same_end(episode, players, final_observations, expected)
        end_counts[len(final_observations)] += 1
    assert {0, 1, 2} <= end_counts.keys()


@pytest.mark.parametrize("worker_count", [0, 2])
def test_parallel_adapter_matches_library_loop(worker_count):
    env, end_counts = adapt(RandomParallel, show_agent=False), Counter()
    for seed, steps in record_steps(in_workers(env, worker_count) if worker_count else env, 32, 18):
        reference, episode = RandomParallel(), []
        observations, infos = reference.reset(seed=seed)
        first_potentials = get_potentials(reference, AGENTS, AGENTS)
        while reference.agents:
            selected, potentials = {}, get_potentials(reference, AGENTS, reference.agents)
            for x in sorted(reference.agents):
                episode.append(step := steps[len(episode)])
                assert_same_start(step.start, x, observations[x], infos[x], AGENTS, potentials)
                selected[x] = step.action
            actions = {agent: selected[agent] for agent in reference.agents}
            observations, rewards, terminations, truncations, infos = reference.step(actions)
            expected_rewards = np.zeros((len(actions), 3))
            expected_rewards[-1] = [rewards.get(agent, 0) for agent in AGENTS]
            assert_close([x.ts.reward for x in episode[-len(actions) :]], expected_rewards)
        truncated = {x: observations[x] for x in actions if truncations[x] and not terminations[x]}
        last_potentials = get_potentials(reference, AGENTS, truncated)
        expected = GAMMA**reference.step_count * last_potentials - first_potentials
        assert_same_end(episode, AGENTS, truncated, expected)
        end_counts[len(truncated)] += 1
    assert {0, 1, 2} <= end_counts.keys()


class SwitchGame(pettingzoo.ParallelEnv):
    """Action 1 has reward 1 and a large potential, so it is suboptimal if Φ(s_T) is set to 0."""

    metadata: ClassVar = {"name": "switches"}
    possible_agents: ClassVar = ["left", "right"]
    render_mode = None

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.remaining_rounds = list(self.possible_agents), 4
        self.actions = dict.fromkeys(self.agents, 0)
        return self.actions, {x: {} for x in self.agents}

    def step(self, actions):
        self.actions, self.remaining_rounds = dict(actions), self.remaining_rounds - 1
        if not self.remaining_rounds:
            self.agents = []
        terminations, truncations = (
            dict.fromkeys(actions, False),
            dict.fromkeys(actions, not self.remaining_rounds),
        )
        return self.actions, self.actions, terminations, truncations, {x: {} for x in actions}

    def shaping_potential(self, agent):
        return 20 * self.actions[agent]


@pytest.mark.parametrize(
    "make_game", [SwitchGame, lambda: conversions.parallel_to_aec(SwitchGame())]
)
def test_potential_preserves_optimal_policy_in_truncated_game(make_game):
    env = adapt(make_game, show_agent=False)
    settings = {"num_envs": 8, "rollout_length": 64, "total_steps": 16_384, "gamma": 0.9}
    settings |= {"learning_rate": 1e-2, "network": rlx.networks.MLP(())}
    ppo = rlx.PPO(env, potential="own", shaping_span=None, **settings)
    result = rlx.evaluate(env, ppo.policy(ppo.train(KEY)[0]), KEY, 2, greedy=True)
    assert result.seat_returns.tolist() == [[4, 4]] * 2
