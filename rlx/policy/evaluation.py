"""Runs complete episodes with a policy."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from rlx.backend import enable_layer_kernels, get_backend
from rlx.env import Env, TimeStep, static
from rlx.episodes import (
    DEAD_END,
    DEAD_END_HINT,
    EnvState,
    get_illegal_flag,
    is_illegal,
    is_undeclared_dead_end,
    start_episode,
    step_episode,
)
from rlx.errors import TrainingError, require_integer
from rlx.host_protocol import get_host_resources
from rlx.player_axis import PlayerMemories, compute_margin, expand_player_axis, select_player
from rlx.policy.agents import Agent, AgentLike, RandomPolicy, make_agent, step_agent
from rlx.policy.keys import convert_to_default_impl
from rlx.trees import select_rows
from rlx.types import Action, Mask, Memory, Observation, State

MAX_STEPS = 100_000

_FAILURES = ("non-finite observation", f"{DEAD_END}; {DEAD_END_HINT}", "non-finite reward")


class Evaluation(NamedTuple):
    """The result of `evaluate`. Every field has a leading axis [episodes].

    Attributes:
        returns: The undiscounted, unshaped return of the policy.
        lengths: The number of steps.
        illegal_actions: The number of illegal actions.
        counters: The sum of each entry of `env.counters`.
        seats: The player index of the policy.
        finished: False after a failure or `max_steps`, both of which raise unless traced.
        keys: The PRNG key from which `play` reproduces the episode.
        final_states: The environment state after the last step.
        seat_returns: The return of every player, [episodes, num_players].
        feasible: False if the episode ended with `TimeStep.infeasible`.
    """

    returns: Array
    lengths: Array
    illegal_actions: Array
    counters: dict[str, Array]
    seats: Array
    finished: Array
    keys: Array
    final_states: State
    seat_returns: Array
    feasible: Array

    @property
    def leads(self) -> Array:
        """The return of the policy minus the highest other return. It is positive for a win."""
        return compute_margin(self.seat_returns, self.seats)

    @property
    def margins(self) -> Array:
        """The return of the policy minus the mean return of the other players."""
        opponent_count = self.seat_returns.shape[-1] - 1
        return self.returns - (self.seat_returns.sum(-1) - self.returns) / opponent_count


class _Episode(NamedTuple):
    current: EnvState
    memories: tuple[Memory, ...]  # of each agent
    failure: Array  # 0, or 1 + an index into `_FAILURES`
    result: Evaluation

    def is_running(self, max_steps: Array | int) -> Array:
        return ~self.result.finished & (self.failure == 0) & (self.result.lengths < max_steps)


class _Evaluator(struct.PyTreeNode):
    """Runs episodes of `env`. The second agent, if there is one, is the opponent."""

    env: Env
    agents: tuple[Agent, ...]
    greedy: bool = static()
    use_mask: bool = static()
    opening: int | None = static(None)

    @jax.jit
    def init_episode(self, key: Array, player: Array) -> _Episode:
        zero, count = jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32)
        result = Evaluation(
            returns=zero,
            lengths=count,
            illegal_actions=count,
            counters=dict.fromkeys(self.env.counters, zero),
            seats=player,
            finished=jnp.array(False),
            keys=key,
            final_states=None,
            seat_returns=jnp.zeros(self.env.num_players, jnp.float32),
            feasible=jnp.array(True),
        )
        memories = tuple(
            map(PlayerMemories(self.env.num_players).create_initial_memories, self.agents)
        )
        initial = start_episode(self.env, jax.random.fold_in(key, 0))
        return _Episode(initial, memories, count, result)

    @jax.jit
    def advance_episode(self, episode: _Episode) -> tuple[_Episode, TimeStep]:
        env, current, result = self.env, episode.current, episode.result
        action_key, env_key = jax.random.split(jax.random.fold_in(result.keys, result.lengths + 1))
        action, memories = self._select_action(action_key, episode)
        decision = env.action_space.judge(current.mask, action)
        following, ts = step_episode(env, env_key, current, action)
        rewards = expand_player_axis(ts.reward, current.player, env.num_players)
        returns = result.seat_returns + rewards
        is_finite = jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(current.obs)]).all()
        is_dead_end = is_undeclared_dead_end(decision, ts.infeasible)
        failures = jnp.stack([~is_finite, is_dead_end, ~jnp.isfinite(returns).all()])
        failure = jnp.where(failures.any(), failures.argmax().astype(jnp.int32) + 1, 0)
        result = result._replace(
            returns=select_player(returns, result.seats),
            seat_returns=returns,
            lengths=result.lengths + 1,
            illegal_actions=result.illegal_actions + is_illegal(decision, get_illegal_flag(ts)),
            counters={name: total + ts.info[name] for name, total in result.counters.items()},
            finished=ts.done & (failure == 0),
            feasible=result.feasible if ts.infeasible is None else ~ts.infeasible,
        )
        return _Episode(following, memories, failure, result), ts

    def _select_action(self, key: Array, episode: _Episode) -> tuple[Action, tuple[Memory, ...]]:
        env, current, result = self.env, episode.current, episode.result
        # The episodes of one opening share `key`, but their agents must sample independently.
        agent_key = key if self.opening is None else jax.random.fold_in(key, result.seats)
        use_masks = self.use_mask, True  # the opponent always uses its mask
        steps = [
            step_agent(env, agent, agent_key, current, memory, self.greedy, use_mask)
            for agent, memory, use_mask in zip(
                self.agents, episode.memories, use_masks, strict=False
            )
        ]
        actions, memories = zip(*steps, strict=True)
        action = select_rows(current.player == result.seats, actions[0], actions[-1])
        if self.opening:
            sampled, _ = RandomPolicy(env.action_space).select_action(
                key, current, None, False, True
            )
            action = select_rows(result.lengths < self.opening, sampled, action)
        return action, memories

    @partial(jax.jit, static_argnames="count")
    def run_episodes(self, key: Array, count: int, max_steps: int) -> _Episode:
        keys = jax.random.split(convert_to_default_impl(key), count)
        cycle_length = self.env.num_players if self.agents[1:] else 1
        players = jnp.arange(count, dtype=jnp.int32) % cycle_length
        if self.opening is not None:
            keys = keys[jnp.arange(count) - players]
        run = self._run_episode_sequence if self.env.on_host else self._run_episode_batch
        with enable_layer_kernels():
            return run(keys, players, max_steps)

    def _run_episode_batch(self, keys: Array, players: Array, max_steps: int) -> _Episode:
        def advance_batch(batch: _Episode) -> _Episode:
            is_running = batch.is_running(max_steps)
            return select_rows(is_running, jax.vmap(self.advance_episode)(batch)[0], batch)

        batch = jax.vmap(self.init_episode)(keys, players)
        return jax.lax.while_loop(lambda x: x.is_running(max_steps).any(), advance_batch, batch)

    def _run_episode_sequence(self, keys: Array, players: Array, max_steps: int) -> _Episode:
        """Run the episodes on one host instance, since instances may be expensive or exclusive."""
        evaluator = self.replace(env=_reserve_instance(self.env, keys[0]))

        def run_episode(limit: Array, inputs: tuple[Array, Array]) -> tuple[Array, _Episode]:
            episode = jax.lax.while_loop(
                lambda episode: episode.is_running(limit),
                lambda episode: evaluator.advance_episode(episode)[0],
                evaluator.init_episode(*inputs),
            )
            # One unfinished episode invalidates the evaluation, so the remaining ones take no step.
            return jnp.where(episode.result.finished, limit, 0), episode

        batch = jax.lax.scan(run_episode, jnp.asarray(max_steps), (keys, players))[1]
        return get_host_resources(evaluator.env).close(batch, batch.current.state)


def _reserve_instance(env: Env, key: Array) -> Env:
    return get_host_resources(env).reserve(key) if env.on_host else env


def _raise_if_unfinished(episode: _Episode, max_steps: int) -> None:
    if isinstance(episode.failure, jax.core.Tracer):
        return
    failure, finished = jax.device_get((episode.failure, episode.result.finished))
    if failure.any():
        raise TrainingError(f"an episode failed with a {_FAILURES[failure[failure > 0].min() - 1]}")
    if not finished.all():
        raise TrainingError(
            f"an episode had not ended after {max_steps} steps: "
            "give the environment a time limit, or increase max_steps"
        )


def evaluate(
    env: Env,
    policy: AgentLike,
    key: Array,
    episodes: int = 100,
    *,
    greedy: bool = False,
    use_mask: bool = True,
    opponent: AgentLike | None = None,
    opening: int | None = None,
    max_steps: int = MAX_STEPS,
) -> Evaluation:
    """Run complete episodes: in one batch, or sequentially for a host environment.

    Args:
        env: The environment. Its size may differ from that in training if the network supports it.
        policy: The result of `PPO.policy`, a function `(key, obs, mask)`, or a name in
            `env.named_players`.
        key: A PRNG key.
        episodes: The number of episodes.
        greedy: Whether trained policies, including the opponent, select the most probable action.
        use_mask: Whether `policy` is restricted to legal actions.
        opponent: In a game, the agent of the other players, while `policy` cycles through the
            player indices. If it is None, `policy` plays itself, and returns are those of player 0.
        opening: The number of random moves at the start of each episode. Each opening is played
            once per player index, with the same random numbers in the environment.
        max_steps: The maximum episode length.

    Returns:
        An `Evaluation`, whose fields have a leading axis [episodes].

    Raises:
        TrainingError: On an empty action mask, a non-finite number, or an episode that is longer
            than `max_steps`.
    """
    episodes = require_integer("episodes", episodes, 1)
    max_steps = require_integer("max_steps", max_steps, 1)
    opening = None if opening is None else require_integer("opening", opening, 0)
    if opponent is not None and env.num_players == 1:
        raise ValueError("opponent requires a game, but env.num_players is 1")
    sources = [policy] if opponent is None else [policy, opponent]
    evaluator = _Evaluator(
        env, tuple(make_agent(env, x) for x in sources), greedy, use_mask, opening
    )
    with get_backend().override_lowerings():
        batch = evaluator.run_episodes(key, episodes, max_steps)
    _raise_if_unfinished(batch, max_steps)
    return batch.result._replace(final_states=batch.current.state)


def collect_inputs(
    env: Env, agent: Agent, key: Array, step_count: int
) -> tuple[Observation, Mask, Memory]:
    """Return the inputs of `agent` in its first steps on `env`, [step_count, ...] each."""
    evaluator, inputs, episode = (
        _Evaluator(_reserve_instance(env, key), (agent,), False, True),
        [],
        None,
    )
    for index in range(step_count):
        if episode is None or not episode.is_running(MAX_STEPS):
            episode_key = jax.random.fold_in(key, index)
            episode = evaluator.init_episode(episode_key, jnp.zeros((), jnp.int32))
        current = episode.current
        memory = PlayerMemories(env.num_players).get_memory(episode.memories[0], current.player)
        inputs.append((current.obs, current.mask, memory))
        episode = evaluator.advance_episode(episode)[0]
    if env.on_host:
        jax.block_until_ready(get_host_resources(evaluator.env).close(episode))
    return jax.tree.map(lambda *steps: np.stack(steps), *inputs)


def play(
    env: Env,
    policy: AgentLike,
    key: Array,
    *,
    greedy: bool = False,
    use_mask: bool = True,
    max_steps: int = MAX_STEPS,
) -> list[tuple[State, TimeStep]]:
    """Run one episode, and return its trajectory.

    Args:
        env: The environment.
        policy: An agent, as for `evaluate`.
        key: A PRNG key. An entry of `Evaluation.keys` reproduces that episode.
        greedy: Whether to select the most probable action instead of sampling.
        use_mask: Whether `policy` is restricted to legal actions.
        max_steps: The maximum episode length. A longer episode raises TrainingError.

    Returns:
        Every state with its time step, without batch axes, starting with those of the reset.
    """
    key = convert_to_default_impl(key)
    evaluator = _Evaluator(
        _reserve_instance(env, key), (make_agent(env, policy),), greedy, use_mask
    )
    episode = evaluator.init_episode(key, jnp.zeros((), jnp.int32))
    state, obs, mask, player, critic_obs = episode.current
    trajectory = [(state, TimeStep(obs, mask, player=player, critic_obs=critic_obs))]
    while not (episode.result.finished or episode.failure) and len(trajectory) <= max_steps:
        episode, ts = evaluator.advance_episode(episode)
        trajectory.append((episode.current.state, ts))
    if env.on_host:
        episode = get_host_resources(evaluator.env).close(episode)
    _raise_if_unfinished(episode, max_steps)
    return jax.device_get(trajectory)
