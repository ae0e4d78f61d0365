"""Exports a policy as a StableHLO program, which JAX runs without rlx."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import SequenceKey

from rlx.env import Env
from rlx.episodes import start_episode
from rlx.policy.policy import Policy
from rlx.trees import select_rows
from rlx.types import Mask, Observation, PyTree

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def to_builtin_containers(tree: PyTree) -> PyTree:
    """Return `tree` with each dataclass and named tuple converted to a dict of its fields."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    if all(isinstance(path[0], SequenceKey) for path, _ in children):
        container = list if isinstance(tree, list) else tuple
        return container(to_builtin_containers(child) for _, child in children)
    return {
        jax.tree_util.keystr(path, simple=True): to_builtin_containers(child)
        for path, child in children
    }


def _restore_containers(tree: PyTree, template: PyTree) -> PyTree:
    """Return `tree`, a result of `to_builtin_containers`, with the structure of `template`."""
    structure = jax.tree.structure(template)
    numbered = jax.tree.unflatten(structure, range(len(jax.tree.leaves(template))))
    indices = jax.tree.leaves(to_builtin_containers(numbered))
    leaves = dict(zip(indices, jax.tree.leaves(tree), strict=True))
    return jax.tree.unflatten(structure, [leaves[index] for index in sorted(leaves)])


def remove_dead_code(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Return `function` without its unused operations, such as the critic and the extra outputs."""

    def evaluate_pruned_jaxpr(*arguments: PyTree) -> PyTree:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
        outputs = jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return evaluate_pruned_jaxpr


def get_native_inputs(env: Env) -> tuple[Observation, Mask]:
    """Return the shapes of one observation and mask, in the format of the unwrapped `env`."""
    initial = jax.eval_shape(lambda: start_episode(env, jax.random.key(0)))
    return env.native_inputs or (initial.obs, initial.mask)


def to_jax(env: Env, policy: Policy, sample: bool) -> jax.export.Exported:
    """Export `policy`, with its normalization and masking, for batches of any size."""
    initial_memory = policy.initial_memory()
    recurrent_inputs = () if initial_memory is None else (initial_memory, jnp.array(True))
    template = get_native_inputs(env) + recurrent_inputs

    @remove_dead_code  # JAX skips this step for symbolic shapes
    def select_action(inputs: PyTree, key: Array | None) -> PyTree:
        obs, mask, *recurrent = _restore_containers(inputs, template)
        if not recurrent:
            return policy.step(key, obs, mask, greedy=not sample)[0]
        memory = select_rows(recurrent[1], initial_memory, recurrent[0])
        return to_builtin_containers(policy.step(key, obs, mask, memory, greedy=not sample))

    # Mapped over single observations, so that no network receives a symbolic batch size.
    def select_actions(*inputs: PyTree) -> PyTree:
        if not sample:
            return jax.vmap(select_action)(inputs, None)
        key = jax.random.wrap_key_data(inputs[-1], impl="threefry2x32")
        keys = jax.random.split(key, jax.tree.leaves(inputs)[0].shape[0])
        return jax.vmap(select_action)(inputs[:-1], keys)

    (batch,) = jax.export.symbolic_shape("batch")
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), to_builtin_containers(template)
    )
    key_shape = [jax.ShapeDtypeStruct((2,), jnp.uint32)] * sample
    return jax.export.export(jax.jit(select_actions), platforms=PLATFORMS)(*shapes, *key_shape)
