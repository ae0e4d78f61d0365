"""The adapter for PettingZoo's turn-based API, the agent-environment cycle (AEC)."""

import collections
import copy
import math
from collections.abc import Hashable

from pettingzoo import AECEnv, ParallelEnv, utils

from rlx.adapters.host import api
from rlx.adapters.pettingzoo.adapter import Adapter, AgentObservation
from rlx.types import Action


class AECAdapter(Adapter):
    """Each action of an active agent is a step. The adapter calls `step(None)` for done agents."""

    def __init__(self, env: AECEnv, show_agent: bool | None, render_mode: str | None) -> None:
        super().__init__(env, show_agent, render_mode)
        self._validators = [x for x in self.layers if isinstance(x, utils.TerminateIllegalWrapper)]
        self._has_rounds = isinstance(env.unwrapped, ParallelEnv)  # wrapped by `parallel_to_aec`

    def render(self) -> object:
        return self._rendered_frame

    def _reset_game(self, seed: int) -> AgentObservation:
        self.game.reset(seed=seed)
        self._rewards_since_action = collections.defaultdict[Hashable, float](float)
        self._accumulate_rewards(self.game._cumulative_rewards)
        return self._advance_to_active_agent()

    def _step_game(self, action: Action) -> tuple[AgentObservation, float, bool]:
        game, agent = self.game, self._current.agent
        duration = float(not self._has_rounds or agent == game.agents[-1])
        game.step(action)
        self._rewards_since_action[agent] = 0.0
        self._accumulate_rewards(game.rewards)
        is_rejected = any(validator._terminated for validator in self._validators)
        is_illegal = is_rejected or game.infos.get(agent, {}).get("illegal", False)
        return self._advance_to_active_agent(), duration, is_illegal

    def _accumulate_rewards(self, rewards: object) -> None:
        for agent, reward in self._add_rewards(rewards).items():
            self._rewards_since_action[agent] += reward

    def _advance_to_active_agent(self) -> AgentObservation:
        """Remove done agents until an active agent is selected or the game has ended."""
        game, final = self.game, None
        # Render first, because many games cannot render after their agents are removed.
        self._rendered_frame = game.render() if self.render_mode else None
        while game.agents:
            agent = game.agent_selection
            # Like PettingZoo's loop, call `last` for done agents too: `observe` may write `infos`.
            obs, reward, terminated, truncated, info = game.last()
            self._check_cumulative_reward(agent, reward)
            active_agents = self._list_active_agents()
            if not (terminated or truncated):
                return AgentObservation(agent, obs, info, active_agents)
            if not active_agents:
                final = final or self._observe_final_state()
            elif not terminated:
                self._warn_early_truncation(agent)
            if not self._remove_agent(agent) and final:
                break
        return final or self._observe_final_state()

    def _list_active_agents(self) -> list[Hashable]:
        terminations, truncations = self.game.terminations, self.game.truncations
        return [x for x in self.game.agents if not (terminations[x] or truncations[x])]

    def _remove_agent(self, agent: Hashable) -> bool:
        """Call `step(None)` for the done `agent`. Return False if the finished game keeps it."""
        game, previous = self.game, dict(self.game._cumulative_rewards)
        game.step(None)
        if agent in game.agents and agent not in (active_agents := self._list_active_agents()):
            if not active_agents:
                return False
            raise api.make_api_error(
                game, "step(None) must call _was_dead_step", f"agents still contains {agent!r}"
            )
        # `rewards` may be stale after `step(None)`, so use the change in the cumulative rewards.
        totals = game._cumulative_rewards
        self._accumulate_rewards(
            {x: totals[x] - previous.get(x, 0) for x in game.agents if x != agent}
        )
        return True

    def _observe_final_state(self) -> AgentObservation:
        """Return the last observation, which is truncated if any remaining agent is truncated."""
        game = self.game
        # `_deads_step_first` stores the agent that would have moved next in this attribute.
        agent = getattr(game.unwrapped, "_skip_agent_selection", None)
        agent = game.agent_selection if agent is None else agent
        truncated = [
            x for x, flag in game.truncations.items() if flag and not game.terminations.get(x)
        ]
        # Copy the observation, because `step(None)` may change an array that `observe` reuses.
        if truncated:
            agent = agent if agent in truncated else truncated[0]
            obs, critic_obs = copy.deepcopy(
                (game.observe(agent), game.infos.get(agent, {}).get("critic_obs"))
            )
            potentials = self._compute_potentials(truncated)
            return AgentObservation(
                agent, obs, {"critic_obs": critic_obs}, truncated, False, True, potentials
            )
        obs = copy.deepcopy(game.observe(agent)) if agent in game.agents else None
        return AgentObservation(agent, obs, {}, terminated=True)

    def _check_cumulative_reward(self, agent: Hashable, reward: object) -> None:
        actual = api.to_scalar("the reward of last()", reward)
        if not math.isclose(actual, self._rewards_since_action[agent], rel_tol=1e-4, abs_tol=1e-4):
            api.warn_once(
                f"{self._name}.last() must return the sum of an agent's `rewards` since its "
                "previous action, but returned a different reward. rlx reads `rewards` after each "
                "step, so check that it contains all rewards of that step and none of earlier steps"
            )
