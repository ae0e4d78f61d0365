"""The trainer for `jax.jit(ppo.train)`, which returns the full state and all metrics."""

import rlx
from benchmarks.trainers.compilation import compile_trainer
from benchmarks.workloads import Trainer, Workload


def make_ppo(workload: Workload) -> rlx.PPO:
    """Return the `rlx.PPO` with the settings of `workload`."""
    return rlx.PPO(
        rlx.make(workload.env, **workload.env_args),
        network=rlx.networks.MLP(workload.hidden, workload.activation),
        **workload.settings,
    )


def make_trainer(workload: Workload) -> Trainer:
    """Compile a complete training run of `workload`."""
    return compile_trainer(workload, make_ppo(workload).train, is_baseline=False)
