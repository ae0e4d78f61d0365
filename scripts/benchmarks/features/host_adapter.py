"""Compare the host adapter with sb3-contrib's MaskablePPO on one Python environment.

Both use the same network and settings. MaskablePPO runs with one thread, with all threads and with
subprocesses, and its fastest configuration is reported. The rates exclude start-up and compilation.
This benchmark needs the `peers` dependency group.

    python scripts/benchmark.py bridge
"""

import os
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

from benchmarks.tasks.packing import Packing
from experiments.tables import print_header, print_row

Update = Callable[[], None]


class BatchSettings(NamedTuple):
    """The settings that both trainers share."""

    num_envs: int
    rollout_length: int
    num_epochs: int
    minibatch_size: int

    @property
    def batch_size(self) -> int:
        """The number of environment steps in one update."""
        return self.num_envs * self.rollout_length


SETTINGS = {
    "rlx's defaults": BatchSettings(16, 128, 4, 512),
    "MaskablePPO's defaults": BatchSettings(1, 2048, 10, 64),
    "64 environments": BatchSettings(64, 128, 4, 2048),
}


def _make_rlx_update(settings: BatchSettings) -> Update:
    import jax

    import rlx

    ppo = rlx.PPO(
        rlx.adapters.adapt(Packing),
        network=rlx.networks.MLP((64, 64), "tanh"),
        num_envs=settings.num_envs,
        rollout_length=settings.rollout_length,
        num_epochs=settings.num_epochs,
        num_minibatches=settings.batch_size // settings.minibatch_size,
        normalize_reward=False,
    )
    state = ppo.init(jax.random.key(0))

    def run_update() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(ppo.update(state))

    return run_update


def _make_maskable_ppo_update(
    settings: BatchSettings, thread_count: int, use_subprocesses: bool = False
) -> Update:
    import torch
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    torch.distributions.Distribution.set_default_validate_args(False)  # validation is slow
    envs = (SubprocVecEnv if use_subprocesses else DummyVecEnv)([Packing] * settings.num_envs)
    model = MaskablePPO(
        "MlpPolicy",  # separate 64x64 tanh networks, as in `_make_rlx_update`
        envs,
        n_steps=settings.rollout_length,
        n_epochs=settings.num_epochs,
        batch_size=settings.minibatch_size,
        ent_coef=0.01,
        seed=0,
        device="cpu",
    )

    def run_update() -> None:
        torch.set_num_threads(thread_count)
        model.learn(settings.batch_size, reset_num_timesteps=False)

    return run_update


def _make_env_only_update(settings: BatchSettings) -> Update:
    env = Packing()
    env.reset(seed=0)

    def run_steps() -> None:
        for _ in range(settings.batch_size):
            _, _, terminated, _, _ = env.step(int(env.action_masks().argmax()))
            if terminated:
                env.reset()

    return run_steps


def main(repeats: int = 10, subprocesses: bool = True, cpu_time: bool = False) -> None:
    """Print the environment steps per second of each trainer.

    Args:
        repeats: The number of timed updates of each trainer. The median is reported.
        subprocesses: Also run MaskablePPO with one process for each of up to 16 environments.
        cpu_time: Measure CPU time, which is less sensitive to load, instead of wall time.
    """
    clock = time.process_time if cpu_time else time.perf_counter
    print_header("settings", "environment only", "rlx", "MaskablePPO", "configuration", "ratio")
    for label, settings in SETTINGS.items():
        updates = {"env": _make_env_only_update(settings), "rlx": _make_rlx_update(settings)}
        for thread_count in {1, os.cpu_count() or 1}:
            updates[f"threads={thread_count}"] = _make_maskable_ppo_update(settings, thread_count)
        if subprocesses and not cpu_time and 1 < settings.num_envs <= 16:
            updates["subprocesses"] = _make_maskable_ppo_update(settings, 1, use_subprocesses=True)
        seconds: dict[str, list[float]] = {name: [] for name in updates}
        for _ in range(1 + repeats):
            for name, run_update in updates.items():
                start = clock()
                run_update()
                seconds[name].append(clock() - start)
        rates = {name: settings.batch_size / median(seconds[name][1:]) for name in updates}
        env_rate, rlx_rate = rates.pop("env"), rates.pop("rlx")
        fastest = max(rates, key=rates.__getitem__)
        cells = (f"{rate:,.0f}" for rate in (env_rate, rlx_rate, rates[fastest]))
        print_row(label, *cells, fastest, f"{rlx_rate / rates[fastest]:.1f}")
