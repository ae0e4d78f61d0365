"""A Python environment's `info["critic_obs"]` becomes `TimeStep.critic_obs`."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

from rlx.adapters import adapt, in_workers
from rlx.adapters.host.callback import unwrap_callback_error
from tests.adapters.helpers import KEY, make_tiny_ppo
from tests.adapters.host.worker_envs import CounterEnv


def record_episode(env, step_count):
    """Return the time steps of a reset, `step_count` steps and a restart, for a batch of 2."""

    def run_episode(key):
        state, ts = env.reset(key)
        history = [ts]
        for _ in range(step_count):
            state, ts = env.step(key, state, 0)
            history.append(ts)
        return [*history, env.restart(key, state)[1]]

    try:
        return jax.device_get(jax.jit(jax.vmap(run_episode))(jax.random.split(KEY, 2)))
    except (ValueError, RuntimeError) as error:
        raise unwrap_callback_error(error) from None


@pytest.mark.parametrize("worker_count", [0, 2])
def test_critic_obs_follows_reset_truncation_and_restart(worker_count):
    def make_info(count):
        return {"critic_obs": {"time": count / 2 or 0, "flags": np.arange(3) == count}}

    env = adapt(CounterEnv, make_info=make_info)
    history = record_episode(in_workers(env, worker_count) if worker_count else env, 2)
    assert history[2].truncated.all()
    for ts, count in zip(history, [0, 1, 2, 0], strict=True):
        assert ts.critic_obs["time"].tolist() == [count / 2] * 2
        assert ts.critic_obs["flags"].dtype == bool
        assert ts.critic_obs["flags"].tolist() == [(np.arange(3) == count).tolist()] * 2


def test_critic_obs_is_none_if_info_omits_it():
    assert (
        jax.eval_shape(adapt(CounterEnv, make_info=lambda _: {}).reset, KEY)[1].critic_obs is None
    )


def test_aborted_step_keeps_previous_critic_obs():
    env = adapt(CounterEnv, make_info=lambda count: {"critic_obs": [7 + count]})

    def close_and_step():
        state, _ = env.reset(KEY)
        return env.step(KEY, env.close(state, state), 0)[1]

    assert jax.jit(close_and_step)().critic_obs.tolist() == [7]


@pytest.mark.parametrize(
    ("make_info", "message"),
    [
        (lambda count: {} if count else {"critic_obs": 1.0}, "but is now missing"),
        (lambda count: {"critic_obs": 1.0} if count else {}, "but is now set"),
        (lambda count: {"critic_obs": np.ones(2 + count)}, r"shape \(2,\), not \(3,\)"),
        (lambda count: {"critic_obs": {"a": "text"}}, r'critic_obs"\]\["a"\] must be numeric'),
    ],
)
def test_inconsistent_critic_obs_raises(make_info, message):
    with pytest.raises(ValueError, match=message):
        record_episode(adapt(CounterEnv, make_info=make_info), 1)


@pytest.mark.parametrize("is_aec", [False, True])
def test_pettingzoo_critic_obs_is_that_of_current_agent(is_aec):
    conversions = pytest.importorskip("pettingzoo.utils.conversions")

    class OneRoundGame(conversions.ParallelEnv):
        metadata, possible_agents, render_mode = {}, [0, 1], None

        def observation_space(self, agent):
            return spaces.Discrete(1)

        action_space = observation_space

        def reset(self, seed=None, options=None):
            self.agents = [0, 1]
            return {0: 0, 1: 0}, {0: {"critic_obs": 10}, 1: {"critic_obs": 11}}

        def step(self, actions):
            self.agents, infos = [], {0: {"critic_obs": 20}, 1: {"critic_obs": 21}}
            return {0: 0, 1: 0}, {0: 0, 1: 0}, {0: False, 1: False}, {0: True, 1: True}, infos

    factory = (lambda: conversions.parallel_to_aec(OneRoundGame())) if is_aec else OneRoundGame
    history = record_episode(adapt(factory, show_agent=False), 2)
    assert [ts.critic_obs[0] for ts in history] == [10, 11, 20 + history[2].player[0], 10]


def test_critic_learns_value_that_only_critic_obs_determines():
    class HiddenRewardEnv(gymnasium.Env):
        observation_space = action_space = spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.reward = self.np_random.choice([-1.0, 1.0])
            return 0, {"critic_obs": np.array([self.reward])}

        def step(self, action):
            return 0, self.reward, True, False, {}

    ppo = make_tiny_ppo(adapt(HiddenRewardEnv), total_steps=6400, learning_rate=0.05)
    policy = ppo.policy(ppo.train(KEY)[0])
    compute_value = jax.jit(lambda x: policy.value(0, critic_obs=x))
    values = [compute_value(np.float32([reward])) for reward in (-1, 1)]
    np.testing.assert_allclose(values, [-1, 1], atol=0.1)
