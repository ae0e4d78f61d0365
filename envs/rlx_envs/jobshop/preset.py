"""PPO hyperparameters for the job shop."""

from typing import Any

from rlx_envs.jobshop.network import JobScorer

_COMPUTE_BUDGET = 150_000_000_000  # in `_estimate_step_cost` units; under a minute on two cores
_MAX_EPISODES = 30_000

# With this many episodes on one instance, slower exploration finds better schedules. Normalized
# advantages would grow as the schedules converge, outweigh the entropy bonus, and end exploration
# at the first good schedule.
_MIN_SEARCH_EPISODES = 5_000
_SEARCH_SETTINGS = {
    "normalize_advantages": False,
    "gae_lambda": 0.99,
    "entropy_weight": 0.005,
    "entropy_decay": 0.9,
}


def _estimate_step_cost(jobs: int, machines: int) -> int:
    """Estimate a step's relative time from per-job, per-operation and per-job-pair costs."""
    return jobs * (2000 + machines * (40 + jobs))


def get_preset(jobs: int, machines: int, random_instances: bool) -> dict[str, Any]:
    """Return keyword arguments of `rlx.PPO`, for a fixed instance or for `random_instances`.

    Larger instances get fewer steps, so that the training time is roughly independent of size.
    """
    operations = jobs * machines
    steps = min(_COMPUTE_BUDGET // _estimate_step_cost(jobs, machines), _MAX_EPISODES * operations)
    use_search_settings = not random_instances and steps >= _MIN_SEARCH_EPISODES * operations
    return {
        "network": JobScorer(),
        "potential": "lower_bound",
        "shaping_span": None,  # the critic observes the bound, so shaping needs no decay
        "total_steps": 2 * steps if random_instances else steps,
        "num_envs": 32 if operations <= 400 else 8,
        "rollout_length": min(operations, 256),
        "num_epochs": 1,
        "num_minibatches": 4,
        "learning_rate": 4e-3,
        "learning_rate_decay": 1.0,
        "gamma": 1.0,
    } | (_SEARCH_SETTINGS if use_search_settings else {})
