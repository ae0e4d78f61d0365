import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from scipy import stats

import rlx
from rlx.policy.normalization import Moments
from tests.ppo.probes import (
    Countdown,
    MaskedBandit,
    Nim,
    Recall,
    collect_first_batch,
    make_bandit_ppo,
    make_scripted_env,
    make_scripted_ppo,
    make_table_potential,
)

KEY = jax.random.key(0)
T, F = True, False


def evaluate_return(ppo, state, **options):
    return float(rlx.evaluate(ppo.env, ppo.policy(state), KEY, 400, **options).returns.mean())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_training_learns_best_legal_action_without_illegal_actions(precision):
    ppo = make_bandit_ppo(precision=precision)
    state, metrics = ppo.train(KEY)
    assert metrics["illegal_actions"].sum() == 0
    chex.assert_trees_all_close(metrics["legal_share"], jnp.full(32, 0.75))
    chex.assert_tree_all_finite(metrics)
    chex.assert_type(jax.tree.leaves(state.params), jnp.float32)
    assert 0.95 < metrics["episode_return"][-1] <= 1
    assert evaluate_return(ppo, state, greedy=True) == 1


def test_unmasked_training_avoids_illegal_action_only_with_penalty():
    def run_training(penalty):
        return make_bandit_ppo(masking="none", penalty=penalty).train(KEY)[1]

    metrics = jax.jit(jax.vmap(run_training))(jnp.array([0.0, 3.0]))
    np.testing.assert_allclose(metrics["illegal_actions"][:, -1] / 256, [1, 0], atol=0.05)
    np.testing.assert_allclose(metrics["episode_return"][:, -1], [2, 1], atol=0.1)


def test_off_policy_masking_learns_to_act_legally_without_mask():
    ppo = make_bandit_ppo(
        MaskedBandit(prize=0.0), masking="off-policy"
    )  # nothing but legality to learn
    state, metrics = ppo.train(KEY)
    assert metrics["illegal_actions"].sum() == 0
    unmasked = rlx.evaluate(ppo.env, ppo.policy(state), KEY, 400, use_mask=False)
    assert unmasked.illegal_actions.mean() < 0.02  # a uniform policy: 0.25


def test_recurrent_network_solves_recall_unlike_feed_forward_network():
    common = {"total_steps": 60_000, "num_envs": 32, "rollout_length": 8}
    common |= {"learning_rate": 1e-2, "learning_rate_decay": 1.0}
    recurrent = rlx.networks.Recurrent(memory_size=16, hidden=())
    with_recurrence = rlx.PPO(Recall(), network=recurrent, potential=lambda s: s[1] / 10, **common)
    feed_forward = rlx.PPO(Recall(), **common)
    assert evaluate_return(with_recurrence, with_recurrence.train(KEY)[0]) > 0.95
    assert evaluate_return(feed_forward, feed_forward.train(KEY)[0]) < 0.45  # chance is a third


def test_self_play_learns_winning_nim_strategy():
    ppo = make_bandit_ppo(Nim(), normalize_obs=False, total_steps=16_384)
    policy, random = ppo.policy(ppo.train(KEY)[0]), rlx.RandomPolicy(Nim().action_space)
    stones = np.array([1, 2, 4, 5, 7])
    taken = policy.greedy(jax.nn.one_hot(stones, 8), np.arange(2) < stones[:, None]) + 1
    assert taken.tolist() == (stones % 3).tolist()
    games = rlx.evaluate(Nim(), policy, KEY, 400, greedy=True, opponent=random)
    assert (games.returns[games.seats == 0] == 1).all()
    assert 0 < games.returns[games.seats == 1].mean() < 1


@pytest.mark.parametrize("network", [rlx.networks.MLP((8,)), rlx.networks.Recurrent(8, ())])
def test_loss_uses_masks_and_recurrent_state_of_rollout(network):
    ppo = rlx.PPO(Recall(), network=network, num_envs=4, rollout_length=7, normalize_obs=True)
    ppo = ppo.replace(learning_rate=0.0, clip_epsilon=1e-5, num_minibatches=2)
    state = ppo.init(KEY)
    state = state.replace(params=jax.tree.map(lambda x: 5 * x + 0.1, state.params))
    for _ in range(3):  # the later rollouts start in mid-episode
        state, metrics = ppo.update(state)
        assert metrics["clip_fraction"] == 0


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_rollout_uses_mask_of_current_step(end):
    ppo = make_scripted_ppo(make_scripted_env([0, 0], end, masks=[[T, F], [F, T], [F, T]]), 4)
    assert jax.jit(collect_first_batch)(ppo)[0].decision.choices[0][:, 0].tolist() == [0, 1, 0, 1]


def test_initial_states_are_independent_of_previous_episode():
    rollout = jax.jit(collect_first_batch)(rlx.PPO(Countdown(), num_envs=256, rollout_length=1000))[
        0
    ]
    starts = np.asarray(rollout.obs)[np.asarray(rollout.first)]
    assert stats.binomtest(int((starts == 1).sum()), len(starts)).pvalue > 1e-3


# The steps differ so that jit does not reuse the program traced with the other batch size.
@pytest.mark.parametrize(("max_batch_size", "steps"), [(2, 768), (1, 767)])
def test_vmapped_trial_equals_single_trial(max_batch_size, steps, monkeypatch):
    monkeypatch.setattr("rlx.backend.cpu.loops.choose_vmap_batch_size", lambda _: max_batch_size)

    def run_training(key, rate, prize):
        state, metrics = make_bandit_ppo(
            MaskedBandit(prize), learning_rate=rate, total_steps=steps
        ).train(key)
        return state.params, metrics

    trials = jax.random.split(KEY, 2), jnp.array([1e-3, 1e-2]), jnp.array([1.0, 0.5])
    vmapped = jax.jit(jax.vmap(run_training))(*trials)
    single = jax.jit(run_training)(*(x[1] for x in trials))
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], vmapped), single, atol=2e-3)


def test_network_closure_constant_can_be_swept_in_small_vmap_batches(monkeypatch):
    def compute_value_loss(scale):
        class Scaled(nn.Module):
            @nn.compact
            def __call__(self, obs, space):
                logits, value = rlx.networks.MLP(hidden=(4,))(obs, space)
                return logits, value * scale

        return make_bandit_ppo(network=Scaled(), total_steps=256).train(KEY)[1]["value_loss"]

    monkeypatch.setattr("rlx.backend.cpu.loops.choose_vmap_batch_size", lambda _: 1)
    losses = jax.jit(jax.vmap(compute_value_loss))(jnp.linspace(0, 3, 13))
    np.testing.assert_allclose(losses[-1], jax.jit(compute_value_loss)(3.0), rtol=1e-3)
    assert not np.allclose(losses[0], losses[-1], rtol=1e-2)


def test_update_traces_once_when_reset_returns_python_numbers():
    ppo = make_scripted_ppo(
        make_scripted_env([1, 2]), 3, total_steps=9, learning_rate=0.3, learning_rate_decay=1.0
    )
    chex.clear_trace_counter()
    update = jax.jit(chex.assert_max_traces(lambda state: ppo.update(state), n=1))
    state, rates = ppo.init(KEY), []
    for _ in range(5):
        state, metrics = update(state)
        rates.append(metrics["learning_rate"])
    np.testing.assert_allclose(rates, [0.3, 0.2, 0.1, 0, 0], atol=1e-6)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_training_lowers_for_accelerators_without_host_callback(platform, monkeypatch):
    monkeypatch.setattr(
        jax, "default_backend", lambda: platform
    )  # selects the accelerator back end
    network = rlx.networks.CNN(channels=(4,), kernels=(2,), hidden=(8,))
    ppo = rlx.PPO(rlx.make("Mining-4x4"), network=network, potential="distance")
    # An export rejects any host callback.
    exported = jax.export.export(jax.jit(ppo.train), platforms=[platform])(KEY)
    assert exported.platforms == (platform,)


@pytest.mark.parametrize(
    ("change", "potential", "message"),
    [
        ({"masks": [[T, T], [T, T], [F, F], [T, T]]}, (0, 0, 0, 0), "dead end.* update 2"),
        ({"rewards": [1, 1, np.nan]}, (0, 0, 0, 0), "non-finite reward in update 2"),
        ({}, (0, 0, np.inf, 0), "non-finite potential in update 1"),
    ],
)
def test_failure_stops_training_and_names_cause(change, potential, message):
    env = make_scripted_env(**{"rewards": [1, 1, 1], **change})
    ppo = make_scripted_ppo(env, 2, potential=make_table_potential(*potential), total_steps=6)
    with pytest.raises(rlx.TrainingError, match=message):
        ppo.train(KEY)


def test_terminal_state_allows_empty_mask_and_nan_potential():
    env = make_scripted_env([1, 1, 1], masks=[[T, T], [T, T], [T, T], [F, F]])
    ppo = make_scripted_ppo(env, 2, potential=make_table_potential(0, 0, 0, np.nan), total_steps=6)
    assert ppo.train(KEY)[1]["episode_return"][-1] == 3


def test_failed_trial_keeps_parameters_and_does_not_affect_others():
    def run_training(prize):
        ppo = make_bandit_ppo(MaskedBandit(prize), total_steps=512)
        return ppo.init(KEY).params, ppo.train(KEY)[0]

    before, states = jax.jit(jax.vmap(run_training))(jnp.array([1.0, np.nan]))
    assert rlx.ppo.describe_fault(states) == "non-finite reward in update 1 of run [1]"
    distances = jax.vmap(optax.tree.norm)(optax.tree.sub(states.params, before))
    assert distances[0] > 0
    assert distances[1] == 0
    chex.assert_tree_all_finite((states.opt_state, states.obs_moments, states.return_rms))
    with pytest.raises(rlx.TrainingError, match="non-finite reward"):
        make_bandit_ppo().policy(jax.tree.map(lambda x: x[1], states))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_envs": 0}, "num_envs must be an integer"),
        ({"gamma": optax.constant_schedule(1.0)}, "gamma must be a number"),
        ({"gamma": 1.5}, "gamma must be between 0 and 1"),
        ({"learning_rate": float("nan")}, "learning_rate must be finite"),
        ({"num_minibatches": 7}, r"num_minibatches \(7\) must divide"),
        ({"masking": "mask"}, "masking must be one of masked, naive"),
        ({"network": "mlp"}, r"must be a flax module, such as rlx.networks.MLP\(\)"),
        ({"network": rlx.networks.MLP}, "must be a flax module"),
        ({"potential": "distance"}, "unknown potential 'distance'"),
        ({"network": rlx.networks.Recurrent(), "num_envs": 2}, "must divide num_envs"),
    ],
)
def test_invalid_settings_are_rejected_at_construction(settings, message):
    with pytest.raises(ValueError, match=message):
        rlx.PPO(MaskedBandit(), **settings)


def test_sliced_gradient_equals_full_minibatch_gradient(monkeypatch):
    ppo = make_bandit_ppo(num_envs=12, rollout_length=4, num_minibatches=1, num_epochs=2)
    state = ppo.init(KEY)
    unsliced = ppo.update(state)
    monkeypatch.setattr("rlx.backend.cpu.loops.MAX_SLICE_SIZE", 20)
    sliced = ppo.replace(total_steps=ppo.total_steps + 1).update(state)  # another program
    assert (
        optax.tree.norm(optax.tree.sub(unsliced[0].opt_state, sliced[0].opt_state)) > 0
    )  # rounding
    chex.assert_trees_all_close(unsliced, sliced, atol=1e-5)


def test_running_moments_equal_moments_of_all_data():
    data = np.random.default_rng(0).normal(100, [1, 5], (4, 6, 3, 2)).cumsum(0)
    moments = Moments(jnp.zeros(2), jnp.ones(2))
    for count, batch in enumerate(data, 1):
        moments = moments.merge_with(Moments.from_batch(jnp.asarray(batch), ()), 1 / count)
    np.testing.assert_allclose(moments, (data.mean((0, 1, 2)), data.var((0, 1, 2))), rtol=1e-5)


def test_recurrent_sweep_traces_with_x64_enabled():
    def run_training(number):
        settings = {"learning_rate": number, "max_grad_norm": number, "total_steps": 1e4}
        return rlx.PPO(Recall(), network=rlx.networks.Recurrent(), **settings).train(KEY)[0].params

    with jax.enable_x64():
        params = jax.eval_shape(jax.vmap(run_training), np.array([0.1, 0.2]))
    assert {leaf.dtype for leaf in jax.tree.leaves(params)} == {np.dtype("float32")}
