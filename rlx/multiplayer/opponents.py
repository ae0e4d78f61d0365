"""The opponents of the learner in a game: itself, its past snapshots, and other agents."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from rlx.env import Env, static
from rlx.episodes import EnvState
from rlx.player_axis import PlayerMemories
from rlx.policy.agents import Agent, AgentLike, make_agent, step_agent
from rlx.policy.policy import Policy
from rlx.spaces import Decision
from rlx.trees import select_rows
from rlx.types import Memory

SELF, PAST = "self", "past"


class Opponent(struct.PyTreeNode):
    """A named opponent. If `agent` is None, `name` is resolved in the current environment."""

    name: str = static()
    agent: Agent | None = None


def parse_opponents(env: Env, sources: Any, weights: object) -> tuple[Opponent, ...]:
    """Validate `sources` (an agent, a list, or a dict by metric name) and their `weights`."""
    if not isinstance(sources, Mapping | list | tuple):
        sources = () if sources is None else (sources,)
    named = sources.items() if isinstance(sources, Mapping) else ((None, x) for x in sources)
    opponents: dict[str, Opponent] = {}
    for name, source in named:
        opponent = _parse_opponent(env, name, source)
        is_duplicate = opponent.name in opponents
        if is_duplicate and opponent.agent is None:
            raise ValueError(f"opponents lists {opponent.name!r} twice: use opponent_weights")
        name = f"{opponent.name}-{len(opponents) + 1}" if is_duplicate else opponent.name
        opponents[name] = opponent.replace(name=name)
    if opponents and env.num_players == 1:
        raise ValueError("opponents requires num_players above 1, but the environment has 1")
    if not isinstance(weights, list | tuple) or len(weights) not in (0, len(opponents)):
        raise ValueError(f"opponent_weights must list a number for each of {list(opponents)}")
    is_concrete = weights and all(isinstance(x, Real) for x in weights)
    if is_concrete and not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
        raise ValueError(f"opponent_weights must be at least 0, and not all 0, not {weights}")
    return tuple(opponents.values())


def _parse_opponent(env: Env, name: str | None, source: Opponent | AgentLike) -> Opponent:
    if isinstance(source, Opponent):
        return source
    if isinstance(source, str) and source in (SELF, PAST):
        return Opponent(source)
    if name in (SELF, PAST):
        raise ValueError(f"the opponent name {name!r} is reserved for the learner")
    agent = make_agent(env, source)
    if isinstance(source, str) and name in (None, source):
        return Opponent(source)
    return Opponent(name or getattr(source, "__name__", type(source).__name__.lower()), agent)


class OpponentAssignment(NamedTuple):
    """The opponent of one episode. Unless it is the learner, it controls all other players."""

    opponent: Array  # the index in `PPO.opponents`
    player: Array  # the learner's player index
    memories: tuple[Memory, ...]  # one for each opponent


class OpponentSampler(NamedTuple):
    """The opponents of one update. An entry of None in `agents` is the learner."""

    env: Env
    agents: tuple[Agent | None, ...]
    weights: Sequence[float | Array]

    @classmethod
    def from_opponents(
        cls, env: Env, opponents: Sequence[Opponent], weights: Sequence[float], snapshot: Policy
    ) -> "OpponentSampler":
        """Resolve `opponents`, with `snapshot` as the agent of the opponent "past"."""
        reserved = {SELF: None, PAST: snapshot}
        agents = (
            reserved[x.name] if x.name in reserved else x.agent or make_agent(env, x.name)
            for x in opponents
        )
        return cls(env, tuple(agents), weights or [1] * len(opponents))

    def sample_assignment(self, key: Array) -> tuple[Array, OpponentAssignment | None]:
        """Return an unused key, and a new episode's assignment, or None without opponents."""
        if not self.agents:
            return key, None
        key, assignment_key = jax.random.split(key)
        opponent_draw, player_draw = jax.random.uniform(assignment_key, (2,), jnp.float32)
        cumulative = jnp.cumsum(jnp.asarray(self.weights, jnp.float32))
        opponent = (opponent_draw * cumulative[-1] < cumulative).argmax().astype(jnp.int32)
        player = (player_draw * self.env.num_players).astype(jnp.int32)
        layout = PlayerMemories(self.env.num_players)
        memories = tuple(agent and layout.create_initial_memories(agent) for agent in self.agents)
        return key, OpponentAssignment(opponent, player, memories)

    def is_learner(self, assignment: OpponentAssignment | None, player: Array) -> Array | None:
        """Return whether the learner controls `player`, or None if there are no opponents."""
        if assignment is None:
            return None
        is_self_play = jnp.array([not agent for agent in self.agents])[assignment.opponent]
        return (assignment.player == player) | is_self_play

    def override_decision(
        self,
        key: Array,
        current: EnvState,
        assignment: OpponentAssignment | None,
        policy: Policy,
        decision: Decision,
    ) -> tuple[Array, Decision, OpponentAssignment | None]:
        """Replace the learner's `decision` if it is the opponent's turn.

        Return an unused key, the decision, and `assignment` with updated recurrent states.
        """
        if assignment is None:
            return key, decision, None
        key, agent_key = jax.random.split(key)
        memories = list(assignment.memories)
        for index, agent in enumerate(self.agents):
            if agent is not None:
                action, memories[index] = step_agent(
                    self.env, agent, agent_key, current, memories[index]
                )
                is_acting = (assignment.opponent == index) & (assignment.player != current.player)
                opponent_decision = policy.space.judge(current.mask, action)
                decision = select_rows(is_acting, opponent_decision, decision)
        return key, decision, assignment._replace(memories=tuple(memories))
