"""Collecting the steps of one update from the environments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx import episodes
from rlx.env import Env
from rlx.episodes import EnvState
from rlx.errors import make_name_error
from rlx.multiplayer.opponents import OpponentAssignment, OpponentSampler
from rlx.multiplayer.turns import Turns
from rlx.networks.protocol import get_network_properties
from rlx.player_axis import PlayerMemories
from rlx.policy.policy import Outputs, Policy
from rlx.ppo.random_inputs import RandomInputs
from rlx.ppo.resets import ResetGroup, scan_with_resets
from rlx.ppo.settings import Settings
from rlx.spaces import Decision
from rlx.types import Memory, Observation, PyTree


class RunnerState(NamedTuple):
    """The current episode of each environment, [N, ...]."""

    env: EnvState
    potential: dict[str, Array]  # at the scale of its step, so that annealed shaping telescopes
    memory: Memory
    first: Array  # whether the next step is the first of the episode
    assignment: OpponentAssignment | None
    reset_group: ResetGroup | None


class Rollout(NamedTuple):
    """T steps of N environments. Every array is [T, N, ...], and `next_*` precedes any reset.

    Attributes:
        obs: The observation before each step.
        critic_obs: `TimeStep.critic_obs` before each step, or None.
        memory: The recurrent state before each step. In a game it has a player axis.
        first: Whether the step is the first of its episode.
        potential: The named terms of the scaled potential. An unnamed potential has the key "".
        decision: The actions, with their masks.
        log_prob: Their log-probabilities, for each unit: [T, N, U].
        value: The critic's values if the network computes them with the logits, or None.
        reward: The environment's reward, unscaled: [T, N] or [T, N, num_players]. For an
            extension, it includes the penalty for an infeasible step.
        terminated: Whether the step terminated its episode.
        truncated: Whether the step truncated its episode.
        infeasible: `TimeStep.infeasible`, or None. An infeasible step is also terminated.
        duration: `TimeStep.duration`.
        illegal_flag: `TimeStep.info["illegal"]`, or None.
        violations: `Env.violations` if `masking` is "none", or None.
        counters: The entries of `TimeStep.info` that `Env.counters` lists.
        info: The entries of `TimeStep.info` that `Extension.info_keys` lists.
        episode_id: With reset groups, equal in a group where its episodes share a reset key.
        turns: The acting players.
    """

    obs: Observation
    critic_obs: Observation
    memory: Memory
    first: Array
    potential: dict[str, Array]
    decision: Decision
    log_prob: Array
    value: Array | None
    reward: Array
    terminated: Array
    truncated: Array
    infeasible: Array | None
    duration: Array
    illegal_flag: Array | None
    violations: Array | None
    counters: dict[str, Array]
    info: dict[str, PyTree]
    episode_id: Array | None
    turns: Turns
    next_obs: Observation
    next_critic_obs: Observation
    next_memory: Memory  # of the next player
    next_potential: dict[str, Array]

    @property
    def done(self) -> Array:
        """Whether the step terminated or truncated its episode."""
        return self.terminated | self.truncated


@dataclass(frozen=True)
class Collector:
    """Steps `env` with `policy`, against the opponents of `sampler`."""

    settings: Settings
    env: Env
    policy: Policy
    sampler: OpponentSampler
    info_keys: Sequence[str] = ()

    def start_runner(
        self, starts: EnvState, assignment: OpponentAssignment | None, group: ResetGroup | None
    ) -> RunnerState:
        """Return the runner at the initial states `starts`, [N, ...]."""
        memory = PlayerMemories(self.env.num_players).create_initial_memories(self.policy)

        def start_row(start: EnvState) -> RunnerState:
            potential = self._compute_potential(start)
            return RunnerState(start, potential, memory, jnp.array(True), None, None)

        return jax.vmap(start_row)(starts)._replace(assignment=assignment, reset_group=group)

    def collect_rollout(
        self, inputs: RandomInputs, runner: RunnerState, update: Array
    ) -> tuple[RunnerState, Rollout]:
        """Take `rollout_length` steps in each environment, and reset those that are done."""
        return scan_with_resets(
            self._step_batch,
            partial(self._restart_batch, update),
            runner,
            (inputs.step_keys, inputs.action_noise),
            inputs.reset_keys,
            self.settings.prefetch_resets,
        )

    def _restart_batch(self, update: Array, keys: Array, runner: RunnerState) -> RunnerState:
        if group := runner.reset_group:
            group = group.advance_episode(update, self.settings.rollout_length)
            keys = group.get_reset_keys()
        keys, assignment = jax.vmap(self.sampler.sample_assignment)(keys)
        starts = jax.vmap(partial(episodes.restart_episode, self.env))(keys, runner.env)
        return self.start_runner(starts, assignment, group)

    def _step_batch(
        self, runner: RunnerState, random_row: tuple[Array, Array]
    ) -> tuple[RunnerState, Array, Rollout]:
        memory = PlayerMemories(self.env.num_players).get_memory(runner.memory, runner.env.player)
        outputs, memory = self.policy.forward(runner.env.obs, memory, runner.env.critic_obs)
        runner, record = jax.vmap(self._step_env)(*random_row, outputs, memory, runner)
        return runner, record.done, record

    def _step_env(
        self, key: Array, noise: Array, outputs: Outputs, memory: Memory, runner: RunnerState
    ) -> tuple[RunnerState, Rollout]:
        env, policy, current, regime = self.env, self.policy, runner.env, self.settings.masking
        logits = policy.get_head_logits(outputs)
        decision = policy.space.choose_action(logits, current.mask, noise, regime != "none")
        key, decision, assignment = self.sampler.override_decision(
            key, current, runner.assignment, policy, decision
        )
        action = policy.space.to_action(decision.choices)
        following, ts = episodes.step_episode(env, key, current, action)

        layout = PlayerMemories(env.num_players)
        memory = layout.set_memory(runner.memory, current.player, memory)
        potential = self._compute_potential(following)
        episodes.require_potential_shape(potential, ts.reward, env.num_players)
        illegal_flag = episodes.get_illegal_flag(ts)
        is_illegal = episodes.is_illegal(decision, illegal_flag)
        for name in set(self.info_keys) - ts.info.keys():
            raise make_name_error("key of ts.info in info_keys", name, ts.info)
        next_runner = RunnerState(
            following, potential, memory, jnp.array(False), assignment, runner.reset_group
        )
        return next_runner, Rollout(
            obs=current.obs,
            critic_obs=current.critic_obs,
            memory=runner.memory,
            first=runner.first,
            potential=runner.potential,
            decision=decision,
            log_prob=policy.space.score_with_regime(regime, logits, decision).old_log_prob,
            # A separate critic is faster in one batch after the rollout.
            value=outputs.value if get_network_properties(policy.network).shares_trunk else None,
            reward=ts.reward,
            terminated=ts.terminated,
            truncated=ts.truncated,
            infeasible=ts.infeasible,
            duration=ts.duration,
            illegal_flag=illegal_flag,
            violations=env.violations(ts, is_illegal) if regime == "none" else None,
            counters={name: ts.info[name] for name in env.counters},
            info={name: ts.info[name] for name in self.info_keys},
            episode_id=runner.reset_group and runner.reset_group.episode_id,
            turns=Turns(
                player=current.player,
                next_player=ts.player,
                assignment=assignment and assignment._replace(memories=()),
                is_learner=self.sampler.is_learner(assignment, current.player),
                next_is_learner=self.sampler.is_learner(assignment, ts.player),
                next_is_eliminated=ts.info.get("out") if ts.reward.ndim else None,
            ),
            next_obs=following.obs,
            next_critic_obs=following.critic_obs,
            next_memory=layout.get_memory(memory, ts.player),
            next_potential=potential,
        )

    def _compute_potential(self, current: EnvState) -> dict[str, Array]:
        if self.policy.potential is None:
            return {}
        value, scale = self.policy.potential(current.state), self.policy.shaping_scale
        terms = value if isinstance(value, Mapping) else {"": value}
        return {name: jnp.asarray(scale * x).astype(jnp.float32) for name, x in terms.items()}
