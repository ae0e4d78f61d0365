import jax

import rlx
from rlx import episodes

KEY = jax.random.key(0)


def play_random_episodes(env, count, length):
    """Return states, time steps and actions [count, length] of random play, without resets."""

    def play_episode(key):
        def take_step(current, key):
            decision = env.action_space.sample(key, current.mask)
            action = env.action_space.to_action(decision.choices)
            following, ts = episodes.step_episode(env, key, current, action)
            return following, (following.state, ts, action)

        start = episodes.start_episode(env, key)
        return jax.lax.scan(take_step, start, jax.random.split(key, length))[1]

    return jax.device_get(jax.jit(jax.vmap(play_episode))(jax.random.split(KEY, count)))


def make_tiny_ppo(env, **settings):
    sizes = {"num_envs": 4, "rollout_length": 16, "total_steps": 128, "num_epochs": 1}
    small = {"network": rlx.networks.MLP(()), "num_minibatches": 1}
    return rlx.PPO(env, **env.preset | sizes | small | settings)
