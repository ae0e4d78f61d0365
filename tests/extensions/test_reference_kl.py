import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import rlx
from rlx.extensions import ReferenceKL
from tests.multiplayer.games import HiddenCards
from tests.ppo.probes import make_bandit_ppo

KEY = jax.random.key(0)


class MixedBandit(rlx.Env):
    action_space = rlx.spaces.Tuple([rlx.spaces.Discrete(3), rlx.spaces.Box(-1, 1, ())])

    def reset(self, key):
        mask = jnp.array([True, False, True]), rlx.spaces.Box.MASK
        return 0, rlx.TimeStep(jnp.ones(2), mask)

    def step(self, key, state, action):
        return state, self.reset(key)[1].replace(terminated=True)


def perturb_params(params, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: np.float32(x + 0.3 * rng.normal(size=x.shape)), params)


def test_penalty_equals_masked_categorical_plus_gaussian_divergence():
    ppo = make_bandit_ppo(
        MixedBandit(), condition_heads=False, normalize_obs=False, learning_rate=0.0
    )
    state = jax.device_get(ppo.init(KEY))
    policy, reference = (
        ppo.policy(state).replace(params=perturb_params(state.params, seed)) for seed in (1, 2)
    )
    p, q = (np.float64(x.logits(np.ones(2))) for x in (policy, reference))
    categorical = stats.entropy(special.softmax(p[[0, 2]]), special.softmax(q[[0, 2]]))
    p_normal, q_normal = (stats.norm(x[3], np.exp(x[4])) for x in (p, q))
    gaussian = integrate.quad(
        lambda x: p_normal.pdf(x) * (p_normal.logpdf(x) - q_normal.logpdf(x)), -np.inf, np.inf
    )[0]
    assert min(categorical, gaussian) > 1e-3
    ppo = ppo.replace(extensions=[ReferenceKL(0.5, reference)], total_steps=1)
    metrics = ppo.train(KEY, policy)[1]
    assert metrics["reference_kl"][0] == pytest.approx(0.5 * (categorical + gaussian), rel=1e-4)


def test_policy_converges_to_optimum_of_penalized_objective():
    """The maximizer of E[r] − weight × KL(p ‖ uniform) is softmax(r / weight)."""

    def train_probability(weight):
        ppo = make_bandit_ppo(
            extensions=[ReferenceKL(weight)],
            **{"entropy_weight": 0.0, "normalize_advantages": False, "normalize_reward": False},
            **{"total_steps": 30_000, "learning_rate_decay": 1.0},
        )
        return ppo.train(KEY)[1]["episode_return"][-20:].mean()

    weights = np.array([0.5, 2.0])
    expected = np.exp(1 / weights) / (np.exp(1 / weights) + 2)
    np.testing.assert_allclose(jax.jit(jax.vmap(train_probability))(weights), expected, atol=0.03)


def test_recurrent_reference_tracks_each_player_across_rollouts():
    settings = {"rollout_length": 5, "learning_rate": 0.0, "normalize_obs": False}
    network = rlx.networks.Recurrent(8, ())
    ppo = make_bandit_ppo(HiddenCards(), network=network, extensions=ReferenceKL(1.0), **settings)
    state = jax.device_get(ppo.init(KEY))
    policy = ppo.policy(state).replace(params=perturb_params(state.params, 0))
    state = ppo.init(KEY, policy)  # the reference is now `policy`
    for _ in range(3):  # the later rollouts start within episodes
        state, metrics = ppo.update(state)
        assert abs(metrics["reference_kl"]) < 1e-6
    reference_state = state.extensions[0] | {"memory": state.extensions[0]["memory"][:, ::-1]}
    assert ppo.update(state.replace(extensions=(reference_state,)))[1]["reference_kl"] > 1e-4
