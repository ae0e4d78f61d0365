import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from tests.multiplayer.games import RockPaperScissors, choose_rock, train_policy
from tests.ppo.probes import MaskedBandit, Nim


def test_learner_exploits_fixed_opponent_and_logs_win_rate():
    policy, metrics = train_policy(RockPaperScissors(), opponents=choose_rock)
    assert (jax.nn.softmax(policy.logits(np.eye(2)))[:, 1] > 0.97).all()
    assert metrics["win_rate/choose_rock"][0] == pytest.approx(1 / 3, abs=0.1)
    assert metrics["win_rate/choose_rock"][-1] > 0.95
    assert metrics["episode_return"][-1] > 1.9  # the learner's, as either player


def make_nim_ppo(**settings):
    sizes = {"num_envs": 256, "rollout_length": 8, "num_epochs": 1, "num_minibatches": 1}
    return rlx.PPO(Nim(), network=rlx.networks.MLP((4,)), **sizes | settings)


def test_opponent_weights_and_snapshot_pool_change_without_retracing():
    traces = []

    @jax.jit
    def update_state(ppo, state):
        traces.append(1)
        return ppo.update(state)

    ppo = make_nim_ppo(opponents=["self", "past", "random"], pool_size=2, total_steps=8 * 2048)
    state, history = ppo.init(jax.random.key(0)), []
    for weights in [(1.0, 0.0, 1.0)] * 3 + [(0.0, 3.0, 1.0)] * 3:
        history.append(state.params)
        state, metrics = update_state(ppo.replace(opponent_weights=weights), state)
        if len(history) == 3:
            assert metrics["episodes/past"] == 0
    assert metrics["episodes/past"] / metrics["episodes"] == pytest.approx(0.75, abs=0.08)
    assert metrics["episodes/past"] + metrics["episodes/random"] == metrics["episodes"]
    assert len(traces) == 1
    expected = jax.tree.map(lambda *x: jnp.stack(x), history[4], history[2])
    jax.tree.map(np.testing.assert_array_equal, state.pool.params, expected)


def test_opponent_steps_are_excluded_from_loss():
    ppo = make_nim_ppo(opponents="random")

    @jax.jit
    def train_params(offset):
        state = ppo.init(jax.random.key(0))
        inputs, _, rollout = rlx.ppo.update.collect_samples(ppo, state)
        batch = rlx.ppo.update.prepare_batch(ppo, state, rollout)[2]
        perturbation = offset * ~rollout.turns.is_learner
        batch = batch._replace(
            advantage=batch.advantage + perturbation, target=batch.target + perturbation
        )
        return rlx.ppo.update.optimize_policy(
            ppo, state, batch, inputs.minibatches, jnp.array(True)
        )[0].params

    jax.tree.map(np.testing.assert_array_equal, train_params(0.0), train_params(50.0))


def test_illegal_opponent_action_stops_training():
    with pytest.raises(rlx.TrainingError, match="an opponent's illegal action"):
        make_nim_ppo(opponents=lambda key, obs, mask: 1, total_steps=1).train(jax.random.key(0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"opponents": ["randm"]}, "did you mean 'random'"),
        ({"opponents": ["past", "past"]}, "twice"),
        ({"opponents": ["self"], "opponent_weights": [1, 2]}, "a number for each"),
        ({"opponents": ["self"], "opponent_weights": [0]}, "not all 0"),
        ({"opponents": {"self": choose_rock}}, "reserved"),
    ],
)
def test_invalid_opponents_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        make_nim_ppo(**settings)


def test_opponents_require_multiplayer_environment():
    with pytest.raises(ValueError, match="num_players above 1"):
        rlx.PPO(MaskedBandit(), opponents="random")
