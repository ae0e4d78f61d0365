"""The environment checker, which finds errors before training starts."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np

from rlx.adapters import adapt
from rlx.adapters.host.callback import unwrap_callback_error
from rlx.checks.findings import Category, CheckError, Finding, Report, Severity, format_exception
from rlx.checks.mask_lag import find_mask_lag
from rlx.checks.network_hints import suggest_network
from rlx.checks.random_play import Frame, RandomPlay, reduce_per_episode
from rlx.checks.tracing import find_tracing_errors
from rlx.env import Env, Potential
from rlx.episodes import DEAD_END_HINT
from rlx.errors import make_name_error, require_integer

MAX_EPISODES = 10_000
MAX_POTENTIAL_RATIO = 100
"""The limit on a potential's magnitude, relative to an episode's sum of absolute rewards."""

_RUNTIME_ERRORS = jax.errors.JaxRuntimeError, ValueError  # either may report a failed callback


def check(
    env: Env,
    potential: Potential | str | None = None,
    *,
    seed: int = 0,
    episodes: int = 64,
    max_steps: int = 10_000,
) -> Report:
    """Trace `env`, play it with random legal actions, and report the problems that occur.

    Args:
        env: An environment of rlx or of any supported suite.
        potential: A function of the state, or a name in `env.potentials`. By default, all of
            `env.potentials` are checked.
        seed: The seed of the first episode. Episode `i` has the seed `seed + i`.
        episodes: The number of episodes, at most 10,000.
        max_steps: The episode length above which an episode is reported as endless.

    Returns:
        A `Report` with the warnings, and the return and length of each episode.

    Raises:
        CheckError: If there are errors. Its attribute `report` lists them.
    """
    episodes = require_integer("episodes", episodes, 1, MAX_EPISODES)
    seed = require_integer("seed", seed, 0, 2**31 - episodes)
    max_steps = require_integer("max_steps", max_steps, 1)
    env = env if isinstance(env, Env) else adapt(env)
    potentials = _select_potentials(env, potential)
    report = Report(tuple(find_tracing_errors(env, potentials, seed)))
    if not report.errors:
        seeds = np.arange(seed, seed + episodes, dtype=np.int32)
        with closing(RandomPlay(env, potentials)) as player:
            try:
                report = _check_episodes(player, seeds, max_steps)
            except _RUNTIME_ERRORS as error:
                report = Report((_locate_exception(error, player, seeds, max_steps),))
    if report.errors:
        raise CheckError(report)
    return replace(report, advice=suggest_network(env))


def _select_potentials(env: Env, potential: Potential | str | None) -> Mapping[str, Potential]:
    if potential is None:
        return env.potentials
    if not isinstance(potential, str):
        return {getattr(potential, "__name__", "potential"): potential}
    if potential not in env.potentials:
        raise make_name_error("potential", potential, env.potentials)
    return {potential: env.potentials[potential]}


def _run_frame_checks(env: Env, frame: Frame) -> Iterator[tuple[Category, np.ndarray, str]]:
    """Yield for each check its category, the episodes that fail it [episodes], and its message."""
    ts = frame.ts
    for mask in (x for x in env.action_space.get_mask_arrays(ts.mask) if x.dtype != bool):
        message = "ts.mask looks additive (0 or -inf): use True for legal and False for illegal"
        yield "mask form", reduce_per_episode(mask < 0) & ~ts.done, message
        message = "ts.mask has values other than 0 and 1, like a list of indices: use booleans"
        yield "mask form", reduce_per_episode((mask != 0) & (mask != 1)) & ~ts.done, message
    message = "no action is legal in a non-terminal state: end the episode, or allow a no-op action"
    if not env.action_space.is_maskable:
        message = "the bounds in ts.mask are NaN, or leave no action within the Box"
    elif any(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(ts.mask)):
        message += " (an additive mask also causes this, because 0 means illegal)"
    yield "dead end", frame.dead_end, f"{message}; {DEAD_END_HINT}"
    if "illegal" in ts.info:
        message = "the mask allowed action {action}, but ts.info['illegal'] is True"
        yield "illegal action", ts.info["illegal"] != 0, message
    for name in ("obs", "critic_obs", "reward", "duration"):
        for path, leaf in jax.tree.leaves_with_path(getattr(ts, name)):
            message = f"ts.{name}{jax.tree_util.keystr(path)} is NaN or infinite"
            yield "non-finite", reduce_per_episode(~np.isfinite(leaf)), message
    for name in ts.info.keys() & env.counters:
        yield "non-finite", ~np.isfinite(ts.info[name]), f"ts.info[{name!r}] is NaN or infinite"
    for name, value in frame.potentials.items():
        yield "potential", ~np.isfinite(value), f"{name} is NaN or infinite"
    limit = env.num_players if frame.step else 1
    message = f"ts.player must start at 0, and stay below num_players={env.num_players}"
    yield "player", (ts.player < 0) | (ts.player >= limit), message


def _iterate_batches(
    player: RandomPlay, seeds: np.ndarray, max_steps: int
) -> Iterator[tuple[np.ndarray, Frame]]:
    """Yield each frame with the seeds of its batch. Stop after a batch exceeds `max_steps`."""
    for batch in player.split_seeds(seeds):
        for frame in islice(player.iterate_frames(batch), max_steps + 1):
            yield batch, frame
        if frame.active.any():
            return


def _check_episodes(player: RandomPlay, seeds: np.ndarray, max_steps: int) -> Report:
    errors: dict[Category, Finding] = {}
    returns, absolute_returns, lengths = np.zeros((3, len(seeds)))
    done, infeasible = np.zeros((2, len(seeds)), bool)
    peaks: dict[str, tuple[float, int, int]] = {}  # by potential: magnitude, seed and step
    for batch, frame in _iterate_batches(player, seeds, max_steps):
        for category, failed, message in _run_frame_checks(player.env, frame):
            if category not in errors and (failed & frame.valid).any():
                episode = (failed & frame.valid).argmax()
                action = jax.tree.map(lambda x, index=episode: x[index].tolist(), frame.action)
                message = message.replace("{action}", str(action))
                errors[category] = Finding(category, int(batch[episode]), frame.step, message)
        indices = batch - seeds[0]
        reward = np.where(frame.valid & np.isfinite(frame.ts.reward), frame.ts.reward, 0.0)
        returns[indices] += reward
        absolute_returns[indices] += np.abs(reward)
        lengths[indices[frame.valid]] = frame.step
        done[indices] |= frame.valid & frame.ts.done
        if frame.ts.infeasible is not None:
            infeasible[indices] |= frame.valid & frame.ts.infeasible
        for name, value in frame.potentials.items():
            magnitude = np.where(frame.valid & np.isfinite(value), np.abs(value), 0.0)
            if magnitude.max() > peaks.get(name, (0,))[0]:
                peaks[name] = float(magnitude.max()), int(batch[magnitude.argmax()]), frame.step
    if "mask form" in errors:  # a misread mask would cause the other errors
        return Report((errors["mask form"],), mask_source=player.env.mask_source)
    if frame.active.any():
        message = "the episode has not ended: set truncated at a time limit, or raise max_steps"
        seed = int(batch[frame.active.argmax()])
        errors["endless episode"] = Finding("endless episode", seed, max_steps, message)
    findings = [*find_mask_lag(player, seeds), *_check_scale(peaks, absolute_returns.max())]
    return Report(
        errors=(*errors.values(), *(x for severity, x in findings if severity == "error")),
        warnings=tuple(x for severity, x in findings if severity == "warning"),
        returns=tuple(returns[done].tolist()),
        lengths=tuple(lengths[done].astype(int).tolist()),
        mask_source=player.env.mask_source,
        feasible_rate=None if frame.ts.infeasible is None else float(1 - infeasible.mean()),
    )


def _check_scale(
    peaks: dict[str, tuple[float, int, int]], reward_scale: float
) -> Iterator[tuple[Severity, Finding]]:
    """Yield a finding for each potential whose peak is too large for `reward_scale`."""
    for name, (magnitude, seed, step) in peaks.items():
        message = (
            f"{name} reaches a magnitude of {magnitude:.3g}, but the absolute rewards of an "
            f"episode sum to at most {reward_scale:.3g}"
        )
        # Random play may miss a sparse reward, whose scale is then assumed to be from 1 to 100.
        if magnitude > MAX_POTENTIAL_RATIO * (reward_scale or 1):
            is_error = reward_scale or magnitude > 100 * MAX_POTENTIAL_RATIO
            yield "error" if is_error else "warning", Finding("potential", seed, step, message)


def _locate_exception(
    error: Exception, player: RandomPlay, seeds: np.ndarray, max_steps: int
) -> Finding:
    """Replay `seeds` one at a time, to find the seed and step at which a callback raised."""
    for seed in seeds.tolist():
        step = 0
        try:
            for frame in islice(player.iterate_frames(np.array([seed], np.int32)), max_steps + 1):
                step = frame.step + 1
        except _RUNTIME_ERRORS as reproduced:
            return Finding("error", seed, step, format_exception(unwrap_callback_error(reproduced)))
    message = f"not reproducible by seed: {format_exception(unwrap_callback_error(error))}"
    return Finding("error", int(seeds[0]), 0, message)
