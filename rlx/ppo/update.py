"""One PPO update: collect a rollout, estimate advantages, and take gradient steps."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from rlx.backend import enable_layer_kernels, get_backend
from rlx.host_protocol import get_host_resources
from rlx.networks.protocol import is_recurrent
from rlx.policy.normalization import update_critic_moments, update_obs_moments
from rlx.ppo.batch import Batch, build_batch, center_targets, normalize_advantages
from rlx.ppo.components import Components
from rlx.ppo.extension import apply_extensions, compute_extension_losses, merge_metrics
from rlx.ppo.failures import find_failure, record_failure
from rlx.ppo.gradient_steps import OptimizationState, run_gradient_steps
from rlx.ppo.loss import compute_ppo_loss
from rlx.ppo.metrics import compute_batch_metrics, compute_episode_metrics
from rlx.ppo.random_inputs import RandomInputs, get_next_key, sample_random_inputs
from rlx.ppo.rewards import Rewards, compute_rewards
from rlx.ppo.rollout import Rollout, RunnerState
from rlx.ppo.sharding import (
    SINGLE_DEVICE,
    Sharding,
    arrange_sequences,
    gather_columns,
    shard_columns,
)
from rlx.ppo.state import TrainState
from rlx.types import Metrics, Params


@partial(jax.jit, static_argnames="sharding")
def run_update(
    ppo: Components, state: TrainState, sharding: Sharding = SINGLE_DEVICE
) -> tuple[TrainState, Metrics]:
    """Return the state after one update, and the update's scalar metrics."""
    ppo, axis = ppo.anneal_settings(state.update), sharding.axis
    ppo = state.controllers.scale_settings(ppo) if state.controllers else ppo
    policy, extension_states = ppo.make_policy(state), state.extensions
    with enable_layer_kernels():
        inputs, runner, rollout = collect_samples(ppo, state, sharding)
        rewards, scaled_state, batch = prepare_batch(ppo, state, rollout, sharding)
        failure = find_failure(rollout, rewards, batch, ppo.active_cost_limits, axis)
        batch_metrics = compute_batch_metrics(policy.space, rollout, batch, axis)
        if ppo.all_extensions:
            steps = rollout._replace(reward=rewards.task[..., 0]) if state.feasibility else rollout
            # Every device processes the whole batch, so that the states stay equal on all.
            extension_states, batch, extension_metrics = apply_extensions(
                ppo.all_extensions,
                state.extensions,
                ppo.make_scaled_policy(scaled_state),
                *gather_columns((steps, batch), axis),
            )
            batch = shard_columns(batch, axis)
            batch_metrics = merge_metrics(batch_metrics, extension_metrics)
        value_offset = state.value_offset
        if value_offset is not None:
            batch, mean_error = center_targets(batch, axis)
            value_offset += mean_error
        is_finite = (state.failure == 0) & (failure == 0)
        optimized, loss_metrics = optimize_policy(
            ppo, scaled_state, batch, inputs.minibatches, is_finite, sharding
        )

    totals, metrics = compute_episode_metrics(
        state.totals, rollout, rewards, ppo.opponent_names, axis
    )
    metrics["learning_rate"] = ppo.get_learning_rate(state.update)
    if feasibility := scaled_state.feasibility:
        metrics["reward_weight"] = feasibility.get_reward_weight(state.update / ppo.num_updates)
    weight, pool_span = _get_rollout_weight(state), ppo.pool_span * ppo.num_updates
    new_state = scaled_state.replace(
        update=state.update + 1,
        key=get_next_key(state.key),
        params=optimized.params,
        opt_state=optimized.opt_state,
        obs_moments=update_obs_moments(ppo.network, state.obs_moments, rollout.obs, weight, axis),
        critic_moments=update_critic_moments(
            state.critic_moments, rollout.critic_obs, weight, axis
        ),
        value_offset=value_offset,
        controllers=state.controllers
        and state.controllers.adjust_factors(ppo, policy.space, loss_metrics, state.update),
        pool=state.pool and state.pool.add_snapshot(policy, state.update, pool_span),
        extensions=extension_states,
        runner=runner,
        totals=totals,
    )
    metrics = merge_metrics(merge_metrics(metrics, loss_metrics), batch_metrics)
    return record_failure(state, new_state, failure, optimized.is_finite), metrics


def collect_samples(
    ppo: Components, state: TrainState, sharding: Sharding = SINGLE_DEVICE
) -> tuple[RandomInputs, RunnerState, Rollout]:
    """Sample the update's random inputs, and collect a rollout with them."""
    policy = ppo.make_policy(state)
    # Devices that gather their rollouts sample the inputs of a single device, and split them.
    axis = () if sharding.gather_axis else sharding.axis
    inputs = sample_random_inputs(ppo, policy.space, state.key, is_recurrent(ppo.network), axis)
    inputs = RandomInputs(*shard_columns(inputs[:-1], sharding.gather_axis), inputs.minibatches)
    snapshot = state.pool.get_snapshot(policy, state.update) if state.pool else policy
    collector = ppo.make_collector(policy, snapshot)
    runner, rollout = collector.collect_rollout(inputs, state.runner, state.update)
    if ppo.env.on_host:
        is_last = state.update + 1 == ppo.num_updates
        runner = get_host_resources(ppo.env).close(runner, runner.env.state, is_last)
    return inputs, runner, rollout


def prepare_batch(
    ppo: Components, state: TrainState, rollout: Rollout, sharding: Sharding = SINGLE_DEVICE
) -> tuple[Rewards, TrainState, Batch]:
    """Return the rewards of `rollout`, `state` with their new scale, and the advantages."""
    rewards, rms = compute_rewards(ppo, ppo.env, rollout, state.update), state.return_rms
    if state.feasibility:
        progress, lengths = state.update / ppo.num_updates, state.totals["episode_length"]
        feasibility, rewards, rms = state.feasibility.penalize_infeasible_steps(
            rollout, rewards, rms, lengths, progress, sharding.axis
        )
        state = state.replace(feasibility=feasibility, return_rms=rms)
    elif ppo.normalize_reward:
        returns, weight = rms.accumulate_returns(rewards, rollout), _get_rollout_weight(state)
        state = state.replace(return_rms=rms.add_returns(returns, weight, sharding.axis))
    policy = ppo.make_scaled_policy(state)
    if not ppo.all_extensions:  # extensions read plain observations
        rollout = rollout._replace(obs=policy.compress_obs(rollout.obs, sharding.gather_axis))
    return rewards, state, build_batch(ppo, ppo.env, policy, rollout, rewards, sharding.axis)


def optimize_policy(
    ppo: Components,
    state: TrainState,
    batch: Batch,
    minibatches: Array,
    is_finite: Array,
    sharding: Sharding = SINGLE_DEVICE,
) -> tuple[OptimizationState, Metrics]:
    """Take the gradient steps of all epochs, and return the means of the loss metrics."""
    initial_policy = ppo.make_scaled_policy(state)

    def compute_loss(params: Params, minibatch: Batch) -> tuple[Array, Metrics]:
        policy = initial_policy.replace(params=params)
        outputs, _ = minibatch.unroll_policy(policy)
        loss, metrics = compute_ppo_loss(ppo, policy, outputs, minibatch)
        terms = compute_extension_losses(ppo.extensions, policy, outputs, minibatch)
        loss, metrics = sum(terms.values(), loss), merge_metrics(metrics, terms)
        if (weight := minibatch.sample_weight) is None:
            return loss, metrics
        return loss * weight, {name: x * weight for name, x in metrics.items()}

    if ppo.normalize_advantages:
        batch = normalize_advantages(batch, sharding.axis)
    gather_axis = sharding.gather_axis
    batch, minibatches = arrange_sequences(
        batch, minibatches, is_recurrent(ppo.network), gather_axis
    )
    is_partitioned = ppo.can_partition_critic and get_backend().partitions_actor_critic
    partition_axis = gather_axis if is_partitioned else ()
    return run_gradient_steps(
        compute_loss,
        ppo.make_optimizer(state.update),
        OptimizationState(state.params, state.opt_state, is_finite),
        batch,
        minibatches if partition_axis else shard_columns(minibatches, gather_axis),
        max_grad_norm=ppo.max_grad_norm,
        target_kl=ppo.target_kl,
        clip_separately=ppo.has_independent_critic,
        axis=() if partition_axis else sharding.axis,
        partition_axis=partition_axis,
    )


def _get_rollout_weight(state: TrainState) -> Array:
    """Return the weight of the next rollout in the running statistics."""
    return 1 / (state.update + state.prior_updates + 1).astype(jnp.float32)
