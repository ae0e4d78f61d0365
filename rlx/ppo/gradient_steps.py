"""Minibatch gradient steps for a per-sample loss, with any optax optimizer."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.tree_util import DictKey, KeyPath

from rlx.backend import get_backend
from rlx.backend.conditional import branch_on_any
from rlx.env import static
from rlx.ppo.batch import Batch
from rlx.trees import select_rows
from rlx.types import MeshAxes, Metrics, Params

_ACTOR, _CRITIC = "actor", "critic"  # `_CRITIC` is also the key of the critic's parameters


class OptimizationState(NamedTuple):
    """The result of gradient steps. Once `is_finite` is false, the other fields stay constant."""

    params: Params
    opt_state: optax.OptState
    is_finite: Array


class _MetricVector(struct.PyTreeNode):
    """Scalar metrics in one array, which takes fewer kernels than one array for each."""

    values: Array
    names: tuple[str, ...] = static()


_Carry = tuple[Params, optax.OptState, dict[str, Array]]
_Reports = dict[str, _MetricVector]  # for the actor and the critic, which may be on two devices
_Step = Callable[[_Carry, Array], tuple[_Carry, _Reports]]


def run_gradient_steps(
    compute_loss: Callable[[Params, Batch], tuple[Array, Metrics]],
    optimizer: optax.GradientTransformation,
    initial: OptimizationState,
    batch: Batch,
    minibatches: Array,
    *,
    max_grad_norm: float,
    target_kl: float | None = None,
    clip_separately: bool = False,
    axis: MeshAxes = (),
    partition_axis: MeshAxes = (),
) -> tuple[OptimizationState, Metrics]:
    """Take one step for each row of `minibatches`. A non-finite gradient reverts all of them.

    Args:
        compute_loss: Maps parameters and a minibatch to the loss and its metrics, [T, B] each.
        optimizer: The optimizer, which receives the clipped gradient.
        initial: The parameters and the optimizer state before the first step.
        batch: The sequences, [T, B, ...].
        minibatches: Indices along B, [steps, minibatch size].
        max_grad_norm: The norm to which a larger gradient is scaled down.
        target_kl: If not None, the steps stop once the metric "approx_kl" exceeds it.
        clip_separately: Whether to clip the critic's gradient and the rest separately.
        axis: The mesh axes over which gradients are averaged.
        partition_axis: A mesh axis of two devices, of which the second trains the critic.

    Returns:
        The final state, and the mean of each metric over the steps.
    """
    backend = get_backend()
    length, size = len(batch.first), minibatches.shape[1]

    def compute_mean_loss(params: Params, minibatch: Batch) -> tuple[Array, _Reports]:
        loss, metrics = compute_loss(params, minibatch)
        critic_metrics = {"value_loss": metrics.pop("value_loss")}
        return loss.mean(), {
            part: _MetricVector(jnp.stack(list(group.values())).mean((1, 2)), tuple(group))
            for part, group in ((_ACTOR, metrics), (_CRITIC, critic_metrics))
        }

    @jax.jit(inline=True)
    def compute_gradient(params: Params, indices: Array) -> tuple[Params, _Reports]:
        minibatch = jax.tree.map(lambda x: x.at[:, indices].get(mode="promise_in_bounds"), batch)
        return jax.grad(compute_mean_loss, has_aux=True)(params, minibatch)

    def clip_gradient(gradient: Params, squared_norm: Array) -> Params:
        # optax's clipping would divide every element, in a separate pass.
        factor = jax.lax.rsqrt(jnp.maximum(squared_norm / max_grad_norm / max_grad_norm, 1))
        return backend.scale_tree(gradient, factor)

    def take_step(carry: _Carry, indices: Array) -> tuple[_Carry, _Reports]:
        params, opt_state, is_finite = carry
        compute = partial(compute_gradient, params)
        # Each slice of sequences would repeat the sequential steps of a recurrent network.
        gradient, reports = (
            backend.average_over_samples(compute, indices) if length == 1 else compute(indices)
        )
        parts = _split_params(jax.lax.pmean(gradient, axis), clip_separately)
        norms = {name: backend.compute_squared_norm(x) for name, x in parts.items()}
        is_finite = {name: is_finite[name] & jnp.isfinite(x) for name, x in norms.items()}
        gradient = reduce(operator.or_, map(clip_gradient, parts.values(), norms.values()))
        updates, opt_state = optimizer.update(gradient, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, is_finite), reports

    flags = dict.fromkeys(_split_params(initial.params, clip_separately), initial.is_finite)
    carry = initial.params, initial.opt_state, flags
    run_steps = partial(jax.lax.scan, take_step, carry, minibatches)
    if target_kl is not None:
        run_steps = partial(_scan_until_kl, take_step, carry, minibatches, target_kl, axis)
    if partition_axis:
        run_steps = partial(backend.compute_partitioned, run_steps, _is_critic_path, partition_axis)
    product_count = length * size * optax.tree.size(initial.params)
    max_size = backend.choose_vmap_batch_size(batch, None if partition_axis else product_count)
    (params, opt_state, flags), reports = backend.limit_vmap_batch_size(run_steps, max_size)

    is_finite = reduce(operator.and_, flags.values())
    # A zero gradient would stop neither momentum nor weight decay.
    params, opt_state = select_rows(is_finite, (params, opt_state), carry[:2])
    means = jax.lax.pmean(jax.tree.map(lambda x: x.mean(0), reports), axis)
    metrics = {name: x for v in means.values() for name, x in zip(v.names, v.values, strict=True)}
    return OptimizationState(params, opt_state, is_finite), metrics


def _scan_until_kl(
    take_step: _Step, initial: _Carry, minibatches: Array, target_kl: float, axis: MeshAxes
) -> tuple[_Carry, _Reports]:
    """Scan `take_step`, but discard the first later step above `target_kl`, and skip the rest.

    The reports are one row [1, ...] of means over the computed steps, with "gradient_steps".
    """
    take_step = jax.jit(take_step, inline=True)  # traced once for the shapes and the loop
    zeros = optax.tree.zeros_like(jax.eval_shape(take_step, initial, minibatches[0])[1])
    Loop = tuple[_Carry, _Reports, Array, Array]  # carry, sums, applied steps, whether stopped

    def try_step(indices: Array, loop: Loop) -> Loop:
        carry, sums, count, is_stopped = loop
        stepped, reports = take_step(carry, indices)
        actor = reports[_ACTOR]
        approx_kl = jax.lax.pmean(actor.values[actor.names.index("approx_kl")], axis)
        # With masking "off-policy", approx_kl is positive before any step.
        applied = stepped, optax.tree.add(sums, reports), count + 1, jnp.array(False)
        stopped = carry, applied[1], count, jnp.array(True)
        result = select_rows((approx_kl > target_kl) & (count > 0), stopped, applied)
        return select_rows(is_stopped, loop, result)

    (carry, sums, count, is_stopped), _ = jax.lax.scan(
        lambda loop, indices: (branch_on_any(~loop[3], partial(try_step, indices), loop), None),
        (initial, zeros, jnp.float32(0), jnp.array(False)),
        minibatches,
    )
    means = jax.tree.map(lambda x: x[None] / (count + is_stopped), sums)
    return carry, means | {"loop": _MetricVector(count[None, None], ("gradient_steps",))}


def _split_params(params: Params, is_separate: bool) -> dict[str, Params]:
    """Split parameters or their gradient into the parts that are clipped separately."""
    if not is_separate:
        return {"all": params}
    if _CRITIC not in params:
        raise ValueError(f"a network with separate_critic needs a submodule named {_CRITIC!r}")
    actor = {name: x for name, x in params.items() if name != _CRITIC}
    return {_ACTOR: actor, _CRITIC: {_CRITIC: params[_CRITIC]}}


def _is_critic_path(path: KeyPath) -> bool:
    return DictKey(_CRITIC) in path
