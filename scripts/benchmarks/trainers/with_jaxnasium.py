"""The jaxnasium baseline, with its own layers at the workload's sizes and without logging."""

import json
from functools import cache, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jaxnasium
import numpy as np
from jax import Array
from jaxnasium.algorithms import PPO
from jaxnasium.algorithms.architectures import MLP

import rlx
from benchmarks.time_to_score.configs import EVALUATION_EPISODES, BaselineConfig, TrainingRun
from benchmarks.trainers.compilation import Numbers, compile_trainer, iterate_states, split_settings
from benchmarks.workloads import LEARNING_RATE, Trainer, Workload
from rlx.backend.deadlock import avoid_lapack_deadlock
from rlx.types import Action, PyTree, State


class JaxnasiumAdapter(jaxnasium.Environment):
    """An rlx environment with the interface of jaxnasium. Observations keep their dtype."""

    env: rlx.Env = eqx.field(static=True)
    is_masked: bool = eqx.field(static=True, default=True)

    def _make_observation(self, ts: rlx.TimeStep) -> Any:
        obs = rlx.networks.flatten(ts.obs, batch_axes=0)
        has_mask = self.is_masked and self.env.action_space.is_maskable
        return jaxnasium.AgentObservation(obs, ts.mask) if has_mask else obs

    def reset_env(self, key: Array) -> tuple[PyTree, State]:
        state, ts = self.env.reset(key)
        return self._make_observation(ts), state

    def step_env(self, key: Array, state: State, action: Action) -> tuple[PyTree, State]:
        state, ts = self.env.step(key, state, jnp.asarray(action))
        flags = jnp.asarray(ts.terminated), jnp.asarray(ts.truncated)
        return jaxnasium.TimeStep(self._make_observation(ts), ts.reward, *flags, {}), state

    @property
    def action_space(self) -> Any:
        space = self.env.action_space
        if isinstance(space, rlx.spaces.Box):
            low, high = (np.reshape(x, space.shape) for x in (space.low, space.high))
            return jaxnasium.Box(low, high, space.shape, jnp.float32)
        assert isinstance(space, rlx.spaces.Heads)
        heads = tuple(jaxnasium.Discrete(size) for size in space.sizes)
        return heads if space.shape else heads[0]

    @property
    def observation_space(self) -> Any:
        obs = jax.eval_shape(lambda key: self.reset_env(key)[0], jax.random.key(0))
        return jax.tree.map(lambda leaf: jaxnasium.Box(0, 1, leaf.shape, jnp.float32), obs)


def make_trainer(workload: Workload) -> Trainer:
    """Compile a complete training run of `workload`."""
    env = JaxnasiumAdapter(rlx.make(workload.env, **workload.env_args), workload.is_masked)
    activation = getattr(jax.nn, workload.activation)
    layers = {"body": MLP.with_params(hidden_sizes=workload.hidden, activation=activation)}
    ppo = PPO(
        total_timesteps=workload.total_steps,
        num_envs=workload.num_envs,
        num_steps=workload.rollout_length,
        num_epochs=workload.num_epochs,
        num_minibatches=workload.num_minibatches,
        learning_rate_start=LEARNING_RATE,
        ent_coef_start=0.01,
        ent_coef_end=None,
        max_grad_norm=0.5,
        warmup_steps=0,
        normalize_observations=False,
        normalize_rewards=False,
        actor_kwargs=layers,
        critic_kwargs=layers,
        log_function=None,
        reduce_metrics_fn=None,
    )
    with avoid_lapack_deadlock():  # its initializer hangs under `jax.vmap` with jax 0.10
        return compile_trainer(workload, lambda key: ppo.train(key, env)[0])


@cache
def _make_functions(
    env_name: str, env_args: str, static_settings: str, total_steps: int
) -> tuple[Any, ...]:
    """Return functions that initialize, update and evaluate. They are compiled once."""
    env = JaxnasiumAdapter(rlx.make(env_name, **json.loads(env_args)))
    settings = json.loads(static_settings)
    if hidden := settings.pop("hidden", None):
        layers = {"body": MLP.with_params(hidden_sizes=tuple(hidden), activation=jax.nn.relu)}
        settings |= {"actor_kwargs": layers, "critic_kwargs": layers}
    if total_steps:
        settings |= {"total_timesteps": total_steps, "learning_rate_end": 0.0}
    make_ppo = partial(PPO, log_function=None, reduce_metrics_fn=None, **settings)
    vector_env = make_ppo().__check_env__(env, vectorized=True)

    def init_state(numbers: Numbers, key: Array) -> PyTree:
        ppo = make_ppo(**numbers)
        agent = ppo.init_agent(key, vector_env)
        obs, state = vector_env.reset(jax.random.split(key, ppo.num_envs))
        length = max(1, ppo.warmup_steps // ppo.num_envs)
        runner, rollout = ppo._collect_rollout(agent, (state, obs, key), vector_env, length=length)
        return agent.update_normalizer(rollout), *runner

    def update_state(numbers: Numbers, state: PyTree) -> PyTree:
        return make_ppo(**numbers).train_iteration(state, 0, env=vector_env)[0]

    @jax.jit
    def compute_score(agent: PyTree) -> Array:
        def run_episode(key: Array) -> Array:
            return agent.evaluate(key, env, 1, deterministic_policy=False)

        keys = jax.random.split(jax.random.key(1000), EVALUATION_EPISODES)
        return jax.vmap(run_episode)(keys).mean()

    return init_state, update_state, compute_score


def start_training(
    env_name: str, config: BaselineConfig, seed: int, total_steps: int
) -> TrainingRun:
    """Start an unbounded run equivalent to `PPO.train`. Schedules span a nonzero `total_steps`."""
    static_settings, numbers = split_settings(config.settings, ("ent_coef_end",))
    init_state, update_state, compute_score = _make_functions(
        env_name, json.dumps(config.env_args), static_settings, total_steps
    )
    states = iterate_states(init_state, update_state, numbers, seed)
    return TrainingRun((state[0] for state in states), lambda agent: float(compute_score(agent)))
