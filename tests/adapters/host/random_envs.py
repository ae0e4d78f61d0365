"""Randomized environments that are sensitive to the order of all calls.

Worker processes import this module, so it must not import pytest or initialize a JAX backend.
"""

from typing import ClassVar

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

ACTION_COUNT = 4
AGENTS = ["a", "b", "c"]


def sample_mask(generator):
    mask = generator.integers(2, size=ACTION_COUNT, dtype=np.int8)
    mask[generator.integers(ACTION_COUNT)] = 1
    return mask


class RandomWalk(gymnasium.Env):
    """Every output depends on the seed and on all earlier calls. The observation is reused."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Discrete(ACTION_COUNT)

    def __init__(self):
        self.position = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:] = self.np_random.normal(size=2)
        return self.position, {"action_mask": sample_mask(self.np_random)}

    def step(self, action):
        self.position += action * self.np_random.normal(size=2)
        reward, terminated = self.np_random.normal() + action, self.np_random.random() < 0.2
        return (
            self.position,
            reward,
            terminated,
            False,
            {"action_mask": sample_mask(self.np_random)},
        )

    def shaping_potential(self):
        return float(self.position.sum())


def make_random_walk():
    return gymnasium.wrappers.TimeLimit(RandomWalk(), 4)


class RandomGameBase:
    """Agents terminate at random, and the rest are truncated after `limit` calls of `step`."""

    metadata: ClassVar = {"name": "random_game"}
    possible_agents = AGENTS
    render_mode = None

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (2,))

    def action_space(self, agent):
        return spaces.Discrete(ACTION_COUNT)

    def shaping_potential(self, agent):
        return 1.0 + self.scores[agent]

    def reset_state(self, seed):
        self.generator = np.random.default_rng(seed)
        self.agents = self.generator.permutation(AGENTS).tolist()
        self.scores = {agent: self.generator.normal() for agent in AGENTS}
        self.step_count, self.limit = 0, self.generator.integers(2, 7)


class RandomAEC(RandomGameBase, pettingzoo.AECEnv):
    """`observe` writes the mask to `infos`. For any agent, it advances the generator."""

    def reset(self, seed=None, options=None):
        self.reset_state(seed)
        self.agent_selection, self.buffer = self.agents[0], np.zeros(2, np.float32)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(AGENTS, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(AGENTS, False) for _ in range(2))
        self.infos = {agent: {"action_mask": np.ones(ACTION_COUNT, np.int8)} for agent in AGENTS}

    def observe(self, agent):
        self.infos[agent] = {"action_mask": sample_mask(self.generator)}
        self.buffer[:] = AGENTS.index(agent), self.scores[agent]
        return self.buffer

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            del self.scores[agent]
            self._was_dead_step(action)
            return
        self.step_count += 1
        self.scores[agent] += action
        self._cumulative_rewards[agent] = 0
        self.rewards = {x: action + self.generator.normal() for x in self.agents}
        self._accumulate_rewards()
        self.terminations[agent] = self.generator.random() < 0.5
        self.truncations = dict.fromkeys(self.agents, self.step_count == self.limit)
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self._deads_step_first()


class RandomParallel(RandomGameBase, pettingzoo.ParallelEnv):
    """The results depend on the order of `actions`."""

    def reset(self, seed=None, options=None):
        self.reset_state(seed)
        return self.observe_agents(self.agents)

    def observe_agents(self, agents):
        observations = {x: np.float32([AGENTS.index(x), self.scores[x]]) for x in agents}
        return observations, {x: {"action_mask": sample_mask(self.generator)} for x in agents}

    def step(self, actions):
        self.step_count += 1
        rewards = {x: action + self.generator.normal() for x, action in actions.items()}
        self.scores |= {x: self.scores[x] + action for x, action in actions.items()}
        terminations = {x: self.generator.random() < 0.35 for x in actions}
        truncations = dict.fromkeys(actions, self.step_count == self.limit)
        self.agents = [x for x in actions if not (terminations[x] or truncations[x])]
        observations, infos = self.observe_agents(actions)
        return observations, rewards, terminations, truncations, infos


class Race(pettingzoo.AECEnv):
    """The first agent is random. All get rewards, action 2 terminates, and "c" may join late."""

    metadata: ClassVar = {"render_modes": ["ansi"]}
    possible_agents: ClassVar = ["a", "b", "c"]

    def __init__(self, limit=6):
        self.limit = limit

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.move_count, self.agents = 0, []
        self.rewards, self._cumulative_rewards, self.infos = {}, {}, {}
        self.terminations, self.truncations = {}, {}
        self.add_agent("a")
        self.add_agent("b")
        self.agent_selection = "ab"[np.random.default_rng(seed).integers(2)]
        self._cumulative_rewards["b"] = -0.5  # a reward at reset

    def add_agent(self, agent):
        self.agents.append(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = {"action_mask": np.array([agent != "b", 1, 1], np.int8)}

    def observe(self, agent):
        return np.array([self.move_count, "abc".index(agent)], np.float32)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self.move_count += 1
        if self.move_count == 2 and action == 1:
            self.add_agent("c")
        self._cumulative_rewards[agent] = 0
        self.rewards = {x: action + self.move_count * "abc".index(x) for x in self.agents}
        self._accumulate_rewards()
        self.terminations[agent] = action == 2
        self.truncations = dict.fromkeys(self.agents, self.move_count == self.limit)
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self._deads_step_first()

    def render(self):
        return f"move {self.move_count}"
