"""A baseline under Optuna. This module has few imports, because its import time is measured."""

import time
from dataclasses import replace
from typing import Any

import optuna

from benchmarks.time_to_score.baseline import Curve, record_curve, start_training
from benchmarks.time_to_score.configs import BaselineConfig

_SEARCH_FRACTION = 0.7  # of the time; the rest trains the best settings
_TRIAL_FRACTION = 1 / 40

# The library's names for the learning rate and the entropy weight.
_NAMES = {
    "rejax": ("learning_rate", "ent_coef"),
    "jaxnasium": ("learning_rate_start", "ent_coef_start"),
    "maskable_ppo": ("learning_rate", "ent_coef"),
}
# The default batches are small or have many epochs, so they are slow. These are like rlx's.
_JAX_BATCH = {"num_envs": 64, "num_steps": 32, "num_epochs": 2, "num_minibatches": 4}
_FAST_SETTINGS: dict[str, dict[str, Any]] = {
    "rejax": _JAX_BATCH | {"agent_kwargs": {"activation": "relu"}},
    "jaxnasium": _JAX_BATCH | {"hidden": (64, 64), "ent_coef_end": None},
    "maskable_ppo": {"n_envs": 16, "n_steps": 64, "batch_size": 256, "n_epochs": 4, "relu": True}
    | {"norm_reward": True},
}


def record_tuned_curve(
    env: str, config: BaselineConfig, seed: int, start_time: float, seconds: float
) -> Curve:
    """Tune `config` and train the best settings. Return the scores of the trials and of that run.

    The time to score a trial counts, because the search needs it. Trials share one compilation.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    curve: Curve = []
    rate_name, entropy_name = _NAMES[config.library]
    fast_settings = _FAST_SETTINGS[config.library]
    batch_size = fast_settings.get("num_envs", 0) * fast_settings.get("num_steps", 0)

    def run_trial(trial: optuna.Trial) -> float:
        settings = fast_settings | {
            rate_name: trial.suggest_float("rate", 1e-4, 1e-2, log=True),
            entropy_name: trial.suggest_float("entropy", 3e-4, 0.1, log=True),
            "gamma": 1 - trial.suggest_float("1 - gamma", 1e-3, 0.2, log=True),
            "gae_lambda": trial.suggest_float("gae_lambda", 0.5, 0.99),
        }
        run = start_training(env, replace(config, settings=settings), seed + trial.number + 1, 0)
        params, trial_start, update_count = next(run.snapshots), time.time(), 0
        while time.time() - trial_start < _TRIAL_FRACTION * seconds:
            params, update_count = next(run.snapshots), update_count + 1
        rate = int(update_count * batch_size / (time.time() - trial_start))
        trial.set_user_attr("config", replace(config, settings=settings, steps_per_second=rate))
        curve.append((time.time() - start_time, run.compute_score(params)))
        return curve[-1][1]

    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=5, multivariate=True)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial({"rate": 2e-3, "entropy": 0.01, "1 - gamma": 0.01, "gae_lambda": 0.9})
    study.optimize(run_trial, timeout=_SEARCH_FRACTION * seconds - (time.time() - start_time))
    now = time.time()
    final = record_curve(
        env, study.best_trial.user_attrs["config"], seed, now, start_time + seconds - now
    )
    return curve + [(now - start_time + elapsed, score) for elapsed, score in final]
