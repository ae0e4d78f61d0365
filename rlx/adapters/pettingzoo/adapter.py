"""The base class that maps PettingZoo's agents to player indices, for both of its APIs."""

import abc
import functools
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium import spaces

from rlx.adapters.host import api, codec, game
from rlx.adapters.pettingzoo import inspection
from rlx.types import Action, Observation

_DUPLICATE_CHECK_STEPS = 200


class AgentObservation(NamedTuple):
    """The current agent's observation. `terminated` and `truncated` describe the whole game."""

    agent: Hashable
    obs: Observation
    info: api.Info
    active_agents: Collection[Hashable] = ()  # those that could get rewards if the game continued
    terminated: bool = False
    truncated: bool = False
    potentials: np.ndarray | None = None  # by agent index, if read before the agents were removed


class Adapter(game.Game, abc.ABC):
    """One PettingZoo environment as a `Game`.

    The players are `possible_agents`, rotated in each episode so that player 0 moves first.
    """

    def __init__(
        self, env: inspection.PettingZooEnv, show_agent: bool | None, render_mode: str | None
    ) -> None:
        self.game, self.layers, self.render_mode = env, inspection.list_layers(env), render_mode
        self._name = api.get_env_name(env)
        self._indices = {agent: i for i, agent in enumerate(getattr(env, "possible_agents", ()))}
        if not self._indices:
            raise api.make_api_error(
                env, "possible_agents must list every agent that can play", "is missing or empty"
            )
        if not inspection.accepts_arguments(env.reset, seed=0):
            raise api.make_api_error(env, "reset must accept seed", "has no such parameter")
        potential = getattr(self._find_layer(codec.POTENTIAL_METHOD), codec.POTENTIAL_METHOD, None)
        if potential and not inspection.accepts_arguments(potential, "agent"):
            raise ValueError(f"{self._name}.shaping_potential must take one argument, the agent")
        self.player_count = len(self._indices)
        self.properties = inspection.infer_properties(env)
        self.action_space = inspection.get_shared_space(env, "action_space")
        self.observation_space = space = inspection.get_shared_space(env, "observation_space")
        self._show_agent, self._is_dict = show_agent, isinstance(space, spaces.Dict)
        if show_agent:
            parts = dict(space.spaces) if self._is_dict else {"observation": space}
            if "agent" in parts:
                raise ValueError(
                    f"show_agent=True adds the key 'agent', which the observation of {self._name} "
                    "already has"
                )
            self.observation_space = spaces.Dict(
                parts | {"agent": spaces.Discrete(self.player_count)}
            )
        # A built-in game, which has a preset name, shows each agent its own perspective.
        should_check = show_agent is None and not self.properties.preset_key[1]
        self._checks_left = _DUPLICATE_CHECK_STEPS if should_check else 0
        self._agents_by_hash: dict[int, Hashable] = {}

    @abc.abstractmethod
    def _reset_game(self, seed: int) -> AgentObservation:
        """Reset the game with `seed`, and return the first agent's observation."""

    @abc.abstractmethod
    def _step_game(self, action: Action) -> tuple[AgentObservation, float, bool]:
        """Apply `action`, and return the next observation, the duration and the illegal flag."""

    @property
    def unwrapped(self) -> inspection.PettingZooEnv:
        return self.game.unwrapped

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Observation, api.Info]:
        super().reset(seed=seed)
        if seed is None:  # many games create a new generator from `seed`, even if it is None
            seed = int(self.np_random.integers(2**31))
        else:
            for agent, index in self._indices.items():  # some games sample from their spaces
                self.game.action_space(agent).seed(seed + 2 * index + 1)
                self.game.observation_space(agent).seed(seed + 2 * index + 2)
        self._pending_rewards = np.zeros(self.player_count)  # the first step reports a reset's
        self._current = self._reset_game(seed)
        if self._current.terminated or self._current.truncated:
            raise ValueError(f"{self._name} must have an active agent after reset, but has none")
        self._first_index = self._get_agent_index(self._current.agent)
        self._player_order = np.roll(np.arange(self.player_count), -self._first_index)
        self._joined_agents: set[Hashable] = set()
        self.turn = game.Turn(0, np.zeros(self.player_count), 1.0, self._update_departures())
        return self._build_observation(), {**self._current.info, "illegal": False}

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, api.Info]:
        current, duration, is_illegal = self._step_game(action)
        if current.obs is None and current.terminated:  # training ignores a terminal observation
            current = self._current._replace(active_agents=(), terminated=True)
        rewards = self._pending_rewards[self._player_order]
        self._current, self._pending_rewards = current, np.zeros(self.player_count)
        reward, player = rewards[self.turn.player], self._get_player_index(current.agent)
        self.turn = game.Turn(player, rewards, duration, self._update_departures())
        # The next agent's "illegal" entry describes its previous action, not this step.
        info = {**current.info, "illegal": is_illegal}
        return self._build_observation(), reward, current.terminated, current.truncated, info

    def close(self) -> None:
        self.game.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return self._find_layer(name) is not None

    def get_wrapper_attr(self, name: str) -> Any:
        """Return the game's attribute `name`, for the current agent if it is defined per agent."""
        if name == codec.POTENTIAL_METHOD:
            return self._get_player_potentials
        value, agent = getattr(self._find_layer(name) or self.game, name), self._current.agent
        if callable(value):
            takes_agent = inspection.accepts_arguments(value, agent)
            return functools.partial(value, agent) if takes_agent else value
        return value[agent] if isinstance(value, Mapping) and agent in value else value

    def _find_layer(self, name: str) -> inspection.PettingZooEnv | None:
        """Return the outermost layer that has the attribute `name`, or None."""
        return next((layer for layer in self.layers if hasattr(layer, name)), None)

    def _get_player_potentials(self) -> np.ndarray:
        if (potentials := self._current.potentials) is None:
            potentials = self._compute_potentials(self._current.active_agents)
        return potentials[self._player_order]

    def _compute_potentials(self, agents: Collection[Hashable]) -> np.ndarray:
        """Return the potentials by agent index: 0 for those not in `agents`, or without a method.

        `game.agents` cannot replace `agents`, because PettingZoo removes truncated agents from it.
        """
        potentials = np.zeros(self.player_count)
        if (layer := self._find_layer(codec.POTENTIAL_METHOD)) is not None:
            for agent in agents:
                potentials[self._get_agent_index(agent)] = api.to_scalar(
                    "shaping_potential(agent)", layer.shaping_potential(agent)
                )
        return potentials

    def _get_agent_index(self, agent: Hashable) -> int:
        if agent not in self._indices:
            raise ValueError(
                f"{self._name} uses the agent {agent!r}, which is not in possible_agents "
                f"{list(self._indices)}"
            )
        return self._indices[agent]

    def _get_player_index(self, agent: Hashable) -> int:
        return (self._get_agent_index(agent) - self._first_index) % self.player_count

    def _update_departures(self) -> np.ndarray:
        """Record the active agents, and return `Turn.has_left`: those that are no longer active."""
        self._joined_agents.update(self._current.active_agents)
        has_left = np.zeros(self.player_count, bool)
        for agent in self._joined_agents.difference(self._current.active_agents):
            has_left[self._get_player_index(agent)] = True
        return has_left

    def _add_rewards(self, rewards: object) -> dict[Hashable, float]:
        """Add `rewards` to the pending rewards, and return the nonzero ones as scalars."""
        if not isinstance(rewards, Mapping):
            raise api.make_api_error(self.game, "rewards must be a dict", f"is {rewards!r}")
        nonzero = {k: x for k, v in rewards.items() if (x := api.to_scalar("each reward", v))}
        for agent, reward in nonzero.items():
            self._pending_rewards[self._get_agent_index(agent)] += reward
        return nonzero

    def _warn_early_truncation(self, agent: Hashable) -> None:
        api.warn_once(
            f"{self._name} truncates {agent!r} while other agents continue. rlx supports only the "
            "truncation of a whole game, so it treats that agent as terminated"
        )

    def _build_observation(self) -> Observation:
        agent, obs, _, _, terminated, truncated, _ = self._current
        if obs is None:
            reason = ", which is required to bootstrap the value at truncation" * truncated
            raise ValueError(f"{self._name} returned None as the observation of {agent!r}{reason}")
        if self._checks_left and not (terminated or truncated):
            self._check_duplicate_observation(agent, obs)
        if not self._show_agent:
            return obs
        parts = obs if self._is_dict else {"observation": obs}
        return {**parts, "agent": self._get_agent_index(agent)}

    def _check_duplicate_observation(self, agent: Hashable, obs: Observation) -> None:
        """Log a warning if an agent other than `agent` has also received `obs`."""
        self._checks_left -= 1
        data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(obs))
        if self._agents_by_hash.setdefault(hash(data), agent) != agent:
            self._checks_left = 0
            api.warn_once(
                f"{self._name} gives different agents the same observation, so the shared policy "
                "cannot distinguish them. Pass the environment argument show_agent=True if their "
                "roles differ, and show_agent=False otherwise"
            )
