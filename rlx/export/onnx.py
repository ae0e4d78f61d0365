"""Exports a policy as an ONNX model, which needs neither JAX nor Python."""

import importlib.util
import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from rlx.env import Env
from rlx.export.stablehlo import get_native_inputs, remove_dead_code
from rlx.networks.protocol import get_network_name
from rlx.policy.evaluation import collect_inputs
from rlx.policy.policy import Policy
from rlx.spaces import Decision, Each, Space
from rlx.spaces.base import Logits
from rlx.spaces.heads import Categorical
from rlx.types import Mask, PyTree

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

MAX_COMBINATIONS = 4096
_SAMPLE_COUNT = 64
_OPSET = 21
_PROVIDERS = ["CPUExecutionProvider"]

_ModelFunction = Callable[..., dict[str, Array]]


def to_onnx(env: Env, policy: Policy) -> bytes:
    """Convert `policy`, and verify the model against it on observations from `env`."""
    if not all(map(importlib.util.find_spec, ("jax2onnx", "onnxruntime"))):
        raise ValueError("ONNX export is not installed: pip install 'rlx[onnx]'")
    policy = policy.replace(precision="float32")
    function, inputs = _make_model_function(env, policy)
    # Traced in advance, so that the converter receives only JAX primitives and no flax module.
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(*inputs.values())
    try:
        with _restore_jax_modules():
            import jax2onnx

            shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs.values()]
            evaluate = partial(jax.core.eval_jaxpr, traced.jaxpr, traced.consts)
            unbatched = jax2onnx.to_onnx(evaluate, shapes, opset=_OPSET)
        unbatched = _fold_constants(unbatched)
    except Exception as error:  # the converter has no common exception type
        name, cause = get_network_name(policy.network), str(error).strip().partition("\n")[0]
        raise ValueError(f"{name} cannot be converted to ONNX: {cause}") from error
    model = _add_batch_axis(unbatched, inputs, dict(sorted(outputs.items()))).SerializeToString()
    examples = dict(zip(inputs, _collect_examples(env, policy), strict=True))
    _verify_model(model, jax.jit(jax.vmap(function)), examples)
    return model


def _name_leaves(prefix: str, tree: PyTree) -> dict[str, PyTree]:
    """Return the non-empty arrays of `tree`, named `prefix` or `prefix.PATH`."""
    return {
        ".".join(filter(None, [prefix, jax.tree_util.keystr(path, simple=True, separator=".")])): x
        for path, x in jax.tree.leaves_with_path(tree)
        if math.prod(x.shape)
    }


def _compute_distribution_outputs(
    space: Space, logits: Logits, mask: Mask, greedy: Decision
) -> dict[str, Array]:
    """Return the outputs from which a caller can sample one action, by name."""
    heads, units = space.heads, space.heads[0].units
    discrete = [index for index, head in enumerate(heads) if isinstance(head, Categorical)]
    sizes, is_dependent = [heads[i].size for i in discrete], any(head.parents for head in heads)
    if (
        is_dependent
        and math.prod(sizes) <= MAX_COMBINATIONS
        and all(x.units == units for x in heads)
    ):

        def evaluate_combination(combination: Array | np.ndarray) -> dict[str, Array]:
            fixed = dict(zip(discrete, combination, strict=True))
            choices = (
                jnp.broadcast_to(fixed.get(i, x), x.shape) for i, x in enumerate(greedy.choices)
            )
            decision = space.judge(mask, space.to_action(tuple(choices)))
            per_head = space.compute_probabilities(logits, decision)
            factors = (
                jnp.where(np.arange(heads[i].size) == fixed[i], per_head[i], 0) for i in fixed
            )
            outputs = {"probabilities": jnp.asarray(math.prod(x.sum(-1) for x in factors))}
            gaussians = [x for index, x in enumerate(per_head) if index not in fixed]
            return outputs | ({"gaussians": jnp.concatenate(gaussians, -1)} if gaussians else {})

        combinations = np.array(list(np.ndindex(*sizes)), np.int32)
        tables = jax.vmap(evaluate_combination, out_axes=len(units))(combinations)
        return {k: x.reshape(*units, *sizes, *x.shape[len(units) + 1 :]) for k, x in tables.items()}
    table = space.join_logits(space.compute_probabilities(logits, greedy))
    if len(heads) == 1 or isinstance(space, Each):
        table = table.reshape(
            *units, *(heads[0].axes if len(heads) == 1 and heads[0].axes else (-1,))
        )
    return {"probabilities_after_greedy" if is_dependent else "probabilities": table}


def _make_model_function(env: Env, policy: Policy) -> tuple[_ModelFunction, dict[str, PyTree]]:
    """Return the model's function of one observation, and the shapes of its inputs by name."""
    space, (obs_shapes, mask_shapes) = policy.space, get_native_inputs(env)
    boolean_ids = {id(leaf) for leaf in space.get_mask_arrays(mask_shapes)}
    mask_shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, bool) if id(x) in boolean_ids else x, mask_shapes
    )
    template = {
        "obs": obs_shapes,
        "mask": mask_shapes if env.mask_source else None,
        "memory": policy.initial_memory(),
    }

    @remove_dead_code
    def compute_outputs(*arrays: Array) -> dict[str, Array]:
        remaining = iter(arrays)
        obs, mask, memory = (
            jax.tree.map(lambda x: next(remaining) if x.size else np.zeros(x.shape, x.dtype), tree)
            for tree in template.values()
        )
        if not env.mask_source:
            mask = jax.tree.map(lambda x: np.ones(x.shape, bool), mask_shapes)
        action, next_memory = policy.step(None, obs, mask, memory, greedy=True)
        logits = policy.get_head_logits(policy.forward(obs, memory)[0])
        greedy = space.choose_action(logits, mask, None)
        tables = _compute_distribution_outputs(space, logits, mask, greedy)
        # If the inputs give no valid action, the distribution is NaN.
        leaf, sentinel = (jax.tree.leaves(x)[0] for x in (action, space.no_action))
        is_invalid = ((leaf == sentinel) | (leaf != leaf)).any()
        tables = {name: jnp.where(is_invalid, jnp.nan, x) for name, x in tables.items()}
        return _name_leaves("action", action) | tables | _name_leaves("next_memory", next_memory)

    return compute_outputs, {
        name: x
        for prefix, tree in template.items()
        for name, x in _name_leaves(prefix, tree).items()
    }


@contextmanager
def _restore_jax_modules() -> Iterator[None]:
    """Restore on exit the JAX functions that jax2onnx replaces with inequivalent ones."""
    saved = {module: dict(vars(module)) for module in (jnp, jax.lax, jax.nn)}
    try:
        yield
    finally:
        for module, attributes in saved.items():
            vars(module).update(attributes)


def _fold_constants(model: "ModelProto") -> "ModelProto":
    """Fold the constants of `model`. ONNX Runtime's DivMulFusion fails on unfolded ones."""
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4  # errors are also raised as exceptions
    with tempfile.TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "folded.onnx"))
        onnxruntime.InferenceSession(
            model.SerializeToString(), options, _PROVIDERS, disabled_optimizers=["DivMulFusion"]
        )
        model.graph.CopyFrom(onnx.load(options.optimized_model_filepath).graph)
    return model


def _add_batch_axis(
    model: "ModelProto", inputs: dict[str, PyTree], outputs: dict[str, PyTree]
) -> "ModelProto":
    """Wrap `model` in a Scan over a batch axis, because jax2onnx fails on symbolic shapes."""
    from onnx import helper

    def make_value_info(name: str, x: Array) -> "ValueInfoProto":
        dtype = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
        return helper.make_tensor_value_info(name, dtype, ["batch", *x.shape])

    scan = helper.make_node("Scan", inputs, outputs, body=model.graph, num_scan_inputs=len(inputs))
    infos = ([make_value_info(*item) for item in shapes.items()] for shapes in (inputs, outputs))
    model.graph.CopyFrom(helper.make_graph([scan], "policy", *infos))
    return model


def _collect_examples(env: Env, policy: Policy) -> list[np.ndarray]:
    """Return the model's inputs [samples, ...] for the first steps of `policy` on `env`."""
    obs, mask, memory = collect_inputs(env, policy, jax.random.key(0), _SAMPLE_COUNT)
    native_obs, native_mask = get_native_inputs(env)
    decoded = policy.encoding.decode_obs(obs)
    obs = [decoded[name].astype(x.dtype) for name, x in _name_leaves("", native_obs).items()]
    expected = list(_name_leaves("mask", native_mask).values()) if env.mask_source else []
    masks = [x for x in jax.tree.leaves(mask) if x.size and expected]
    if expected and env.native_inputs:  # the same entries, in the format of the unwrapped env
        if len(expected) == 1:  # a concatenated mask is in the order of the parts, not of the keys
            masks = policy.space.get_mask_arrays(mask)
        flat = np.hstack([x.reshape(_SAMPLE_COUNT, -1) for x in masks])
        masks = np.split(flat, list(itertools.accumulate(x.size for x in expected))[:-1], 1)
    masks = [x.reshape(-1, *spec.shape) for x, spec in zip(masks, expected, strict=True)]
    return [*obs, *masks, *jax.tree.leaves(memory)]


def _has_tie(outputs: dict[str, np.ndarray]) -> np.ndarray:
    """Return for each observation whether two choices have nearly equal, positive probability."""
    (table,) = (x for name, x in outputs.items() if name.startswith("probabilities"))
    ordered = np.sort(table.reshape(len(table), -1), 1)
    return ((np.diff(ordered) < 1e-4 * ordered[:, 1:]) & (ordered[:, 1:] < 1)).any(1)


def _verify_model(model: bytes, reference: _ModelFunction, examples: dict[str, np.ndarray]) -> None:
    """Raise ValueError unless `model` runs and agrees with `reference` on `examples`."""
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(model, providers=_PROVIDERS)
        types = {x.name: x.type for x in session.get_inputs()}
        examples = {
            name: x.astype(bool) if "bool" in types[name] else x for name, x in examples.items()
        }
        names = [output.name for output in session.get_outputs()]
        results = [
            session.run(None, {name: x[:size] for name, x in examples.items()})
            for size in (1, None)
        ]
    except Exception as error:  # ONNX Runtime has no common exception type
        raise ValueError(f"the ONNX model does not run, so it was not written: {error}") from error
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(reference(*examples.values()))
    for name, single, batch in zip(names, *results, strict=True):
        is_close = np.isclose(batch, expected[name], rtol=1e-3, atol=1e-3, equal_nan=True)
        # Rounding may break a tie between actions differently, while the probabilities agree.
        is_tie = batch.dtype.kind == "i" and _has_tie(expected)[(...,) + (None,) * (batch.ndim - 1)]
        if not (is_close | is_tie).all() or single.shape != batch[:1].shape:
            raise ValueError(
                f"the output {name!r} of the ONNX model differs from that of the policy, "
                "so the model was not written"
            )
