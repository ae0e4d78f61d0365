import chex
import jax
import jax.numpy as jnp
import pytest

import rlx
from tests.ppo.probes import MaskedBandit, Recall, make_bandit_ppo

KEY = jax.random.key(0)


def choose_cue(key, obs, mask):
    return obs["cue"].argmax()


def evaluate_return(ppo, policy):
    return rlx.evaluate(ppo.env, policy, KEY, 400).returns.mean()


def test_imitation_clones_teacher_fits_critic_and_warm_starts_training():
    ppo = make_bandit_ppo(MaskedBandit(prize=30.0), total_steps=512, learning_rate=1e-3)
    clone = ppo.imitate(KEY, choose_cue)
    assert evaluate_return(ppo, clone) > 0.95 * 30
    assert abs(clone.value(MaskedBandit().reset(KEY)[1].obs) - 30) < 2
    first = ppo.init(KEY, policy=clone)
    chex.assert_trees_all_equal(
        (first.params, first.obs_moments), (clone.params, clone.obs_moments)
    )
    state, metrics = ppo.train(KEY, policy=clone)
    assert metrics["episode_return"].min() > 0.95 * 30 and state.update == 2

    with pytest.raises(rlx.TrainingError, match="illegal demonstration"):
        ppo.imitate(KEY, lambda key, obs, mask: mask.argmin(), steps=256)
    with pytest.raises(ValueError, match=r"does not fit .* has shape \(16,\), not \(8,\)"):
        ppo.replace(network=rlx.networks.MLP((8,))).init(KEY, policy=clone)
    with pytest.raises(ValueError, match="must equal the policy's"):
        ppo.replace(network=rlx.networks.MLP((16,), "relu")).init(KEY, policy=clone)


def test_agent_function_can_read_state():
    def read_cue_from_state(key, obs, mask, state):
        return jnp.where(mask[0], 0, state[0])

    assert rlx.evaluate(Recall(), read_cue_from_state, KEY).returns.min() == 1


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ("rnadom", "did you mean 'random'"),
        (lambda obs: 0, r"must take \(key, obs, mask\)"),
        (lambda key, obs, mask: 0.5, "returned float32"),
        (lambda key, obs, mask: 0 if mask[0] else 1, "must use jax.numpy"),
    ],
)
def test_invalid_agent_is_rejected_with_cause(agent, message):
    with pytest.raises(ValueError, match=message):
        rlx.evaluate(MaskedBandit(), agent, KEY)
