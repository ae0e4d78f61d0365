"""Gumbel tree search (Danihelka et al., ICLR 2022) at inference time, on the true environment."""

import importlib
import importlib.util
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from rlx.env import Env, Potential, TimeStep, static
from rlx.episodes import MAX_PENALTY, EnvState, compute_discount, start_episode, step_episode
from rlx.errors import require_integer
from rlx.networks.protocol import is_recurrent
from rlx.policy.agents import RandomPolicy
from rlx.policy.hidden_information import require_perfect_information, reseed_state
from rlx.policy.policy import Policy
from rlx.spaces.heads import Categorical
from rlx.trees import cast_like, select_rows
from rlx.types import Action, Observation, PyTree, State

MAX_SIMULATIONS = 100_000


def search(
    env: Env,
    policy: Policy,
    key: Array,
    state: State,
    ts: TimeStep,
    simulations: int = 128,
    *,
    greedy: bool = True,
) -> Action:
    """Select an action by tree search. This function supports `jax.jit` and `jax.vmap`.

    Args:
        env: A single-player or two-player zero-sum environment with perfect information.
        policy: The prior of the search. Its critic evaluates the leaves.
        key: A PRNG key, for the chance events of the environment.
        state: The environment state, without batch axes.
        ts: The time step of `state`.
        simulations: The number of node expansions per head of the action. Every legal choice is
            visited if there are at most this many, and otherwise the most probable choices are.
        greedy: If False, Gumbel noise makes the action a sample of the improved policy.

    Returns:
        A legal action, [*space.shape].
    """
    current = EnvState.from_timestep(state, ts)
    searcher = Searcher.of(env, policy, simulations).bind_env(env, current.obs)
    return searcher.select_action(key, current, None, greedy, True)[0]


class Searcher(RandomPolicy, kw_only=True):
    """An agent that selects each action with `search`."""

    env: Env
    policy: Policy
    simulations: int = static()

    @classmethod
    def of(cls, env: Env, policy: Policy, simulations: int) -> "Searcher":
        """Return an agent for `evaluate` that searches with `policy`.

        Args:
            env: The environment, as for `search`.
            policy: A feed-forward policy with discrete actions.
            simulations: The number of node expansions per head of the action.

        Raises:
            ValueError: If search does not support `env` or `policy`.
        """
        simulations = require_integer("simulations", simulations, 1, MAX_SIMULATIONS)
        if importlib.util.find_spec("mctx") is None:
            raise ValueError("mctx is not installed: pip install 'rlx[search]'")
        if not isinstance(policy, Policy):
            raise TypeError(
                f"search needs a critic: policy must be a Policy, not {type(policy).__name__}"
            )
        if env.on_host:
            raise ValueError("search copies states, so env must be written in JAX, not in Python")
        require_perfect_information(env)
        if is_recurrent(policy.network):
            raise ValueError("search requires a feed-forward network, but policy is recurrent")
        if any(head.units or not isinstance(head, Categorical) for head in policy.space.heads):
            raise ValueError(f"search needs discrete actions without unit axes, not {policy.space}")
        return cls(policy.space, env=env, policy=policy, simulations=simulations)

    def bind_env(self, env: Env, obs: Observation) -> "Searcher":
        policy = self.policy.bind_env(env, obs)
        policy = policy.replace(potential=_rebind_potential(policy.potential, env))
        return self.replace(space=policy.space, env=env, policy=policy)

    def select_action(
        self, key: Array, current: EnvState, memory: None, greedy: bool, use_mask: bool
    ) -> tuple[Action, None]:
        if not use_mask:
            raise ValueError("search requires use_mask=True")
        return _run_search(self, key, current, greedy), None


def _rebind_potential(potential: Potential | None, env: Env) -> Potential | None:
    """Return `potential` for `env`. A name or a bound method references the training env."""

    def replace_env(node: object) -> object:
        related = isinstance(node, type(env)) or (is_env(node) and isinstance(env, type(node)))
        return env if related else node

    def is_env(node: object) -> bool:
        return isinstance(node, Env)

    return jax.tree.map(replace_env, potential, is_leaf=is_env)


class _Node(NamedTuple):
    """A node of the search tree. The heads of one action choose at successive depths."""

    current: EnvState
    choices: Array  # [heads], valid before `head_index`
    head_index: Array


def _evaluate_node(policy: Policy, node: _Node) -> tuple[Array, Array]:
    """Return the prior of the next head of `node`, and the value including the potential."""
    space, current = policy.space, node.current
    decision = space.judge(current.mask, space.to_action(tuple(node.choices)))
    logits = policy.get_head_logits(policy.forward(current.obs)[0])
    priors = space.compute_probabilities(logits, decision)
    size = max(map(len, priors))
    prior = jnp.stack([jnp.pad(x, (0, size - len(x))) for x in priors])[node.head_index]
    prior = jnp.where(prior.sum() > 0, prior, jnp.arange(size) == 0)  # if the head is inactive
    value = policy.value(
        current.obs, current.state, seat=current.player, critic_obs=current.critic_obs
    )
    return prior, value


def _to_logits(probabilities: Array) -> Array:
    return jnp.where(probabilities > 0, jnp.log(probabilities), jnp.finfo(jnp.float32).min / 2)


@partial(jax.jit, static_argnames="greedy")
def _run_search(searcher: Searcher, key: Array, current: EnvState, greedy: bool) -> Action:
    mctx, env, policy = importlib.import_module("mctx"), searcher.env, searcher.policy
    space, head_count = policy.space, len(policy.space.heads)

    def expand_node(key: Array, choice: Array, node: _Node) -> tuple[PyTree, _Node]:
        choices = node.choices.at[node.head_index].set(choice)
        is_last_head = node.head_index == head_count - 1
        state_key, key = jax.random.split(key)
        parent = node.current._replace(state=reseed_state(node.current.state, state_key))
        following, ts = step_episode(env, key, parent, space.to_action(tuple(choices)))
        if ts.reward.ndim:
            raise ValueError(
                f"search needs a scalar, zero-sum reward, but ts.reward has shape {ts.reward.shape}"
            )
        next_head = (node.head_index + 1) % head_count
        child = _Node(select_rows(is_last_head, following, parent), choices, next_head)
        prior, value = _evaluate_node(policy, child)
        discount = compute_discount(policy.gamma, ts, parent.player)
        # The tree ends with the episode, so a truncation bootstraps here, as in training.
        reward = ts.reward + jnp.where(ts.truncated & ~ts.terminated, discount * value, 0)
        if ts.infeasible is not None:  # no value of the critic includes a higher penalty
            reward -= ts.infeasible * MAX_PENALTY * policy.reward_scale
        is_done = is_last_head & ts.done
        return mctx.RecurrentFnOutput(
            reward=jnp.where(is_last_head, reward, 0.0),
            discount=jnp.where(is_done, 0.0, jnp.where(is_last_head, discount, 1.0)),
            prior_logits=_to_logits(prior),
            value=jnp.where(is_done, 0.0, value),
        ), select_rows(is_done, node, child)

    def search_head(node: _Node, key: Array) -> tuple[_Node, None]:
        prior, value = _evaluate_node(policy, node)
        root = mctx.RootFnOutput(prior_logits=_to_logits(prior), value=value, embedding=node)
        output = mctx.gumbel_muzero_policy(
            None,
            key,
            jax.tree.map(lambda x: x[None], root),
            lambda _, key, *batch: jax.vmap(partial(expand_node, key))(*batch),
            searcher.simulations,
            invalid_actions=prior[None] == 0,
            # mctx defaults to 16, and never visits the other actions.
            max_num_considered_actions=min(len(prior), searcher.simulations),
            gumbel_scale=0.0 if greedy else 1.0,
        )
        choices = node.choices.at[node.head_index].set(output.action[0])
        return _Node(current, choices, node.head_index + 1), None

    # The tree needs the dtypes that a step returns, which the caller's state may not have.
    current = cast_like(current, jax.eval_shape(partial(start_episode, env), key))
    root = _Node(current, jnp.zeros(head_count, jnp.int32), jnp.zeros((), jnp.int32))
    choices = jax.lax.scan(search_head, root, jax.random.split(key, head_count))[0].choices
    action = space.to_action(tuple(choices))
    return select_rows(space.judge(current.mask, action).dead_end, space.no_action, action)
