"""The rejax baseline, with periodic evaluation disabled. rejax does not support action masks."""

import json
from functools import cache, partial
from typing import Any

import gymnax
import jax
import optax
import rejax
from gymnax.environments.environment import Environment
from jax import Array
from rejax.evaluate import evaluate

from benchmarks.time_to_score.configs import EVALUATION_EPISODES, BaselineConfig, TrainingRun
from benchmarks.trainers.compilation import Numbers, compile_trainer, iterate_states, split_settings
from benchmarks.workloads import LEARNING_RATE, Trainer, Workload
from rlx.types import Params, PyTree, State


class SingleDoneWrapper:
    """A gymnax environment with the single `done` flag that rejax expects."""

    def __init__(self, env: Environment) -> None:
        self.env = env
        self.reset, self.default_params = env.reset, env.default_params
        self.action_space, self.observation_space = env.action_space, env.observation_space

    def step(self, key: Array, state: State, action: Array, params: PyTree) -> tuple[Any, ...]:
        obs, state, reward, terminated, truncated, info = self.env.step(key, state, action, params)
        return obs, state, reward, terminated | truncated, info


def _make_env(name: str) -> SingleDoneWrapper:
    return SingleDoneWrapper(gymnax.make(name.removeprefix("gymnax:"))[0])


def make_trainer(workload: Workload) -> Trainer:
    """Compile a complete training run of `workload`."""
    ppo = rejax.PPO.create(
        env=_make_env(workload.env),
        agent_kwargs={"hidden_layer_sizes": workload.hidden, "activation": workload.activation},
        total_timesteps=workload.total_steps,
        eval_freq=workload.total_steps,
        skip_initial_evaluation=True,
        num_envs=workload.num_envs,
        num_steps=workload.rollout_length,
        num_epochs=workload.num_epochs,
        num_minibatches=workload.num_minibatches,
        learning_rate=LEARNING_RATE,
        max_grad_norm=0.5,
    ).replace(eval_callback=lambda *_: ())
    return compile_trainer(workload, lambda key: ppo.train(key))


def _compute_returns(ppo: rejax.PPO, params: Params, key: Array) -> Array:
    def sample_action(obs: Array, key: Array) -> Array:
        return ppo.actor.apply(params, obs[None], key, method="act")[0]

    max_steps = ppo.env_params.max_steps_in_episode
    return evaluate(sample_action, key, ppo.env, ppo.env_params, EVALUATION_EPISODES, max_steps)[1]


@cache
def _make_functions(env_name: str, static_settings: str, total_steps: int) -> tuple[Any, ...]:
    """Return functions that initialize, update and evaluate. They are compiled once."""
    template = rejax.PPO.create(env=_make_env(env_name), **json.loads(static_settings))

    def make_ppo(numbers: Numbers) -> rejax.PPO:
        ppo = template.replace(**numbers)
        if not total_steps:
            return ppo
        update_count = total_steps // (ppo.num_envs * ppo.num_steps)
        decay = optax.linear_schedule(1.0, 0, update_count * ppo.num_epochs * ppo.num_minibatches)
        return ppo.replace(learning_rate=lambda step: ppo.learning_rate * decay(step))

    # The optimizer is a static field of the state, so each update builds it from `numbers`.
    def set_optimizer(state: PyTree, optimizer: object) -> PyTree:
        names = "actor_ts", "critic_ts"
        return state.replace(**{x: getattr(state, x).replace(tx=optimizer) for x in names})

    def update_state(numbers: Numbers, state: PyTree) -> PyTree:
        ppo = make_ppo(numbers)
        clip = optax.clip(ppo.max_grad_norm)
        optimizer = optax.chain(clip, optax.adam(learning_rate=ppo.learning_rate))
        return set_optimizer(ppo.train_iteration(set_optimizer(state, optimizer)), None)

    return (
        lambda numbers, key: set_optimizer(make_ppo(numbers).init_state(key), None),
        update_state,
        jax.jit(partial(_compute_returns, template)),
    )


def start_training(
    env_name: str, config: BaselineConfig, seed: int, total_steps: int
) -> TrainingRun:
    """Start an unbounded run. The learning rate decays to 0 over a nonzero `total_steps`."""
    static_settings, numbers = split_settings(config.settings)
    init_state, update_state, compute_returns = _make_functions(
        env_name, static_settings, total_steps
    )
    return TrainingRun(
        (
            state.actor_ts.params
            for state in iterate_states(init_state, update_state, numbers, seed)
        ),
        lambda params: float(compute_returns(params, jax.random.key(1000)).mean()),
    )
