"""Loading and replay of episodes recorded from µRTS."""

from functools import cache, partial
from pathlib import Path

import jax
import numpy as np

from rlx_envs.mining import Mining

SIZES = (4, 10, 16, 24)
KEY = jax.random.key(0)


@cache
def load_recording(size):
    """Return the recorded arrays, plus the masks `steps` and `states` of non-padding entries."""
    with np.load(Path(__file__).parent / "data" / f"mining_{size}x{size}.npz") as file:
        length = file["length"][:, None]
        return dict(file, steps=np.arange(200) < length, states=np.arange(201) <= length)


@cache
def replay_recording(size):
    """Return the states and time steps under the recorded actions, [episodes, 201, ...]."""
    env = Mining(size, "paper")

    def step(carry, action):
        return env.step(KEY, carry[0], action), carry

    def run_episode(actions):
        return jax.lax.scan(step, env.reset(KEY), actions)[1]

    # The scan outputs each carry before its step, so one extra action yields the final state.
    actions = np.pad(load_recording(size)["action"], ((0, 0), (0, 1), (0, 0)))
    # On the large maps, LLVM optimization saves more run time than it adds compile time.
    options = {"xla_backend_optimization_level": int(size >= 16)}
    run_episodes = jax.jit(partial(jax.lax.map, run_episode), compiler_options=options)
    return jax.device_get(run_episodes(actions))


def get_transitions(size):
    """Return every recorded step as a flat batch of (state, action, outcome)."""
    recording = load_recording(size)
    valid = recording["steps"]
    states = jax.tree.map(lambda leaf: leaf[:, :-1][valid], replay_recording(size)[0])
    return states, recording["action"][valid].astype(np.int32), recording["outcome"][valid]
