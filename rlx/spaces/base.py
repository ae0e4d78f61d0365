"""The base class of action spaces: it samples, validates and scores actions head by head."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from rlx.masking import Regime, check_binary
from rlx.spaces.decision import Choices, Decision, HeadStack
from rlx.spaces.heads import Categorical, Head
from rlx.types import Action, Mask

Logits = Array | Callable[[Choices], Array]
"""All logits, [..., num_logits], or a function from the earlier choices to the next head's."""


class Score(NamedTuple):
    """The log-probabilities and the entropy of decisions under a masking regime, [..., U] each."""

    old_log_prob: Array  # the denominator of PPO's ratio, if this policy sampled the decisions
    log_prob: Array  # the numerator of PPO's ratio
    entropy: Array


class Space(ABC):
    """An action space. A subclass defines its heads, their masks and the format of an action.

    A method takes one action, unless its docstring gives batch axes [...].
    """

    @property
    @abstractmethod
    def heads(self) -> tuple[Head, ...]:
        """The heads, in the order in which they choose."""

    @abstractmethod
    def head_mask(self, mask: Mask, earlier: Choices) -> Array:
        """Return the legal choices of the next head.

        Args:
            mask: The mask of the time step, after `parse_mask`.
            earlier: The choices of the preceding heads.

        Returns:
            True for each legal choice of head number `len(earlier)`, bool [*units, size].
            For a continuous head, an empty array or the lower and then the upper bounds.
        """

    @abstractmethod
    def to_action(self, choices: Choices) -> Action:
        """Convert the choice of each head to an action.

        Args:
            choices: One zero-based array per head, such as `Decision.choices`.

        Returns:
            The action in the format that `Env.step` takes.
        """

    @abstractmethod
    def to_choices(self, action: Action) -> Choices:
        """Convert `action` to the choice of each head. This is the inverse of `to_action`."""

    @property
    @abstractmethod
    def no_action(self) -> Action:
        """A value outside the space. A traced policy returns it in place of raising an error."""

    def parse_mask(self, mask: Mask) -> Mask:
        """Return `mask` in the format that `head_mask` takes."""
        return mask

    def get_mask_arrays(self, mask: Mask) -> list[Array]:
        """Return the arrays of `mask` [...] that must contain booleans, or only 0 and 1."""
        return []

    def with_parametrization(self, *, scaled: bool, combined: bool) -> "Space":
        """Return this space with the distribution that a policy samples from.

        Args:
            scaled: Whether a Gaussian is scaled to its bounds. Otherwise it starts at 0 ± 1.
            combined: Whether the network scores items. A `Joint` space then has one head with a
                logit per combination, and a short `MultiDiscrete` with repeating sizes has units.
        """
        return self

    def split_logits(self, logits: Array) -> list[Array]:
        """Split `logits` [..., num_logits] into one array [..., *units, size] per head."""
        return _split_last_axis(logits, [(*head.units, head.size) for head in self.heads])

    def join_logits(self, head_logits: Sequence[Array]) -> Array:
        """Concatenate `head_logits` to [..., num_logits]. This is the inverse of `split_logits`."""
        return jnp.concatenate(head_logits, -1)

    @property
    def is_maskable(self) -> bool:
        """Whether any head is discrete."""
        return self.mask_size > 0

    @property
    def mask_size(self) -> int:
        """The total number of choices of the discrete heads."""
        return sum(math.prod(x.units) * x.size for x in self.heads if isinstance(x, Categorical))

    @property
    def num_logits(self) -> int:
        """The number of logits that a network must return."""
        return sum(math.prod(head.units) * head.size for head in self.heads)

    @property
    def noise_size(self) -> int:
        """The number of uniform random numbers that `choose_action` takes."""
        return sum(math.prod(head.units) * head.noise_size for head in self.heads)

    def sample_noise(self, key: Array, batch_shape: tuple[int, ...] = ()) -> Array:
        """Return uniform random numbers for `choose_action`, [*batch_shape, noise_size]."""
        bits = jax.random.bits(key, (*batch_shape, self.noise_size), jnp.uint32)
        return convert_bits_to_uniform(bits)

    def choose_action(
        self, logits: Logits, mask: Mask, noise: Array | None, use_mask: bool = True
    ) -> Decision:
        """Sample an action with `noise`, or choose greedily if `noise` is None.

        With `use_mask=False` the choice ignores `mask`, but the decision still records it.
        """
        shapes = [(*head.units, head.noise_size) for head in self.heads]
        uniform = [None] * len(shapes) if noise is None else _split_last_axis(noise, shapes)
        get_logits = self._make_logits_function(logits)

        def choose_next_head(head: Head, legal: Array, earlier: Choices) -> Array:
            allowed = legal if use_mask else head.remove_mask(legal)
            return head.sample_choice(get_logits(earlier), allowed, uniform[len(earlier)])

        return self._build_decision(mask, choose_next_head)

    def sample(self, key: Array, mask: Mask) -> Decision:
        """Sample a legal action, with each head uniform over its legal choices.

        Args:
            key: A PRNG key.
            mask: The legal actions, without batch axes.

        Returns:
            The decision. `to_action(decision.choices)` is the action.
        """
        return self.choose_action(jnp.zeros(self.num_logits), mask, self.sample_noise(key))

    def judge(self, mask: Mask, action: Action) -> Decision:
        """Validate one action against its mask.

        Args:
            mask: The legal actions, without batch axes.
            action: The action.

        Returns:
            The decision. Its `illegal` is True if `mask` forbids `action`.
        """
        choices = self.to_choices(action)
        return self._build_decision(mask, lambda head, legal, earlier: choices[len(earlier)])

    def score_decision(self, logits: Logits, decision: Decision, joint: bool = True) -> list[Array]:
        """Return the log-probability and the entropy of `decision` [...] per unit, [..., U] each.

        With `joint`, the gradient of the entropy includes the effect of each choice on the entropy
        of later heads. Its expectation is then the gradient of the entropy of whole actions.
        """
        get_logits, choices = self._make_logits_function(logits), decision.choices
        head_logits = [get_logits(choices[:index]) for index in range(len(choices))]

        def score_stacks(stacks: list[HeadStack]) -> tuple[Array, Array]:
            scores = [
                s.head.score_choice(_stack_heads(head_logits, s.indices), s.legal, s.choice)
                for s in stacks
            ]
            log_prob, entropy = (jnp.concatenate(x, -1) for x in zip(*scores, strict=True))
            indices = [index for stack in stacks for index in stack.indices]
            depends = np.array([[a in self.heads[b].parents for a in indices] for b in indices])
            if joint and depends.any():
                later_entropy = jax.lax.stop_gradient(entropy[..., None] * depends).sum(-2)
                entropy += (log_prob - jax.lax.stop_gradient(log_prob)) * later_entropy
            return log_prob.sum(-1), entropy.sum(-1)

        return decision.map_units(score_stacks)

    def score_with_regime(
        self, regime: Regime, logits: Logits, decision: Decision, joint: bool = True
    ) -> Score:
        """Score `decision` [...] under the masking `regime`. For `joint`, see `score_decision`."""
        log_prob, entropy = self.score_decision(logits, decision, joint)
        if regime == "masked":
            return Score(log_prob, log_prob, entropy)
        # An inactive head made no choice, so it stays inactive unless sampling ignored the mask.
        unmasked = self.remove_masks(decision, include_inactive=regime == "none")
        unmasked_log_prob, unmasked_entropy = self.score_decision(logits, unmasked, joint=False)
        if regime == "off-policy":  # a bonus on the unmasked entropy would reward illegal actions
            return Score(log_prob, unmasked_log_prob, entropy)
        return Score(unmasked_log_prob, unmasked_log_prob, unmasked_entropy)

    def compute_probabilities(self, logits: Logits, decision: Decision) -> list[Array]:
        """Return `Head.compute_distribution` for each head of `decision`, [*units, size] each."""
        get_logits, choices = self._make_logits_function(logits), decision.choices
        legal = {
            index: stack.legal[..., row, :]
            for stack in decision.stacks
            for row, index in enumerate(stack.indices)
        }
        return [
            head.compute_distribution(get_logits(choices[:index]), legal[index][..., : head.size])
            for index, head in enumerate(self.heads)
        ]

    def remove_masks(self, decision: Decision, include_inactive: bool = False) -> Decision:
        """Return `decision` [...] with every choice legal in the active heads, or in all heads."""

        def remove_mask(stack: HeadStack) -> HeadStack:
            exists = np.arange(stack.legal.shape[-1]) < self._get_head_sizes(stack)[:, None]
            is_included = stack.head.is_active(stack.legal) | include_inactive
            legal = stack.head.remove_mask(stack.legal)
            return stack.replace(
                legal=jnp.where(exists & is_included[..., None], legal, stack.legal)
            )

        return decision._replace(stacks=tuple(map(remove_mask, decision.stacks)))

    def count_choices(self, decision: Decision) -> tuple[Array, Array]:
        """Count the legal choices and all choices of the active heads, float32 [...] each."""
        legal_count = total_count = jnp.zeros(())
        for stack in (x for x in decision.stacks if isinstance(x.head, Categorical)):
            count = stack.legal.sum(-1, dtype=jnp.float32)
            legal_count += stack.sum_heads(count)
            total_count += stack.sum_heads(jnp.where(count > 0, self._get_head_sizes(stack), 0))
        return legal_count, total_count

    def _make_logits_function(self, logits: Logits) -> Callable[[Choices], Array]:
        if callable(logits):
            return logits
        head_logits = self.split_logits(logits)
        return lambda earlier: head_logits[len(earlier)]

    def _get_head_sizes(self, stack: HeadStack) -> np.ndarray:
        return np.array([self.heads[index].size for index in stack.indices])

    def _build_decision(
        self, mask: Mask, choose_next_head: Callable[[Head, Array, Choices], Array]
    ) -> Decision:
        choices: Choices = ()
        numeric = [x for x in self.get_mask_arrays(mask) if jnp.result_type(x).kind != "b"]
        malformed = ~jnp.stack(list(map(check_binary, numeric))).all() if numeric else None
        mask, heads, head_masks = self.parse_mask(mask), [], []
        groups: dict[Hashable, tuple[int, ...]] = {}
        for index, head in enumerate(self.heads):
            head_masks.append(legal := self.head_mask(mask, choices))
            heads.append(head := head.specialize_for_mask(legal))
            groups[head.stack_key] = (*groups.get(head.stack_key, ()), index)
            choices += (choose_next_head(head, legal, choices),)

        def make_stack(indices: tuple[int, ...]) -> HeadStack:
            head = heads[indices[0]]
            choice = jnp.stack([choices[index] for index in indices], len(head.units))
            return HeadStack(choice, _stack_heads(head_masks, indices), head, indices)

        return Decision(tuple(map(make_stack, groups.values())), malformed)


def convert_bits_to_uniform(bits: Array) -> Array:
    """Convert the random uint32 `bits` to float32 in the open interval (0, 1)."""
    return ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


def convert_to_integers(name: str, values: npt.ArrayLike) -> tuple[int, ...]:
    """Return `values` as a flat tuple. Raise ValueError, with `name`, unless they are integers."""
    array = np.asarray(values)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all() or (array % 1).any():
        raise ValueError(f"{name} must contain only integers, not {values!r}")
    return tuple(map(int, array.ravel()))


def _split_last_axis(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    parts = jnp.split(flat, list(accumulate(map(math.prod, shapes)))[:-1], axis=-1)
    return [x.reshape(*flat.shape[:-1], *shape) for x, shape in zip(parts, shapes, strict=True)]


def _stack_heads(arrays: Sequence[Array], indices: Sequence[int]) -> Array:
    """Stack the `arrays` [..., size] at `indices` to [..., heads, max size], padded with zeros."""
    rows = [arrays[index] for index in indices]
    size = max(row.shape[-1] for row in rows)
    padded = [jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])]) for x in rows]
    return jnp.stack(padded, axis=-2)
