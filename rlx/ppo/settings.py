"""The hyperparameters of the trainer."""

import dataclasses
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, get_args, get_origin

import jax.numpy as jnp
from flax import struct
from jax import Array

from rlx.errors import require_integer
from rlx.masking import Regime
from rlx.shaping import make_pytree_function

Precision = Literal["float32", "bfloat16"]
IntegerNormalization = Literal["auto", "always", "never"]
EditPolicy = Literal["allow", "warn", "after_failure", "reject"]
Constraint = tuple[Callable[[float], bool], str]
"""A predicate on a number, and its description for error messages."""

MAX_UPDATES = 2**31 - 1

_FRACTION: Constraint = (lambda x: 0 <= x <= 1, "between 0 and 1")
_POSITIVE: Constraint = (lambda x: x > 0, "above 0")
_NON_NEGATIVE: Constraint = (lambda x: 0 <= x < math.inf, "finite and at least 0")


def declare_setting(
    default: object,
    on_edit: EditPolicy = "reject",
    constraint: Constraint = _NON_NEGATIVE,
    *,
    static: bool = False,
    added: tuple[int, object] | None = None,
) -> Any:
    """Return a dataclass field whose metadata has everything that a run directory needs.

    Args:
        default: The default value.
        on_edit: What happens if the value is edited in the config.toml of a run with checkpoints.
            "allow" accepts the edit, "warn" accepts it with a warning, and "reject" raises.
            "after_failure" accepts it only if every trial of a compiled program has failed.
        constraint: The valid range of a float.
        static: Whether the field determines a shape or a branch, so that it is not a pytree leaf.
        added: `(revision, value)`: configs written before `revision` lack the field, and `value`
            reproduces their behavior. For a new field, use the highest existing revision plus 1.
    """
    metadata = {"on_edit": on_edit, "constraint": constraint, "added": added}
    return struct.field(not static, default=default, metadata=metadata)


class Settings(struct.PyTreeNode, kw_only=True):
    """Hyperparameters. Those that are not static are pytree leaves, which `jax.vmap` can sweep."""

    total_steps: int = declare_setting(100_000, "allow", static=True)
    """Environment steps to train for, rounded up to a multiple of the batch size."""
    num_envs: int = declare_setting(16, static=True)
    """The number of parallel environments."""
    rollout_length: int = declare_setting(128, static=True)
    """Steps of each environment in one update."""
    num_epochs: int = declare_setting(4, "warn", static=True)
    """Passes over each rollout."""
    num_minibatches: int = declare_setting(4, "warn", static=True)
    """Gradient steps in each epoch."""
    masking: Regime = declare_setting("masked", static=True)
    """Where the mask applies: everywhere, in sampling only, nowhere, or as off-policy guidance."""
    normalize_obs: bool = declare_setting(False, static=True)
    """Standardize non-boolean observations by their running mean and variance."""
    normalize_integers: IntegerNormalization = declare_setting(
        "auto", static=True, added=(0, "always")
    )
    """Whether normalize_obs includes integers. With auto, only if the network takes no indices."""
    normalize_reward: bool = declare_setting(True, "after_failure", static=True)
    """Divide rewards, including shaping, by the running RMS of the discounted return."""
    normalize_advantages: bool = declare_setting(True, "warn", static=True)
    """Standardize the advantages of each rollout."""
    center_values: bool = declare_setting(False, static=True, added=(2, False))
    """Add the running mean of the value to the critic's output, which then fits the residual."""
    scale_actions: bool = declare_setting(True, static=True, added=(0, False))
    """Initialize a continuous action's Gaussian from its bounds, instead of at 0 ± 1."""
    condition_heads: bool = declare_setting(True, static=True, added=(0, False))
    """Condition dependent heads on earlier choices, and include these in the entropy bonus."""
    per_unit_ratio: bool = declare_setting(True, "warn", static=True, added=(0, False))
    """Clip the probability ratio of each unit separately, instead of their product."""
    clip_apart: bool = declare_setting(True, "warn", static=True, added=(0, False))
    """Apply max_grad_norm to the actor and the critic separately, if they share no parameters."""
    average_params: bool = declare_setting(True, "warn", static=True)
    """With a schedule-free optimizer, give the policy the averaged (evaluation) parameters."""
    prefetch_resets: bool = declare_setting(True, "warn", static=True, added=(1, False))
    """Precompute expensive resets. They then use other keys, with the same distribution."""
    pool_size: int = declare_setting(8, static=True)
    """With the opponent "past", the number of policy snapshots to keep."""
    validate: bool = declare_setting(False, "warn", static=True)
    """In a run directory, evaluate held-out episodes periodically and keep the best checkpoint."""
    precision: Precision = declare_setting("float32", "warn", static=True)
    """The dtype of the network's computation. Parameters and distributions stay in float32."""

    learning_rate: float = declare_setting(3e-4, "warn")
    """The initial step size of the optimizer. From Python, it may be an optax schedule."""
    learning_rate_decay: float = declare_setting(0.0, "warn", _FRACTION)
    """The fraction by which learning_rate decreases, linearly, over the run."""
    gamma: float = declare_setting(0.99, "after_failure", _FRACTION)
    """The discount factor of the return and of the shaping reward."""
    gae_lambda: float = declare_setting(0.95, "warn", _FRACTION)
    """The λ of GAE: 0 gives one-step TD errors, and 1 gives Monte Carlo returns."""
    clip_epsilon: float = declare_setting(0.2, "warn", _POSITIVE)
    """The probability ratio is clipped to 1 ± clip_epsilon."""
    value_clip: float | None = declare_setting(None, "warn", _POSITIVE)
    """If set, the value loss clips the change of each value within one update to ± value_clip."""
    target_kl: float | None = declare_setting(None, "warn", _POSITIVE, added=(1, None))
    """If set, an update skips its remaining gradient steps once approx_kl exceeds this."""
    kl_limit: float | None = declare_setting(None, "reject", _POSITIVE, added=(2, None))
    """If set, the learning rate shrinks while approx_kl exceeds this. It decays like that rate."""
    value_weight: float = declare_setting(0.5, "warn")
    """The weight of the value loss."""
    entropy_weight: float = declare_setting(0.01, "warn")
    """The initial weight of the entropy bonus."""
    entropy_decay: float = declare_setting(0.0, "warn", _FRACTION)
    """The fraction by which entropy_weight decreases, linearly, over the run."""
    entropy_floor: float | None = declare_setting(None, "reject", _FRACTION, added=(2, None))
    """If set, the entropy weight grows while the entropy is below this fraction of the first."""
    entropy_span: float = declare_setting(0.7, "warn", _POSITIVE, added=(2, 0.7))
    """The fraction of training after which entropy_floor has decayed to 0."""
    max_grad_norm: float = declare_setting(0.5, "warn", _POSITIVE)
    """Gradients are clipped to this global norm."""
    shaping_scale: float = declare_setting(1.0, "after_failure")
    """The initial multiplier of the potential."""
    shaping_decay: float = declare_setting(0.0, "after_failure", _FRACTION)
    """The fraction by which shaping_scale decreases, linearly, over the run."""
    shaping_span: float | None = declare_setting(0.4, "warn", _POSITIVE, added=(0, None))
    """The fraction of training after which shaping has decayed to 0. With None it never does."""
    pool_span: float = declare_setting(0.5, "warn", _FRACTION)
    """The fraction of training that the snapshots of the opponent "past" cover."""
    penalty: float = declare_setting(0.0, "after_failure")
    """With masking "none", the penalty for each illegal action. Reported returns exclude it."""
    legality_weight: float = declare_setting(1.0, "warn")
    """With masking "off-policy", the weight of the loss on the probability of illegal actions."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(Settings):
            name, value = field.name, getattr(self, field.name)
            if field.type is int:
                object.__setattr__(self, name, require_integer(name, value, 1, math.inf))
            elif field.type is bool:
                self._check_field(name, isinstance(value, bool), "true or false")
            elif get_origin(field.type) is Literal:
                options = get_args(field.type)
                self._check_field(name, value in options, f"one of {', '.join(options)}")
            elif name == "learning_rate" and callable(value):  # a pytree can pass through jit
                object.__setattr__(self, name, make_pytree_function(value))
            elif isinstance(value, Real):  # a traced or batched leaf has no single value to check
                is_valid, expected = field.metadata["constraint"]
                self._check_field(name, is_valid(value), expected)
            else:
                is_array = not (isinstance(value, str | list) or callable(value))
                self._check_field(name, is_array, "a number")
        if self.batch_size % self.num_minibatches:
            raise ValueError(
                f"num_minibatches ({self.num_minibatches}) must divide "
                f"num_envs * rollout_length ({self.batch_size})"
            )
        self._check_field("total_steps", self.num_updates <= MAX_UPDATES, "below 2^31 batches")

    def _check_field(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    def get_numeric_fields(self) -> dict[str, Array]:
        """Return the float fields that are set, as float32 scalars. Raise if one is batched."""
        scalars = {}
        for field in dataclasses.fields(Settings):
            name, value = field.name, getattr(self, field.name)
            is_number = field.type is float or (field.type == float | None and value is not None)
            if is_number and not callable(value):
                is_scalar = value is not None and jnp.ndim(value) == 0
                self._check_field(name, is_scalar, "one number (use jax.vmap to sweep it)")
                scalars[name] = jnp.asarray(value, jnp.float32)
        return scalars

    @property
    def batch_size(self) -> int:
        """The number of environment steps in one update."""
        return self.num_envs * self.rollout_length

    @property
    def steps_per_update(self) -> int:
        """The number of gradient steps in one update."""
        return self.num_epochs * self.num_minibatches

    @property
    def num_updates(self) -> int:
        """The number of updates in the run."""
        return -(-self.total_steps // self.batch_size)
