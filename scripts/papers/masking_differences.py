"""Measure the effect on `t_solve` of each difference between the paper's code and standard PPO."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import rlx
from experiments.tables import print_header, print_row
from papers import masking_published as published
from papers.masking_measures import compute_measures
from rlx.policy.policy import Outputs
from rlx.ppo.batch import Batch, normalize_advantages
from rlx.ppo.rollout import Rollout
from rlx.types import Metrics, State
from rlx_envs.mining import Mining


class TerminatingMining(Mining):
    """Mining that reports its time limit as a termination instead of a truncation."""

    @jax.jit
    def step(self, key: Array, state: State, action: Array) -> tuple[State, rlx.TimeStep]:
        state, ts = super().step(key, state, action)
        return state, ts.replace(terminated=ts.done)


def _compute_head_log_probs(policy: rlx.Policy, outputs: Outputs, batch: Batch) -> Array:
    """Return the log-probability of each head's choice in `batch`, [T, B, heads]."""
    distributions = policy.space.compute_probabilities(
        policy.get_head_logits(outputs), batch.decision
    )
    probabilities = [
        jnp.take_along_axis(distribution, choice[..., None], -1)
        for distribution, choice in zip(distributions, batch.decision.choices, strict=True)
    ]
    return jnp.log(jnp.concatenate(probabilities, -1) + 1e-30)


class PerHeadClipping(rlx.Extension):
    """Clips each head's probability ratio separately, so the joint ratio can change much more."""

    clip_epsilon: float

    def process_batch(
        self, state: None, policy: rlx.Policy, rollout: Rollout, batch: Batch
    ) -> tuple[None, Batch, Metrics]:
        outputs, _ = batch.unroll_policy(policy)
        batch = batch.add_extras(
            head_log_probs=_compute_head_log_probs(policy, outputs, batch),
            advantage=normalize_advantages(batch, ()).advantage,
        )
        # Zero advantages disable the standard policy loss, which `compute_loss` replaces.
        return state, batch._replace(advantage=jnp.zeros_like(batch.advantage)), {}

    def compute_loss(self, policy: rlx.Policy, outputs: Outputs, batch: Batch) -> Metrics:
        log_probs = _compute_head_log_probs(policy, outputs, batch)
        advantage = jnp.broadcast_to(batch.extras["advantage"][..., None], log_probs.shape)
        losses = rlx.clipped_policy_loss(
            log_probs, batch.extras["head_log_probs"], advantage, clip_epsilon=self.clip_epsilon
        )
        return {"per_head_policy_loss": losses.sum(-1)}


def make_trainers() -> dict[str, rlx.PPO]:
    """Return standard PPO with the paper's settings and its variants, by label."""
    env, terminating_env = Mining(4, "paper"), TerminatingMining(4, "paper")
    settings: dict[str, Any] = published.get_settings(4) | {"total_steps": published.STEPS}
    # `rlx.PPO` rejects a negative float here, but does not validate arrays.
    negative_entropy = settings | {"entropy_weight": jnp.float32(-0.01)}
    extensions = (PerHeadClipping(settings["clip_epsilon"]),)
    return {
        "standard PPO": rlx.PPO(env, **settings),
        "negative entropy weight": rlx.PPO(env, **negative_entropy),
        "time limit as termination": rlx.PPO(terminating_env, **settings),
        "per-head clipping": rlx.PPO(env, extensions=extensions, **settings),
        "all three": rlx.PPO(terminating_env, extensions=extensions, **negative_entropy),
    }


def _run_updates(ppo: rlx.PPO, update_count: int, key: Array) -> Metrics:
    return jax.lax.scan(lambda state, _: ppo.update(state), ppo.init(key), length=update_count)[1]


def main(seeds: int = 4, steps: int = 130_000) -> None:
    """Print `t_solve` on the 4x4 map for each trainer and seed.

    Args:
        seeds: The number of seeds.
        steps: The number of steps to train. The schedules still span the paper's 500,000 steps.
    """
    print_header("trainer", "t_solve of each seed", "mean")
    for label, ppo in make_trainers().items():
        update_count = steps // ppo.batch_size
        train, solve_times = jax.jit(partial(_run_updates, ppo, update_count)), []
        for seed in range(seeds):
            metrics = jax.device_get(train(jax.random.key(seed)))
            rows = [
                {name: float(values[index]) for name, values in metrics.items()}
                | {"steps": (index + 1) * ppo.batch_size}
                for index in range(update_count)
            ]
            solve_times.append(compute_measures(rows)["t_solve"])
        cells = ", ".join(f"{percentage:.1f}%" for percentage in solve_times)
        print_row(label, cells, f"{np.mean(solve_times):.1f}%")
