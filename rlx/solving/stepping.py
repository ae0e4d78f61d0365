"""The compiled loop of the solver, which advances a batch of episodes by a chunk of steps."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from rlx import episodes
from rlx.backend import enable_layer_kernels
from rlx.env import Env
from rlx.episodes import EnvState
from rlx.policy.hidden_information import reseed_state
from rlx.policy.policy import Policy
from rlx.solving.plans import NO_STEP
from rlx.spaces import Space
from rlx.spaces.decision import Choices
from rlx.spaces.heads import Categorical
from rlx.trees import recreate_empty_arrays, select_rows
from rlx.types import Memory, PyTree

AXIS = "episodes"
CHUNK_SIZE = 256
_GREEDY_FACTOR = 1e6


class Episodes(NamedTuple):
    """A batch of episodes, [B, ...]. After an episode is done, only its totals stay valid."""

    current: EnvState
    memory: Memory
    length: Array
    total_reward: Array
    is_done: Array
    is_feasible: Array
    has_dead_end: Array
    has_illegal_action: Array
    next_steps: Array  # where the reference plan next makes each choice, [B, choices]


class Request(NamedTuple):
    """The inputs of one chunk that all episodes share."""

    step_count: Array  # at most `CHUNK_SIZE`
    seed: Array
    forced_choices: Choices  # [CHUNK_SIZE, ...]
    is_forced: Array
    successors: Array  # `Plan.successors` of the reference plan


def count_ordered_choices(space: Space) -> int:
    """Return the size of `space` if it is one discrete head, so that a plan is an order, else 0."""
    head, *others = space.heads
    return head.size if isinstance(head, Categorical) and not (head.units or others) else 0


def start_episodes(policy: Policy, start: EnvState, size: int) -> Episodes:
    """Return `size` episodes at `start`."""
    zero, false = jnp.zeros((), jnp.float32), jnp.array(False)
    next_steps = jnp.full(max(count_ordered_choices(policy.space), 1), NO_STEP, jnp.int32)
    episode = Episodes(
        start, policy.initial_memory(), jnp.int32(0), zero, false, ~false, false, false, next_steps
    )
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), episode)


@partial(jax.jit, static_argnames=("mesh", "uses_network"))
def advance_episodes(
    env: Env,
    policy: Policy,
    batch: Episodes,
    temperatures: Array,
    request: Request,
    mesh: Mesh,
    uses_network: bool,
) -> tuple[Episodes, Choices]:
    """Return `batch` after `request.step_count` steps, and the choices [B, CHUNK_SIZE, ...].

    The actions are the forced choices if the request says so. Otherwise they are sampled from the
    network, or without it are the legal choices that come first in the reference plan. Without the
    network, observations are not computed, which makes a step much cheaper.
    """

    def advance_shard(inputs: PyTree, batch: Episodes, temperatures: Array) -> PyTree:
        (env, policy, request), batch = recreate_empty_arrays((inputs, batch))
        key = jax.random.fold_in(jax.random.key(request.seed), jax.lax.axis_index(AXIS))
        noise_key, env_key = jax.random.split(key)
        size, space = len(temperatures), policy.space
        env_keys = jax.random.split(env_key, size)

        def take_step(carry: tuple[Array, Episodes, Choices]) -> tuple[Array, Episodes, Choices]:
            index, batch, record = carry
            if uses_network:
                noise = space.sample_noise(jax.random.fold_in(noise_key, index), (size,))
                outputs, memory = policy.forward(batch.current.obs, batch.memory)
                batch = batch._replace(memory=memory)
                choose = partial(_sample_choices, policy)
                choices = jax.vmap(choose)(outputs, batch.current.mask, noise, temperatures)
            else:
                choices = jax.vmap(partial(_follow_order, space))(batch)
            forced = tuple(x[index] for x in request.forced_choices)
            choices = select_rows(request.is_forced, forced, choices or forced)
            choices = tuple(
                jnp.broadcast_to(x, y[:, 0].shape) for x, y in zip(choices, record, strict=True)
            )
            step = partial(_step_episode, env, space, request.successors, uses_network)
            record = tuple(x.at[:, index].set(y) for x, y in zip(record, choices, strict=True))
            return index + 1, jax.vmap(step)(env_keys, batch, choices), record

        def is_running(carry: tuple[Array, Episodes, Choices]) -> Array:
            return (carry[0] < request.step_count) & ~carry[1].is_done.all()

        record = tuple(jnp.zeros((size, *x.shape), x.dtype) for x in request.forced_choices)
        with enable_layer_kernels():
            return jax.lax.while_loop(is_running, take_step, (jnp.int32(0), batch, record))[1:]

    sharded = PartitionSpec(AXIS)
    in_specs = PartitionSpec(), sharded, sharded
    advance_shards = jax.shard_map(
        advance_shard, mesh=mesh, in_specs=in_specs, out_specs=sharded, check_vma=False
    )
    return advance_shards((env, policy, request), batch, temperatures)


def _sample_choices(
    policy: Policy, outputs: PyTree, mask: PyTree, noise: Array, temperature: Array
) -> Choices:
    """Sample at `temperature`, which applies to discrete heads. With 0 the choice is greedy."""
    space, logits = policy.space, policy.get_head_logits(outputs)
    factor = 1 / jnp.maximum(temperature, 1 / _GREEDY_FACTOR)

    def get_scaled_logits(earlier: Choices) -> Array:
        index = len(earlier)
        x = logits(earlier) if callable(logits) else space.split_logits(logits)[index]
        return factor * x if isinstance(space.heads[index], Categorical) else x

    noise = jnp.where(temperature > 0, noise, 0.5)
    return space.choose_action(get_scaled_logits, mask, noise).choices


def _follow_order(space: Space, episode: Episodes) -> Choices:
    if not count_ordered_choices(space):
        return ()
    legal = space.head_mask(space.parse_mask(episode.current.mask), ())
    return (jnp.where(legal, episode.next_steps, NO_STEP + 1).argmin().astype(jnp.int32),)


def _step_episode(
    env: Env,
    space: Space,
    successors: Array,
    keeps_obs: bool,
    key: Array,
    episode: Episodes,
    choices: Choices,
) -> Episodes:
    current, is_running, action = episode.current, ~episode.is_done, space.to_action(choices)
    # Each episode has its own random numbers, so that a replay reveals a stochastic environment.
    state_key, key = jax.random.split(jax.random.fold_in(key, episode.length))
    reseeded = current._replace(state=reseed_state(current.state, state_key))
    following, ts = episodes.step_episode(env, key, reseeded, action)
    decision = space.judge(current.mask, action)
    is_dead_end = episodes.is_undeclared_dead_end(decision, ts.infeasible)
    is_illegal = episodes.is_illegal(decision, episodes.get_illegal_flag(ts)) & ~decision.dead_end
    is_infeasible = jnp.array(False) if ts.infeasible is None else ts.infeasible
    next_steps = episode.next_steps
    if count := count_ordered_choices(space):
        successor = successors.at[next_steps[choices[0]]].get(mode="fill", fill_value=NO_STEP)
        next_steps = jnp.where(jnp.arange(count) == choices[0], successor, next_steps)
    return episode._replace(
        current=following._replace(
            obs=following.obs if keeps_obs else current.obs, critic_obs=current.critic_obs
        ),
        length=episode.length + is_running,
        total_reward=episode.total_reward + jnp.where(is_running, ts.reward, 0),
        is_done=episode.is_done | ts.done | is_dead_end,
        is_feasible=episode.is_feasible & ~(is_running & is_infeasible),
        has_dead_end=episode.has_dead_end | (is_running & is_dead_end),
        has_illegal_action=episode.has_illegal_action | (is_running & is_illegal),
        next_steps=next_steps,
    )
