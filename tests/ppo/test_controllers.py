"""`kl_limit`, `entropy_floor`, `center_values`, and the batch shape "auto"."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlx
from rlx.ppo.batch_shape import AUTO, BATCH_SETTINGS, choose_batch_shape
from rlx.ppo.controllers import Controllers
from rlx.ppo.settings import Settings
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.trials import make_trials

DISCRETE, CONTINUOUS = rlx.spaces.Discrete(4), rlx.spaces.Box(-0.1, 0.1, (1,))


class Bandit(rlx.Env):
    """One step with four arms, of which arm 0 has the highest mean reward."""

    action_space = DISCRETE

    def reset(self, key):
        return 0, rlx.TimeStep(jnp.ones(1), jnp.ones(4, bool))

    def step(self, key, state, action):
        reward = (action == 0) + jax.random.normal(key)
        return state, rlx.TimeStep(jnp.ones(1), jnp.ones(4, bool), reward, True)


def train_bandit(**settings):
    """Return the metrics of 100 updates. All calls share one compiled program."""
    defaults = {"kl_limit": 1e9, "entropy_floor": 0.0, "entropy_span": 1e9, "learning_rate": 0.02}
    shape = {"total_steps": 25_600, "num_envs": 64, "rollout_length": 4}
    network = rlx.networks.MLP((8,))
    ppo = rlx.PPO(Bandit(), network=network, **shape, **defaults | settings)
    return jax.tree.map(np.asarray, ppo.train(jax.random.key(0))[1])


def test_kl_limit_holds_divergence_near_limit():
    settings = {"entropy_weight": 1.0, "learning_rate": 0.1}  # the policy keeps fluctuating
    free, limited = train_bandit(**settings), train_bandit(kl_limit=2e-4, **settings)
    assert np.median(free["approx_kl"][50:]) > 2e-3
    assert 1e-4 < np.median(limited["approx_kl"][50:]) < 4e-4
    np.testing.assert_allclose(free["learning_rate"], 0.1, rtol=1e-6)
    assert limited["learning_rate"][0] == pytest.approx(0.1)
    assert limited["learning_rate"][50:].max() < 0.05


def test_entropy_floor_holds_entropy_near_fraction_of_initial_entropy():
    settings = {"entropy_weight": 0.05, "learning_rate": 0.003}
    free, bounded = train_bandit(**settings), train_bandit(entropy_floor=0.7, **settings)
    assert free["entropy"][50:].mean() < 0.2 * np.log(4)
    assert bounded["entropy"][50:].mean() == pytest.approx(0.7 * np.log(4), rel=0.1)


def test_entropy_floor_decays_over_entropy_span():
    metrics = train_bandit(entropy_floor=0.7, entropy_weight=0.05, entropy_span=0.7)
    assert metrics["entropy"][-5:].mean() < 0.1 * np.log(4)


@pytest.mark.parametrize(("space", "expected"), [(DISCRETE, np.exp(0.7)), (CONTINUOUS, 1.0)])
def test_entropy_floor_applies_only_to_discrete_actions(space, expected):
    settings = Settings(kl_limit=0.01, entropy_floor=0.8)
    state = Controllers.from_settings(settings)._replace(initial_entropy=1.0)
    adjusted = state.adjust_factors(settings, space, {"approx_kl": 1.0, "entropy": 0.0}, 1)
    np.testing.assert_allclose(adjusted[:2], (0.5, expected), rtol=1e-6)


def test_kl_limit_ignores_constant_divergence_of_off_policy_masking():
    class MaskedBandit(Bandit):
        def reset(self, key):
            return 0, rlx.TimeStep(jnp.ones(1), jnp.arange(4) < 2)

    settings = {"masking": "off-policy", "kl_limit": 0.01, "learning_rate": 1e-6}
    ppo = rlx.PPO(MaskedBandit(), network=rlx.networks.MLP(()), total_steps=4096, **settings)
    _, metrics = ppo.train(jax.random.key(0))
    np.testing.assert_allclose(metrics["approx_kl"], np.log(2) - 0.5, atol=0.02)  # a ratio of 1/2
    np.testing.assert_allclose(metrics["learning_rate"], 1e-6, rtol=1e-6)


def test_kl_limit_does_not_decay_with_schedule():
    ppo = rlx.PPO(Bandit(), **Bandit().preset)
    assert ppo.anneal_settings(ppo.num_updates).kl_limit == 0
    scheduled = ppo.replace(schedule="constant").anneal_settings(ppo.num_updates)
    assert float(scheduled.kl_limit) == pytest.approx(ppo.kl_limit)


def test_scale_settings_scales_learning_rate_schedule():
    settings = Settings(learning_rate=optax.linear_schedule(1.0, 0.0, 4), kl_limit=0.01)
    scaled = Controllers(0.5, 3.0, 1.0).scale_settings(settings)
    assert (scaled.learning_rate(1), scaled.entropy_weight) == pytest.approx((0.375, 0.03))


def test_warm_start_begins_with_reduced_rate_only_under_kl_limit():
    for settings, expected in (({"kl_limit": 0.01}, 0.05), ({"entropy_floor": 0.5}, 1.0)):
        ppo = rlx.PPO(Bandit(), network=rlx.networks.MLP(()), **settings)
        state = jax.eval_shape(ppo.init, jax.random.key(0))
        warm = ppo.apply_warm_start(state, ppo.make_policy(optax.tree.zeros_like(state)))
        assert float(warm.controllers.rate_factor) == pytest.approx(expected)


def test_center_values_tracks_value_without_any_gradient_step():
    settings = {"learning_rate": 0.0, "normalize_reward": False, "center_values": True}
    ppo = rlx.PPO(Bandit(), network=rlx.networks.MLP(()), total_steps=4096, **settings)
    policy = ppo.policy(ppo.train(jax.random.key(0))[0])
    assert float(policy.value(jnp.ones(1))) == pytest.approx(0.25, abs=0.08)  # one arm of four
    warm = ppo.apply_warm_start(jax.eval_shape(ppo.init, jax.random.key(0)), policy)
    assert warm.value_offset == policy.value_offset != 0
    with pytest.raises(ValueError, match="trained with center_values=True"):
        ppo.replace(center_values=False).init(jax.random.key(0), policy)


def test_state_has_no_controllers_by_default():
    assert jax.eval_shape(rlx.PPO(Bandit()).init, jax.random.key(0)).controllers is None


@given(st.integers(1, 10**9), st.tuples(*[st.just(AUTO) | st.integers(1, 100)] * 3), st.booleans())
def test_choose_batch_shape_keeps_given_sizes_and_divides_batch(steps, sizes, is_recurrent):
    settings = dict(zip(BATCH_SETTINGS, sizes, strict=True))
    shape = choose_batch_shape(settings | {"total_steps": steps}, is_recurrent, group_size=3)
    assert all(value in (AUTO, shape[name]) for name, value in settings.items())
    assert sizes[0] != AUTO or shape["num_envs"] % 3 == 0
    if AUTO in (sizes[::2] if is_recurrent else sizes):
        divisible = shape["num_envs"] * (1 if is_recurrent else shape["rollout_length"])
        assert divisible % shape["num_minibatches"] == 0


def test_choose_batch_shape_keeps_batch_small_with_many_minibatches():
    settings = dict.fromkeys(BATCH_SETTINGS, AUTO) | {"total_steps": 10**5, "num_minibatches": 128}
    assert list(choose_batch_shape(settings, False).values()) == [32, 32, 128]


@pytest.mark.parametrize(
    "options",
    [
        {"num_envs": AUTO, "total_steps": 1000},
        {"num_envs": 3, "network": "recurrent"},
        {"sweep": {"num_envs": [2, 64]}, "network": "recurrent"},
        {"sweep": {"num_minibatches": [3, 4, 5], "total_steps": [1000, 10**6]}},
        {"extensions": ["group_baseline"], "extension_args": {"group_size": 24}},
    ],
)
def test_resolve_config_stores_valid_batch_shape(options):
    config = resolve_config({}, {"env": "gymnax:CartPole-v1"} | options)
    assert all(type(config.settings[name]) is int for name in BATCH_SETTINGS)
    assert all(trial.ppo.batch_size <= 8192 for trial in make_trials(config))


@pytest.mark.parametrize(("steps", "batch_size"), [(1000, 256), (100_000, 1024), (10**8, 4096)])
def test_default_preset_batch_follows_total_steps(steps, batch_size):
    env = Bandit()
    assert rlx.PPO(env, **env.preset | {"total_steps": steps}).batch_size == batch_size
