"""A trained network, with its action space, observation encoding and normalizers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.errors import ScopeParamShapeError
from jax import Array
from jax.typing import ArrayLike

from rlx.backend import CompressedInputs, get_layer_backend
from rlx.env import Env, Potential, static
from rlx.episodes import EnvState
from rlx.networks import MLP, flatten
from rlx.networks.conditioning import FEATURES_COLLECTION, Correction, Features, get_features
from rlx.networks.protocol import Network, get_network_name, get_network_properties, is_recurrent
from rlx.player_axis import select_player
from rlx.policy.encoding import Encoding
from rlx.policy.normalization import ObsMoments, normalize_obs
from rlx.spaces import Space
from rlx.spaces.base import Logits
from rlx.spaces.decision import Choices
from rlx.trees import Tree, select_rows
from rlx.types import Action, Mask, Memory, MeshAxes, Observation, Params, PyTree, State

CORRECTIONS_KEY = "earlier_choices"
"""The key of the autoregressive corrections in `Policy.params`."""

_ERROR_MESSAGES = {  # by the error code of `Policy._step`
    1: "dead end: mask allows no action, or contains values other than 0 and 1",
    2: "obs or memory contains NaN, infinity or an unknown category",
}


def get_policy_space(env: Env, network: Network, scale_actions: bool) -> Space:
    """Return the action space of `env`, parametrized for a policy with `network`."""
    combined = get_network_properties(network).scores_combinations
    return env.action_space.with_parametrization(scaled=scale_actions, combined=combined)


class Outputs(NamedTuple):
    """The outputs of a network for a batch [...], which is [T, B] in a loss.

    Attributes:
        logits: The logits before masking and before conditioning on earlier choices,
            [..., space.num_logits].
        value: The output of the critic, in units of the normalized, shaped reward, [...].
        features: The features that the network exposed with `offer`, if later heads use them.
        extras: The further arrays that the network returned, by name, with leading axes [...].
    """

    logits: Array
    value: Array
    features: Features | None
    extras: dict[str, Array]


class Policy(struct.PyTreeNode, kw_only=True):
    """The result of `PPO.policy`. It is a pytree, so it passes through `jax.jit` and `jax.vmap`.

    Its methods take one observation, or a batch with any leading axes, written [...] below. An
    observation is `ts.obs`, or the observation of the environment that an adapter wraps.
    """

    network: Network = static()
    space: Space = static()
    precision: str = static()
    scale_actions: bool = static()
    encoding: Encoding = static()
    critic_encoding: Encoding | None = static(None)
    params: Params
    obs_moments: ObsMoments
    critic_moments: ObsMoments = None
    value_offset: Array | None = None
    reward_scale: Array
    potential: Potential | None = None
    shaping_scale: Array | float = 1.0
    gamma: Array | float = 1.0

    def act(self, key: Array, obs: Observation, mask: Mask) -> Action:
        """Sample a legal action.

        Args:
            key: A PRNG key.
            obs: The observation, [...].
            mask: The legal actions, [...].

        Returns:
            The action, [..., *space.shape].
        """
        return self.step(key, obs, mask)[0]

    def greedy(self, obs: Observation, mask: Mask) -> Action:
        """Select the most probable legal choice of each head, in order.

        Args:
            obs: The observation, [...].
            mask: The legal actions, [...].

        Returns:
            The action, [..., *space.shape].
        """
        return self.step(None, obs, mask, greedy=True)[0]

    def step(
        self,
        key: Array | None,
        obs: Observation,
        mask: Mask,
        memory: Memory = None,
        *,
        greedy: bool = False,
    ) -> tuple[Action, Memory]:
        """Select an action, and advance the recurrent state.

        Args:
            key: A PRNG key. It may be None if `greedy` is set.
            obs: The observation, [...].
            mask: The legal actions, [...].
            memory: The recurrent state, [...]. Each episode starts from `initial_memory()`.
            greedy: Whether to select the most probable choices instead of sampling.

        Returns:
            The action, [..., *space.shape], and the next recurrent state or None.

        Raises:
            ValueError: If `mask` allows no action, or `obs` or `memory` is not finite. Under
                `jax.jit` it cannot raise, and returns the invalid action `space.no_action`.
        """
        if key is None and not greedy:
            raise ValueError("key is required for sampling: pass a PRNG key, or greedy=True")
        mask = jax.tree.map(_convert_list, mask, is_leaf=_is_scalar_list)
        arrays = self.encoding.extract_arrays(obs)
        action, memory, error_code = self._step(None if greedy else key, arrays, mask, memory)
        if not isinstance(error_code, jax.core.Tracer) and error_code:
            raise ValueError(_ERROR_MESSAGES[int(error_code)])
        return action, memory

    def logits(self, obs: Observation, memory: Memory = None) -> Array:
        """Return the logits of all heads, before masking.

        Args:
            obs: The observation, [...].
            memory: The recurrent state, [...], if the network is recurrent.

        Returns:
            The logits, float32 [..., space.num_logits].

        Raises:
            ValueError: If later heads are conditioned on earlier choices.
        """
        if CORRECTIONS_KEY in self.params:
            raise ValueError(
                "logits is undefined for this policy: with condition_heads=True, the logits of "
                "later heads depend on earlier choices"
            )
        return self.forward(obs, memory)[0].logits

    def value(
        self,
        obs: Observation,
        state: State = None,
        memory: Memory = None,
        seat: ArrayLike | None = None,
        critic_obs: Observation = None,
    ) -> Array:
        """Return the expected discounted return, in the units of the task's reward.

        Args:
            obs: The observation, [...].
            state: The environment state, [...]. It is required after training with a potential,
                because the critic then learns V − Φ.
            memory: The recurrent state, [...], if the network is recurrent.
            seat: The index of the player who observes `obs`, [...]. It is required if the
                potential has one value per player.
            critic_obs: `ts.critic_obs`, [...]. It is required if the policy was trained with it.

        Returns:
            The value, float32 [...].
        """
        if self.critic_encoding and critic_obs is None:
            raise ValueError("critic_obs is required: the critic was trained with ts.critic_obs")
        value = self.forward(obs, memory, critic_obs)[0].value * self.reward_scale
        if self.potential is None:
            return value
        if state is None:
            raise ValueError("state is required: the policy was trained with a potential")
        terms = _vmap_leading_axes(self.potential, value.ndim)(state)
        potential = jnp.asarray(sum(jax.tree.leaves(terms)))
        if potential.ndim > value.ndim:
            if seat is None:
                raise ValueError(
                    f"seat is required: the potential has shape {potential.shape}, "
                    "with one value per player"
                )
            potential = select_player(potential, jnp.broadcast_to(jnp.asarray(seat), value.shape))
        return value + self.shaping_scale * potential

    def initial_memory(self, batch_shape: tuple[int, ...] = ()) -> Memory:
        """Return the recurrent state at the start of an episode.

        Args:
            batch_shape: The leading axes of the result.

        Returns:
            A pytree of arrays [*batch_shape, ...], or None if the network is not recurrent.
        """
        make_memory = get_network_properties(self.network).initial_memory
        memory = make_memory() if make_memory else None
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch_shape, *x.shape)), memory)

    def forward(
        self, obs: Observation, memory: Memory = None, critic_obs: Observation = None
    ) -> tuple[Outputs, Memory]:
        """Apply the network to one time step.

        Args:
            obs: The observation, [...].
            memory: The recurrent state, [...], if the network is recurrent.
            critic_obs: `ts.critic_obs`, [...]. If it is omitted, the critic receives zeros, which
                changes neither the logits nor the recurrent state.

        Returns:
            The outputs, [...], and the next recurrent state.
        """
        critic_arrays = None
        if self.critic_encoding and critic_obs is not None:
            critic_arrays = self.critic_encoding.extract_arrays(critic_obs)
        return self._run_forward_pass(self.encoding.extract_arrays(obs), memory, critic_arrays)

    def unroll(
        self, obs: Observation, memory: Memory, first: Array, critic_obs: Observation = None
    ) -> tuple[Outputs, Memory]:
        """Apply the network to sequences.

        Args:
            obs: `ts.obs`, [T, B, ...].
            memory: The recurrent state before the first step, [B, ...], or None.
            first: The episode-start flags, bool [T, B].
            critic_obs: `ts.critic_obs`, [T, B, ...]. If it is omitted, the critic receives zeros.

        Returns:
            The outputs, [T, B, ...], and the recurrent state after the last step.
        """

        def restore_time_axis(tree: Tree) -> Tree:
            return jax.tree.map(lambda x: x.reshape(*first.shape, *x.shape[1:]), tree)

        obs, keywords = self._preprocess_obs(obs, self.obs_moments, self.network), {}
        if self.critic_encoding:
            if critic_obs is None:
                critic_obs = self.critic_encoding.make_zeros(first.shape)
            keywords["critic_obs"] = self._preprocess_obs(critic_obs, self.critic_moments)
        inputs: tuple[PyTree, ...] = obs, self.space
        if recurrent := is_recurrent(self.network):
            inputs = restore_time_axis(obs), self.space, memory, first
            keywords = restore_time_axis(keywords)
        variables = {"params": _cast_floats(self.params, self.precision)}
        results, state = self.network.apply(
            variables, *inputs, mutable=FEATURES_COLLECTION, **keywords
        )
        logits, value, next_memory, extras = self._unpack_results(results, first.shape)
        value = value.reshape(first.shape).astype(jnp.float32)
        others = get_features(state) if CORRECTIONS_KEY in self.params else None, extras
        return Outputs(
            logits.reshape(*first.shape, self.space.num_logits).astype(jnp.float32),
            value if self.value_offset is None else value + self.value_offset,
            *(others if recurrent else restore_time_axis(others)),
        ), next_memory if recurrent else memory

    def get_head_logits(self, outputs: Outputs) -> Logits:
        """Return the logits of `outputs`, with later heads conditioned on earlier choices."""
        if outputs.features is None:
            return outputs.logits
        head_logits = self.space.split_logits(outputs.logits)
        corrections = _cast_floats(self.params[CORRECTIONS_KEY], self.precision)

        def compute_next_logits(earlier: Choices) -> Array:
            if (params := corrections.get(f"head{len(earlier)}")) is None:
                return head_logits[len(earlier)]
            inputs = outputs.features, self.space.heads, earlier
            correction = Correction().apply({"params": params}, *inputs)
            return head_logits[len(earlier)] + jnp.asarray(correction, jnp.float32)

        return compute_next_logits

    def select_action(
        self, key: Array, current: EnvState, memory: Memory, greedy: bool, use_mask: bool
    ) -> tuple[Action, Memory]:
        """Return the action in the unbatched state `current`, and the next recurrent state."""
        outputs, memory = self.forward(current.obs, memory)
        noise = None if greedy else self.space.sample_noise(key)
        logits = self.get_head_logits(outputs)
        decision = self.space.choose_action(logits, current.mask, noise, use_mask)
        return self.space.to_action(decision.choices), memory

    def bind_env(self, env: Env, obs: Observation) -> "Policy":
        """Return this policy for `env`, which may differ in size. `obs` is an example from it."""
        space = get_policy_space(env, self.network, self.scale_actions)
        return self.replace(space=space, encoding=Encoding.from_obs(obs, env.obs_categories))

    def check_compatible(self, target: "Policy") -> None:
        """Raise ValueError unless the parameters and normalizers can replace those of `target`."""
        for field in ("params", "obs_moments", "critic_moments"):
            actual, expected = (
                {jax.tree_util.keystr(path): x.shape for path, x in jax.tree.leaves_with_path(tree)}
                for tree in (getattr(self, field), getattr(target, field))
            )
            for name in sorted(actual.keys() | expected.keys()):
                if actual.get(name) != expected.get(name):
                    raise ValueError(
                        f"the policy does not fit this trainer: its {field}{name} has shape "
                        f"{actual.get(name)}, not {expected.get(name)}. Both need the same "
                        "network, normalize_obs and critic_obs shapes. Another problem size needs "
                        "a size-independent network"
                    )
        if (self.network, self.scale_actions) != (target.network, target.scale_actions):
            raise ValueError("the trainer's network and scale_actions must equal the policy's")

    def compress_obs(self, obs: Observation, axis: MeshAxes = ()) -> Observation:
        """Return `obs` [T, B, ...], as `CompressedInputs` if `unroll` is faster on those.

        Only `MLP` without `critic_obs` accepts them. For `axis`, see `Backend.compress_inputs`.
        """
        is_supported = type(self.network) is MLP and self.network.hidden
        if not is_supported or self.precision != "float32" or self.critic_encoding:
            return obs
        inputs = flatten(self._preprocess_obs(obs, self.obs_moments))
        inputs = inputs.reshape(*jax.tree.leaves(obs)[0].shape[:2], -1)
        return get_layer_backend().compress_inputs(inputs, axis) or obs

    def _preprocess_obs(
        self, obs: Observation, moments: ObsMoments, network: Network | None = None
    ) -> Observation:
        """Return `obs` [T, B, ...] as normalized network inputs [T B, ...]."""
        obs = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), obs)
        if isinstance(obs, CompressedInputs):  # already normalized
            return obs
        return _cast_floats(normalize_obs(network, moments, obs), self.precision)

    def _unpack_results(
        self, results: PyTree, batch_shape: tuple[int, ...]
    ) -> tuple[Array, Array, Memory, dict[str, Array]]:
        """Validate the network's `results`. Return the logits, value, memory and extras."""
        name, size = get_network_name(self.network), int(np.prod(batch_shape))
        recurrent = is_recurrent(self.network)
        logits, value, *others = results
        memory = others.pop(0) if recurrent and others else None
        if logits.shape[-1] != self.space.num_logits or value.size != size:
            raise ValueError(
                f"{name} must return {self.space.num_logits} logits and one value for each of "
                f"{size} observations, but returned shapes {logits.shape} and {value.shape}"
            )
        extras, leading = others[-1] if others else {}, batch_shape if recurrent else (size,)
        is_batched = all(jnp.shape(x)[: len(leading)] == leading for x in jax.tree.leaves(extras))
        if len(others) > 1 or not isinstance(extras, Mapping) or not is_batched:
            raise ValueError(
                f"the extra outputs of {name} must be one dict of arrays with leading axes "
                f"{leading}, but have shapes {jax.tree.map(jnp.shape, others)}"
            )
        return logits, value, memory, _cast_floats(dict(extras), "float32")

    @jax.jit
    def _run_forward_pass(
        self, arrays: list[Array], memory: Memory, critic_arrays: list[Array] | None
    ) -> tuple[Outputs, Memory]:
        if memory is None and is_recurrent(self.network):
            raise ValueError("memory is required for a recurrent policy: see initial_memory")
        (obs, valid), critic_obs = self.encoding.encode_arrays(arrays), None
        if self.critic_encoding and critic_arrays:
            critic_obs, _ = self.critic_encoding.encode_arrays(critic_arrays, valid.shape)
        *inputs, memory = jax.tree.map(
            lambda x: jax.lax.collapse(x[None], 0, valid.ndim + 1), (obs, critic_obs, memory)
        )
        obs, critic_obs = jax.tree.map(lambda x: x[None], inputs)
        try:
            outputs, memory = self.unroll(obs, memory, jnp.zeros((1, valid.size), bool), critic_obs)
        except ScopeParamShapeError as error:
            shapes = jax.tree.map(
                lambda x: x.shape[2:], (obs, critic_obs) if critic_arrays else obs
            )
            raise ValueError(
                f"the network does not fit an observation of {shapes}: its parameters were "
                "created for other shapes"
            ) from error
        results = jax.tree.map(lambda x: x[0], outputs), memory
        return jax.tree.map(lambda x: x.reshape((*valid.shape, *x.shape[1:])), results)

    @jax.jit
    def _step(
        self, key: Array | None, arrays: list[Array], mask: Mask, memory: Memory
    ) -> tuple[Action, Memory, Array]:
        outputs, memory = self._run_forward_pass(arrays, memory, None)
        valid = self.encoding.encode_arrays(arrays)[1]
        for leaf in jax.tree.leaves(memory):
            valid &= jnp.isfinite(leaf).all(tuple(range(valid.ndim, leaf.ndim)))

        def select_unbatched(
            outputs: Outputs, mask: Mask, noise: Array | None, valid: Array
        ) -> tuple[Action, Array]:
            decision = self.space.choose_action(self.get_head_logits(outputs), mask, noise)
            error_code = jnp.where(valid, decision.dead_end, 2)
            action = self.space.to_action(decision.choices)
            return select_rows(error_code > 0, self.space.no_action, action), error_code

        noise = None if key is None else self.space.sample_noise(key, valid.shape)
        select_batched = _vmap_leading_axes(select_unbatched, valid.ndim)
        action, error_code = select_batched(outputs, mask, noise, valid)
        return action, memory, error_code.max(initial=0)


def _cast_floats(tree: Tree, dtype: str) -> Tree:
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )


def _is_scalar_list(x: object) -> bool:
    return isinstance(x, list) and all(map(np.isscalar, x))


def _convert_list(x: object) -> object:
    return np.asarray(x) if isinstance(x, list) else x


def _vmap_leading_axes(function: Callable[..., PyTree], axis_count: int) -> Callable[..., PyTree]:
    for _ in range(axis_count):
        function = jax.vmap(function)
    return function
