"""Builds policies without compiling the initialization of a trainer."""

import jax
import numpy as np

import rlx
from rlx.policy.normalization import Moments


def sample_params(shapes, seed=0):
    """Return normal samples like `shapes`, scaled so that every weight affects the outputs."""
    rng = np.random.default_rng(seed)

    def sample_leaf(x):
        fan_in = np.prod(x.shape[:-1]) if x.ndim > 1 else x.shape[0]
        return (rng.normal(size=x.shape) / np.sqrt(fan_in)).astype(np.float32)

    return jax.tree.map(sample_leaf, shapes)


def make_random_policy(env, network, moments=(0.5, 2.0), **settings):
    """Return a policy with random parameters, and the (mean, variance) `moments` everywhere."""
    ppo = rlx.PPO(env, network=network, num_envs=1, num_minibatches=1, **settings)
    shapes = jax.eval_shape(lambda: ppo.policy(ppo.init(jax.random.key(0))))
    obs_moments, critic_moments = jax.tree.map(
        lambda x: Moments(*(np.full(x.mean.shape, value, np.float32) for value in moments)),
        (shapes.obs_moments, shapes.critic_moments),
        is_leaf=lambda x: isinstance(x, Moments),
    )
    return shapes.replace(
        params=sample_params(shapes.params),
        obs_moments=obs_moments,
        critic_moments=critic_moments,
        reward_scale=np.float32(1),
        potential=ppo.potential,
        shaping_scale=ppo.shaping_scale,
        gamma=ppo.gamma,
    )
