"""The interface by which user code changes a PPO update, and the calls to it."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from rlx.env import Env, add_class_field
from rlx.policy.policy import Outputs, Policy
from rlx.ppo.batch import Batch
from rlx.ppo.rollout import Rollout
from rlx.types import Metrics, PyTree

# A run directory gives these keys and prefixes of its metric rows a special meaning.
_RESERVED_NAME = re.compile(
    r"(lane|seed|sweep|steps|updates?|feasible_rate)$|episode|win_rate/|.*validation_"
)


class Extension(struct.PyTreeNode):
    """A change to the PPO update, such as an auxiliary loss or another advantage estimator.

    A subclass overrides any of the methods. It is a frozen dataclass and a pytree: numeric fields
    are leaves, so they can be swept, and `rlx.static` declares a field that sets a shape or a
    branch. The methods must be pure, because they run under `jax.jit` and `jax.vmap`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        for name in ("init_state", "process_batch", "compute_loss"):
            is_inherited = getattr(cls, name) is getattr(Extension, name)
            if is_inherited and (close := difflib.get_close_matches(name, vars(cls), 1, 0.85)):
                raise TypeError(f"{cls.__name__} defines {close[0]}: did you mean {name}?")
        add_class_field(cls)
        super().__init_subclass__(**options)

    @property
    def info_keys(self) -> tuple[str, ...]:
        """The entries of `TimeStep.info` to record in `rollout.info`."""
        return ()

    @property
    def reset_group_size(self) -> int:
        """The number of consecutive environments that reset with the same keys."""
        return 1

    def init_state(self, policy: Policy) -> PyTree:
        """Return the initial state, a pytree of arrays that is stored in checkpoints.

        Args:
            policy: The policy from which training starts.
        """

    def init_sized_state(self, policy: Policy, env: Env, num_envs: int) -> PyTree:
        """Return `init_state(policy)`. Override it if the state depends on `env` or `num_envs`."""
        return self.init_state(policy)

    def process_batch(
        self, state: PyTree, policy: Policy, rollout: Rollout, batch: Batch
    ) -> tuple[PyTree, Batch, Metrics]:
        """Transform the batch, once per update, after GAE and before advantage normalization.

        Args:
            state: The state from `init_state` or from the previous update.
            policy: The policy that collected `rollout`.
            rollout: The steps of all environments, [rollout_length, num_envs, ...].
            batch: The samples of those steps, with the same leading axes.

        Returns:
            The next state, the batch to train on, and scalar metrics by name.
        """
        return state, batch, {}

    def compute_loss(self, policy: Policy, outputs: Outputs, batch: Batch) -> Metrics:
        """Compute loss terms for a minibatch. Their means are added to the loss, and logged.

        Args:
            policy: The policy with the parameters that are being differentiated.
            outputs: Its outputs for `batch`: `logits` [T, B, num_logits], `value` [T, B] and
                the network's `extras`.
            batch: The minibatch, [T, B, ...].

        Returns:
            Arrays [T, B] by name, each with one value per sample.
        """
        return {}


def apply_extensions(
    extensions: Sequence[Extension],
    states: Sequence[PyTree],
    policy: Policy,
    rollout: Rollout,
    batch: Batch,
) -> tuple[tuple[PyTree, ...], Batch, Metrics]:
    """Call each extension's `process_batch` in order, and validate the results."""
    next_states: list[PyTree] = []
    metrics: Metrics = {}
    for extension, state in zip(extensions, states, strict=True):
        method = f"{type(extension).__name__}.process_batch"
        with _explain_key_error(method, "rollout.info", rollout.info, "info_keys"):
            result = extension.process_batch(state, policy, rollout, batch)
        if not (type(result) is tuple and len(result) == 3 and isinstance(result[1], Batch)):
            raise ValueError(f"{method} must return (state, batch, metrics)")
        next_state, batch, new_metrics = result
        if any(x.shape[:2] != rollout.first.shape for x in jax.tree.leaves(batch)):
            raise ValueError(f"{method} must keep the batch's leading axes {rollout.first.shape}")
        before, after = (jax.tree.map(jnp.shape, x) for x in (state, next_state))
        if before != after:
            raise ValueError(f"{method} changed the shapes of its state from {before} to {after}")
        next_states.append(jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), next_state, state))
        metrics = merge_metrics(metrics, _validate_metrics(method, new_metrics, ()))
    return tuple(next_states), batch, metrics


def compute_extension_losses(
    extensions: Sequence[Extension], policy: Policy, outputs: Outputs, batch: Batch
) -> Metrics:
    """Return the loss terms [T, B] of all `extensions`."""
    terms: Metrics = {}
    for extension in extensions:
        method = f"{type(extension).__name__}.compute_loss"
        with _explain_key_error(method, "outputs.extras", outputs.extras, "the network"):
            new_terms = extension.compute_loss(policy, outputs, batch)
        terms = merge_metrics(terms, _validate_metrics(method, new_terms, batch.first.shape))
    return terms


def merge_metrics(metrics: Metrics, others: Metrics) -> Metrics:
    """Return the union of two dicts of metrics. Raise ValueError if a name is in both."""
    if duplicates := metrics.keys() & others.keys():
        raise ValueError(f"an extension's metric needs an unused name, not {min(duplicates)!r}")
    return metrics | others


@contextmanager
def _explain_key_error(method: str, name: str, arrays: Metrics, source: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        message = f"{method} read the missing key {error}; {name} has {list(arrays)}, from {source}"
        raise ValueError(message).with_traceback(error.__traceback__) from None


def _validate_metrics(method: str, arrays: Metrics, expected: tuple[int, ...]) -> Metrics:
    if not isinstance(arrays, Mapping):
        raise ValueError(f"{method} must return a dict of arrays, not {type(arrays).__name__}")
    for name, x in arrays.items():
        if _RESERVED_NAME.match(name):
            raise ValueError(f"{method} must not use the reserved metric name {name!r}")
        if jnp.shape(x) != expected:
            raise ValueError(f"{name!r} of {method} must have shape {expected}, not {jnp.shape(x)}")
    return {name: jnp.asarray(x, jnp.float32) for name, x in arrays.items()}
