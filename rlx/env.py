"""The interface between an environment and the code that steps it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array

from rlx.defaults import get_default_preset
from rlx.gif import subsample_frames, write_gif
from rlx.spaces import Space
from rlx.types import Action, Mask, Observation, PyTree, State

Potential = Callable[[State], Array | Mapping[str, Array]]
"""A function from an environment's state to a scalar, or to named scalars that are summed.

In a game with one reward per player, each of these has shape [num_players].
"""


def static(default: object = MISSING) -> Any:
    """Declare a field that sets a shape or a branch. Other fields are leaves, and can be swept.

    Args:
        default: The field's default value, which must be hashable.
    """
    return struct.field(pytree_node=False, default=default)


def add_class_field(cls: type) -> None:
    """Add the static field `_class` to the dataclass `cls`, before it is registered as a pytree.

    JAX treats dataclasses with the same fields as equal, so `jax.jit` could run another's program.
    """
    cls.__annotations__ = inspect.get_annotations(cls) | {"_class": type}
    cls._class = struct.field(False, default=cls, kw_only=True, repr=False)  # type: ignore[attr-defined]


class Categories(NamedTuple):
    """Categorical integers [*shape]. Entry i takes `sizes[i]` values, starting at `start[i]`."""

    sizes: tuple[int, ...]
    start: tuple[int, ...]
    shape: tuple[int, ...]

    def one_hot(self, value: Array) -> Array:
        """Encode `value` [..., *shape] as concatenated one-hot vectors, bool [..., sum(sizes)].

        >>> Categories((2, 3), (0, -1), (2,)).one_hot(np.array([1, -1])).tolist()
        [False, True, True, False, False]
        """
        flat = value.reshape(*value.shape[: value.ndim - len(self.shape)], len(self.sizes))
        offsets = np.concatenate([np.arange(size) for size in self.sizes])
        entry_indices = np.arange(len(self.sizes)).repeat(self.sizes)
        return flat[..., entry_indices] == offsets + np.asarray(self.start)[entry_indices]


class TimeStep(struct.PyTreeNode):
    """The output of a reset or a step. No field has a batch axis.

    Attributes:
        obs: The observation, any pytree of arrays.
        mask: The legal actions in the new state, in the action space's form. True means legal.
        reward: The task's reward. In a game it is [num_players]. With two zero-sum players it may
            be a scalar, for the player who acted.
        terminated: Whether the episode reached a terminal state, which has no future reward.
        truncated: Whether a time limit ended the episode. `terminated` takes precedence.
        info: Further arrays by name. `info["illegal"]` is true if the rules rejected the action.
        player: In a game, the index of the next player to act. Player 0 acts first.
        duration: The duration of the action. The step is discounted by `gamma ** duration`.
        critic_obs: A pytree of arrays that only the critic reads, in addition to `obs`. Acting
            and exported policies do not take it. If it is set, every reset and step must set it.
        infeasible: Whether the step violated a hard constraint, which terminates the episode.
            The trainer chooses the penalty. None means that there are no hard constraints.
    """

    obs: Observation
    mask: Mask
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    info: dict[str, PyTree] = struct.field(default_factory=dict)
    player: Any = 0
    duration: Any = 1.0
    critic_obs: Observation = None
    infeasible: Any = None

    @property
    def done(self) -> Array:
        """Whether the episode is terminated, truncated or infeasible: a boolean scalar."""
        is_done = self.terminated | self.truncated
        return is_done if self.infeasible is None else is_done | self.infeasible


class Env(struct.PyTreeNode):
    """An environment: a frozen dataclass and pytree whose methods are pure functions.

    A subclass defines `action_space`, `reset` and `step`; the other members are optional. It
    handles one episode, without a batch axis, and never resets itself.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        add_class_field(cls)
        super().__init_subclass__(**options)

    @property
    def action_space(self) -> Space:
        """The action space, from `rlx.spaces`."""
        raise NotImplementedError(f"{type(self).__name__} must define action_space")

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        """Start an episode.

        Args:
            key: A PRNG key.

        Returns:
            The initial state, which is any pytree of arrays, and the first time step.
        """
        raise NotImplementedError(f"{type(self).__name__} must define reset(key)")

    def step(self, key: Array, state: State, action: Action) -> tuple[State, TimeStep]:
        """Apply one action.

        Args:
            key: A PRNG key.
            state: The state from `reset` or from the previous step.
            action: An element of `action_space`.

        Returns:
            The next state and its time step, also if the episode has ended.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(key, state, action)")

    def restart(self, key: Array, state: State) -> tuple[State, TimeStep]:
        """Start the episode after the final `state`. The caller may discard the result."""
        return self.reset(key)

    @property
    def num_players(self) -> int:
        """The number of players. With more than one, a single policy controls them all."""
        return 1

    @property
    def hidden_information(self) -> bool | None:
        """Whether the current player observes only part of the state, or None if unknown."""
        return None

    @property
    def is_cooperative(self) -> bool | None:
        """Whether the players are scored by their mean return. None infers it from episodes."""
        return None

    @property
    def on_host(self) -> bool:
        """Whether episodes are stored in Python objects, which cannot be saved or vmapped."""
        return False

    @property
    def mask_source(self) -> str | None:
        """The origin of the mask, for messages, or None if there is no mask."""
        if self.action_space.is_maskable:
            return "ts.mask"
        mask = jax.eval_shape(lambda: self.reset(jax.random.key(0))[1].mask)
        has_bounds = any(x.size and x.dtype != bool for x in jax.tree.leaves(mask))
        return "ts.mask" if has_bounds else None

    @property
    def obs_categories(self) -> Mapping[str, Categories]:
        """The leaves of `ts.obs` that one-hot encode a wrapped environment's integers, by name."""
        return {}

    @property
    def native_inputs(self) -> tuple[Observation, Mask] | None:
        """The shapes of a wrapped environment's observation and mask, which exports take."""
        return None

    @property
    def potentials(self) -> Mapping[str, Potential]:
        """Potentials by name. In a game, a scalar is the potential of the current player."""
        return {}

    @property
    def named_players(self) -> Mapping[str, Callable[..., Action]]:
        """Heuristic policies by name: functions `(key, obs, mask)` that may also take `state`."""
        return {}

    @property
    def preset(self) -> dict[str, Any]:
        """The recommended keyword arguments of `rlx.PPO`."""
        return get_default_preset(self.on_host, self.num_players > 1 and not self.is_cooperative)

    @property
    def accelerator_preset(self) -> dict[str, Any]:
        """Entries that replace those of `preset` on a GPU or TPU. If empty, `preset` is scaled."""
        return {}

    @property
    def counters(self) -> tuple[str, ...]:
        """The scalar entries of `ts.info` to sum over each episode and report."""
        return ()

    def violations(self, ts: TimeStep, illegal: Array) -> Array:
        """Return the number of penalties for the step to `ts`. `illegal` comes from the mask."""
        return illegal

    def pad_instance(self) -> "Env":
        """Return this environment with its sizes rounded up, so that instances share programs.

        The result must accept the same actions, and give the same rewards and result files.
        """
        return self

    def render(self, state: State, ts: TimeStep) -> np.ndarray:
        """Return an image of `state` and its legal actions, uint8 [height, width, 3]."""
        raise NotImplementedError(f"{type(self).__name__} has no render(state, ts)")

    def write_replay(self, play: "PlayEpisode", stem: Path, fps: float) -> list[Path]:
        """Write the episode `play(self)` to files with the path prefix `stem`, and return them."""
        history, paths = play(self), []
        if type(self).render is not Env.render:
            frames = (self.render(*step) for step in subsample_frames(history))
            paths.append(write_gif(frames, stem, fps))
        return paths + self.write_result(history[-1][0], stem)

    def write_result(self, state: State, stem: Path) -> list[Path]:
        """Write the final `state` to files with the path prefix `stem`, and return their paths."""
        return []


PlayEpisode = Callable[[Env], list[tuple[State, TimeStep]]]
"""Runs one episode in an environment, and returns each state with its time step."""
