"""The training state before the first update, from random parameters or from a policy."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from rlx.backend import get_backend
from rlx.episodes import has_hard_constraints, start_episode
from rlx.multiplayer.opponents import PAST
from rlx.multiplayer.snapshots import SnapshotPool
from rlx.networks.protocol import get_network_properties
from rlx.policy.initialization import init_params
from rlx.policy.keys import convert_to_default_impl
from rlx.policy.normalization import init_critic_moments, init_obs_moments
from rlx.policy.policy import Policy
from rlx.ppo.components import LEARNED_FIELDS, Components
from rlx.ppo.constraints.feasibility import Feasibility
from rlx.ppo.controllers import Controllers
from rlx.ppo.metrics import list_total_names
from rlx.ppo.resets import ResetGroup
from rlx.ppo.rewards import ReturnRMS
from rlx.ppo.state import TrainState
from rlx.trees import strip_weak_types
from rlx.types import PyTree

_WARM_START_UPDATES = 16  # the normalizers of a warm start must not shift faster than it learns


@jax.jit
def init_train_state(ppo: Components, key: Array) -> TrainState:
    """Return a state with random parameters and a new episode in each environment."""
    keys = jax.random.split(convert_to_default_impl(key), 2 + ppo.num_envs)
    reset_keys, assignment_keys = keys[2:], jax.random.split(keys[1], ppo.num_envs)
    group = None
    if ppo.reset_group_size > 1:
        group = ResetGroup.from_keys(reset_keys, ppo.reset_group_size)
        reset_keys, assignment_keys = jax.vmap(jax.random.split, out_axes=1)(group.get_reset_keys())
    starts = jax.vmap(start_episode, (None, 0))(ppo.env, reset_keys)

    policy = ppo.make_empty_policy(starts)
    inputs = starts.obs, policy.space, ppo.condition_heads, starts.critic_obs
    # Trials run sequentially: the batched QR of an orthogonal initializer can deadlock on a CPU.
    params = get_backend().limit_vmap_batch_size(
        partial(init_params, ppo.network, keys[1], *inputs), max_size=1
    )
    policy = policy.replace(params=params)
    if ppo.normalize_obs:
        auto = not get_network_properties(ppo.network).takes_indices
        integers = {"auto": auto, "always": True, "never": False}[ppo.normalize_integers]
        policy = policy.replace(
            obs_moments=init_obs_moments(ppo.network, starts.obs, integers),
            critic_moments=init_critic_moments(starts.critic_obs, integers),
        )

    collector = ppo.make_collector(policy, policy)
    _, assignment = jax.vmap(collector.sampler.sample_assignment)(assignment_keys)
    runner = collector.start_runner(starts, assignment, group)
    player_count = ppo.env.num_players if ppo.opponents else 0
    total_names = list_total_names(ppo.env.counters, runner.potential, player_count)
    zero, zeros = jnp.zeros((), jnp.int32), jnp.zeros(ppo.num_envs, jnp.float32)
    is_constrained = has_hard_constraints(ppo.env, jax.tree.map(lambda x: x[0], starts))
    return TrainState(
        update=zero,
        key=jax.random.key_data(keys[0]),
        return_rms=ReturnRMS(jnp.zeros(2, jnp.float32), jnp.stack([zeros, zeros], axis=-1)),
        prior_updates=zero,
        controllers=Controllers.from_settings(ppo),
        feasibility=Feasibility.create_initial() if is_constrained else None,
        runner=runner,
        totals=dict.fromkeys(total_names, zeros),
        failure=zero,
        failure_update=zero,
        **_get_policy_fields(ppo, policy),
    )


def apply_warm_start(ppo: Components, state: TrainState, policy: Policy) -> TrainState:
    """Return `state` with the parameters and the normalizer statistics of `policy`.

    `state` may come from `jax.eval_shape`.
    """
    if not isinstance(policy, Policy):
        raise TypeError(
            f"policy must be an rlx.Policy, not {type(policy).__name__}: use PPO.imitate to "
            "clone another agent"
        )
    policy.check_compatible(expected := ppo.make_policy(state))
    if policy.value_offset is not None and not ppo.center_values:
        raise ValueError("the policy was trained with center_values=True, so set that here too")
    mean_square = jnp.square(policy.reward_scale) * ppo.normalize_reward
    learned = {name: getattr(policy, name) for name in LEARNED_FIELDS}
    return state.replace(
        return_rms=state.return_rms._replace(mean_square=jnp.full(2, mean_square, jnp.float32)),
        prior_updates=jnp.int32(_WARM_START_UPDATES),
        controllers=Controllers.from_settings(ppo, is_warm_start=True),
        **_get_policy_fields(ppo, expected.replace(**learned)),
    )


def _get_policy_fields(ppo: Components, policy: Policy) -> dict[str, PyTree]:
    """Return the fields of `TrainState` that depend on the initial `policy`."""
    offset = 0 if policy.value_offset is None else policy.value_offset
    has_pool = PAST in ppo.opponent_names
    extension_states = (
        x.init_sized_state(policy, ppo.env, ppo.num_envs) for x in ppo.all_extensions
    )
    return {
        "params": policy.params,
        "opt_state": ppo.make_optimizer().init(policy.params),
        "obs_moments": policy.obs_moments,
        "critic_moments": policy.critic_moments,
        "value_offset": jnp.asarray(offset, jnp.float32) if ppo.center_values else None,
        "pool": SnapshotPool.from_policy(policy, ppo.pool_size) if has_pool else None,
        "extensions": strip_weak_types(tuple(extension_states)),
    }
