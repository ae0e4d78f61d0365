"""A Python environment as an `rlx.Env`, whose batched step is one host callback."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlx.adapters.env_factory import DeferredCall
from rlx.adapters.host import callback, masks, pool, profiler, recording, stepping, thread
from rlx.adapters.host.codec import INFEASIBLE_KEY
from rlx.adapters.host.workers import batches, forkserver
from rlx.adapters.presets import get_preset
from rlx.env import Categories, Env, PlayEpisode, Potential, TimeStep, static
from rlx.spaces import Space
from rlx.trees import Tree, select_rows
from rlx.types import Action, Mask, Observation

_HANDLE = jax.ShapeDtypeStruct((stepping.HANDLE_SIZE,), jnp.int32)


class HostState(NamedTuple):
    """The state of a Python environment in compiled code. The field names are checkpoint keys.

    Attributes:
        obs: The observation, from which a potential can be computed.
        potential: The result of the environment's `shaping_potential()`, if it has that method.
        player: The index of the player whose observation `obs` is.
        ticket: The handle of the environment instance, as defined in `stepping`.
        live: Whether the episode can continue. If it is false, `step` does not call the instance.
        next_start: After the episode has ended, the initial frame of the next episode.
        critic_obs: The environment's `info["critic_obs"]`, or None if it has none.
    """

    obs: Observation
    potential: jax.Array
    player: jax.Array
    ticket: jax.Array
    live: jax.Array
    next_start: list[jax.Array]
    critic_obs: Observation = None


def _get_potential(state: HostState) -> jax.Array:
    return state.potential


def _draw_seed(key: jax.Array) -> jax.Array:
    return jax.random.bits(key, (1,), jnp.uint32).view(jnp.int32)


class HostEnv(Env):
    """An environment written in Python. It implements `rlx.host_protocol.HostResources`.

    Attributes:
        spec: The factory and the codec of its instances.
        reserved_handle: The instance that runs every episode after `reserve`. If it is None, each
            reset opens a new instance.
    """

    spec: pool.EnvSpec = static()
    reserved_handle: jax.Array | None = None

    @classmethod
    def from_factory(cls, factory: DeferredCall, mask_from: masks.MaskFrom) -> "HostEnv":
        """Return the environment whose instances `factory` builds.

        It opens a temporary instance, so that errors are raised here and not in compiled code.
        """
        if not (mask_from is None or mask_from is False or isinstance(mask_from, str)):
            raise ValueError(f"mask_from must be the name of the mask or False, not {mask_from!r}")
        return cls(thread.call_on_thread(pool.infer_spec, factory, mask_from))

    @property
    def action_space(self) -> Space:
        return self.spec.codec.space

    @property
    def num_players(self) -> int:
        return self.spec.codec.properties.player_count

    @property
    def hidden_information(self) -> bool | None:
        return self.spec.codec.properties.hidden_information

    @property
    def is_cooperative(self) -> bool | None:
        return self.spec.codec.properties.is_cooperative

    @property
    def on_host(self) -> bool:
        return True

    @property
    def mask_source(self) -> str | None:
        return str(source) if (source := self.spec.codec.mask_source) else None

    @property
    def obs_categories(self) -> Mapping[str, Categories]:
        return self.spec.codec.categories

    @property
    def native_inputs(self) -> tuple[Observation, Mask]:
        return self.spec.codec.native_inputs

    @property
    def potentials(self) -> Mapping[str, Potential]:
        return {"own": _get_potential} if self.spec.codec.has_potential else {}

    @property
    def preset(self) -> dict[str, Any]:
        return get_preset(*self.spec.codec.properties.preset_key)

    @property
    def counters(self) -> tuple[str, ...]:
        return self.spec.codec.counters

    def reserve(self, key: jax.Array) -> "HostEnv":
        """Return this environment on one instance, which each `reset` reseeds.

        The result runs one episode at a time, does not support `restart`, and must be closed.
        """
        (handle,) = self._call_host(stepping.reserve_batch, [_HANDLE], _draw_seed(key))
        return self.replace_workers(0).replace(reserved_handle=handle)

    def close(
        self, result: Tree, state: HostState | None = None, when: jax.typing.ArrayLike = True
    ) -> Tree:
        """Close the instances of the batched `state`, or the reserved instance, if `when` is true.

        The caller must use the returned `result`, because XLA removes a call with unused outputs.
        A closed training state can still be stepped: its episodes are truncated and restarted.
        """
        handles, live = (self.reserved_handle, 0) if state is None else (state.ticket, state.live)
        batch_ids = jnp.where(when, jnp.asarray(handles)[..., 0], stepping.INACTIVE)
        # This invalid id depends on `live`, which makes the call wait for the last step.
        request = jnp.append(batch_ids, stepping.INACTIVE - jnp.sum(live, dtype=jnp.int32))
        shape = jax.ShapeDtypeStruct((), bool)
        (is_closed,) = self._call_host(batches.close_batches, [shape], request)
        return jax.tree.map(lambda x: jnp.where(is_closed, x, jnp.zeros_like(x)), result)

    def reset(self, key: jax.Array) -> tuple[HostState, TimeStep]:
        seed, handle = _draw_seed(key), self.reserved_handle
        request = seed if handle is None else jnp.append(seed, handle)
        function = batches.reset_batch if self.spec.worker_count else stepping.reset_batch
        handle, *frame = self._call_host(function, [_HANDLE, *self._get_frame_shapes()], request)
        return self._decode_frame(handle, frame, frame)

    def restart(self, key: jax.Array, state: HostState) -> tuple[HostState, TimeStep]:
        if self.spec.worker_count:  # training is being traced, so start up during its compilation
            forkserver.start_server()
        return self._decode_frame(state.ticket, state.next_start, state.next_start)

    def step(self, key: jax.Array, state: HostState, action: Action) -> tuple[HostState, TimeStep]:
        # The request is one array, because each argument has a fixed transfer cost.
        handle = jnp.where(state.live, state.ticket, stepping.INACTIVE)
        request = jnp.concatenate([handle, self.spec.codec.actions.encode_action(action)])
        count, is_game = len(stepping.OUTCOMES), self.num_players > 1
        info_keys = self.spec.codec.info_keys
        size = count + (1 + 2 * self.num_players if is_game else len(info_keys))
        shape = jax.ShapeDtypeStruct((size,), jnp.float32)
        function = batches.step_batch if self.spec.worker_count else stepping.step_batch
        outcomes, *frames = self._call_host(function, [shape, *self._get_frame_shapes(2)], request)
        reward, (terminated, truncated, illegal, aborted) = outcomes[0], outcomes[1:count] > 0
        duration, info = 1.0 - aborted, {"illegal": illegal}
        info |= {key: outcomes[count + index] for index, key in enumerate(info_keys)}
        infeasible = info.pop(INFEASIBLE_KEY) != 0 if self.spec.codec.has_hard_constraints else None
        if is_game:
            reward, has_left = outcomes[count + 1 :].reshape(2, -1)
            duration, info["out"] = outcomes[count], has_left > 0
        handle = state.ticket.at[-1].set((state.ticket[-1] + 1) & (stepping.STEP_COUNT_MODULUS - 1))
        new, ts = self._decode_frame(handle, [x[0] for x in frames], [x[1] for x in frames])
        # An aborted episode is truncated in its previous state with duration 0: its advantage is 0.
        state = select_rows(aborted, state, new)._replace(
            ticket=handle,
            live=state.live & new.live & ~(terminated | truncated),
            next_start=new.next_start,
        )
        return state, TimeStep(
            state.obs,
            ts.mask,
            reward,
            terminated,
            truncated,
            info,
            state.player,
            duration,
            critic_obs=state.critic_obs,
            infeasible=infeasible,
        )

    def replace_workers(self, worker_count: int) -> "HostEnv":
        """Return this environment with its instances stepped in `worker_count` processes."""
        return self.replace(spec=dataclasses.replace(self.spec, worker_count=worker_count))

    def start_profiler(self) -> profiler.StepProfiler:
        """Return a profiler that detects whether worker processes would speed up training."""
        return profiler.StepProfiler(is_enabled=not self.spec.worker_count)

    def write_replay(self, play: PlayEpisode, stem: Path, fps: float) -> list[Path]:
        return recording.record_episode(
            lambda factory: play(self.from_factory(factory, self.spec.mask_from)),
            self.spec,
            stem,
            fps,
        )

    def _get_frame_shapes(self, *prefix: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(prefix + x, dtype) for x, dtype in self.spec.codec.layout]

    def _call_host(
        self, function: Callable[..., None], shapes: list[jax.ShapeDtypeStruct], request: jax.Array
    ) -> list[jax.Array]:
        # Each request depends on the previous result through its handle, which orders the calls.
        return callback.call_host(
            partial(thread.call_on_thread, function, self.spec), shapes, request
        )

    def _decode_frame(
        self, handle: jax.Array, frame: list[jax.Array], next_start: list[jax.Array]
    ) -> tuple[HostState, TimeStep]:
        ts, space = self.spec.codec.read_frame(frame), self.action_space
        # The trainer reports an empty action mask, so no illegal action may reach the instance.
        live = ~space.choose_action(jnp.zeros(space.num_logits), ts.mask, None).dead_end
        info = {"out": jnp.zeros(self.num_players, bool)} if self.num_players > 1 else {}
        state = HostState(
            ts.obs, frame[-1], jnp.int32(ts.player), handle, live, next_start, ts.critic_obs
        )
        return state, ts.replace(info={"illegal": False, **info})
