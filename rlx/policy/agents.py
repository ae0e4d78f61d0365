"""Agents: a trained policy, a uniformly random policy, or a heuristic function."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from rlx.env import Env, static
from rlx.episodes import EnvState
from rlx.errors import make_name_error
from rlx.player_axis import PlayerMemories
from rlx.policy.policy import Policy
from rlx.shaping import make_pytree_function
from rlx.spaces import Space
from rlx.types import Action, Memory, Observation


class RandomPolicy(struct.PyTreeNode):
    """A baseline for `evaluate`, in which each head samples uniformly from its legal choices.

    Attributes:
        space: The action space.
    """

    space: Space = static()

    def initial_memory(self, batch_shape: tuple[int, ...] = ()) -> None:
        """Return None, because this agent has no recurrent state."""

    def bind_env(self, env: Env, obs: Observation) -> "RandomPolicy":
        """Return this agent with the action space of `env`."""
        return self.replace(space=env.action_space)

    def select_action(
        self, key: Array, current: EnvState, memory: None, greedy: bool, use_mask: bool
    ) -> tuple[Action, None]:
        """Return a random action in the state `current`, regardless of `greedy`."""
        logits, noise = jnp.zeros(self.space.num_logits), self.space.sample_noise(key)
        decision = self.space.choose_action(logits, current.mask, noise, use_mask)
        return self.space.to_action(decision.choices), None


class FunctionAgent(RandomPolicy, kw_only=True):
    """An agent that calls a JAX function `(key, obs, mask)`, which may also take `state`."""

    function: Callable[..., Action]
    takes_state: bool = static()

    def select_action(
        self, key: Array, current: EnvState, memory: None, greedy: bool, use_mask: bool
    ) -> tuple[Action, None]:
        keywords = {"state": current.state} if self.takes_state else {}
        try:
            action = self.function(key, current.obs, current.mask, **keywords)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            reason = str(error).splitlines()[0]
            message = f"an agent must use jax.numpy, with jnp.where in place of if: {reason}"
            raise ValueError(message).with_traceback(error.__traceback__) from None
        action = jax.tree.map(_convert_action_leaf, self.space.no_action, action)
        return _clip_continuous_parts(self.space, action), None


Agent = Policy | RandomPolicy
AgentLike = Agent | Callable[..., Action] | str


def make_agent(env: Env, source: AgentLike) -> Agent:
    """Convert `source` to an agent. A string is "random" or a key of `env.named_players`."""
    if isinstance(source, str):
        named: dict[str, AgentLike] = {"random": RandomPolicy(env.action_space)}
        named |= env.named_players
        if source not in named:
            raise make_name_error("player", source, named)
        source = named[source]
    if isinstance(source, Agent):
        return source
    if not callable(source):
        raise TypeError(
            "policy must be the result of PPO.policy, a function (key, obs, mask) or a name in "
            f"env.named_players, not {type(source).__name__}"
        )
    signature = inspect.signature(source)
    keywords = {"state": None} if "state" in signature.parameters else {}
    try:
        signature.bind("key", "obs", "mask", **keywords)
    except TypeError as error:
        raise ValueError(
            f"an agent must take (key, obs, mask), and may take state: {error}"
        ) from None
    function = make_pytree_function(source)
    return FunctionAgent(env.action_space, function=function, takes_state=bool(keywords))


def step_agent(
    env: Env,
    agent: Agent,
    key: Array,
    current: EnvState,
    memories: Memory,
    greedy: bool = False,
    use_mask: bool = True,
) -> tuple[Action, Memory]:
    """Return the action of `agent` for `current.player`, and the updated per-player `memories`."""
    store, agent = PlayerMemories(env.num_players), agent.bind_env(env, current.obs)
    memory = store.get_memory(memories, current.player)
    action, memory = agent.select_action(key, current, memory, greedy, use_mask)
    return action, store.set_memory(memories, current.player, memory)


def get_default_opponent(env: Env) -> str | None:
    """Return "random" if `env` has several players, and otherwise None."""
    return "random" if env.num_players > 1 else None


def requires_sampling(env: Env) -> bool:
    """Return whether `env` is a game with hidden information, where greedy play is exploitable."""
    return env.num_players > 1 and bool(env.hidden_information)


def _convert_action_leaf(expected: Array, value: ArrayLike) -> Array:
    array = jnp.asarray(value)
    if array.shape != expected.shape or (array.dtype.kind == "f" and expected.dtype.kind != "f"):
        raise ValueError(
            f"an agent returned {array.dtype} {list(array.shape)}, but the action is "
            f"{expected.dtype} {list(expected.shape)}"
        )
    return array.astype(expected.dtype)


def _clip_continuous_parts(space: Space, action: Action) -> Action:
    """Clip each `Box` part to its bounds, as for a policy. An illegal discrete choice is kept."""
    if all(x.dtype.kind != "f" for x in jax.tree.leaves(action)):
        return action
    clipped = space.to_action(space.to_choices(action))
    return jax.tree.map(lambda x, y: y if x.dtype.kind == "f" else x, action, clipped)
