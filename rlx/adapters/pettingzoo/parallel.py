"""The adapter for PettingZoo's parallel API, which collects the actions of a round sequentially."""

from collections.abc import Hashable, Mapping

from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from rlx.adapters.host.api import validate_result
from rlx.adapters.pettingzoo.adapter import Adapter, AgentObservation
from rlx.types import Action

_RESET = "reset must return the dicts (observations, infos)"
_STEP = "step must return the dicts (observations, rewards, terminations, truncations, infos)"


class ParallelAdapter(Adapter):
    """Each action is a step. Only the last step of a round has a duration and changes the game."""

    def __init__(self, env: ParallelEnv, show_agent: bool | None, render_mode: str | None) -> None:
        super().__init__(env, show_agent, render_mode)
        if any(isinstance(layer, turn_based_aec_to_parallel_wrapper) for layer in self.layers):
            raise ValueError(
                f"{self._name} is turn-based, but is wrapped in turn_based_aec_to_parallel: pass "
                "the AEC environment without that wrapper"
            )

    def render(self) -> object:
        return self.game.render()

    def _reset_game(self, seed: int) -> AgentObservation:
        self._observations, self._infos = validate_result(
            self.game, self.game.reset(seed=seed), [Mapping] * 2, _RESET
        )
        self._start_round(self.game.agents)
        return (
            self._observe_next_agent()
            if self._queue
            else AgentObservation(None, None, {}, (), True)
        )

    def _step_game(self, action: Action) -> tuple[AgentObservation, float, bool]:
        self._actions[self._queue.pop(0)] = action
        if self._queue:
            return self._observe_next_agent(), 0.0, False
        agents = list(self._actions)
        # A game may resolve conflicts in the order of this dict, so keep that of `game.agents`.
        actions = {agent: self._actions[agent] for agent in self._active_agents}
        result = validate_result(self.game, self.game.step(actions), [Mapping] * 5, _STEP)
        self._observations, rewards, terminations, truncations, self._infos = result
        self._add_rewards(rewards)
        self._start_round(
            [x for x in self.game.agents if not (terminations.get(x) or truncations.get(x))]
        )
        truncated = [x for x in agents if truncations.get(x) and not terminations.get(x)]
        if self._queue:
            if truncated:
                self._warn_early_truncation(truncated[0])
            return self._observe_next_agent(), 1.0, False
        agent = (truncated or agents)[0]
        obs, info = self._observations.get(agent), self._infos.get(agent, {})
        return (
            AgentObservation(agent, obs, info, truncated, not truncated, bool(truncated)),
            1.0,
            False,
        )

    def _start_round(self, agents: list[Hashable]) -> None:
        self._active_agents, self._queue = agents[:], sorted(agents, key=self._get_agent_index)
        self._actions: dict[Hashable, Action] = {}

    def _observe_next_agent(self) -> AgentObservation:
        agent = self._queue[0]
        obs, info = self._observations.get(agent), self._infos.get(agent, {})
        return AgentObservation(agent, obs, info, self._active_agents)
