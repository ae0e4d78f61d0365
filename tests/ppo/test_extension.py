"""The extension interface, `target_kl` and `critic_obs`."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rlx
from tests.ppo.probes import MaskedBandit, Nim, make_bandit_ppo

KEY = jax.random.key(0)


class LabeledBandit(MaskedBandit):
    def step(self, key, cue, action):
        state, ts = super().step(key, cue, action)
        return state, ts.replace(info={"label": 3.0 * cue})


class PredictingNetwork(nn.Module):
    @nn.compact
    def __call__(self, obs, space):
        logits, value = rlx.networks.MLP(())(obs, space)
        return logits, value, {"prediction": nn.Dense(1)(obs["cue"])[..., 0]}


class LabelLoss(rlx.Extension):
    weight: float = 1.0
    info_keys = ("label",)

    def init_state(self, policy):
        return {"step_count": 0}

    def process_batch(self, state, policy, rollout, batch):
        state = {"step_count": state["step_count"] + batch.first.size}
        return state, batch.add_extras(**rollout.info), {"mean_cue": batch.obs["cue"].mean()}

    def compute_loss(self, policy, outputs, batch):
        error = jnp.square(outputs.extras["prediction"] - batch.extras["label"])
        return {"label_loss": self.weight * error}


def test_auxiliary_loss_trains_extra_output_in_weight_sweep():
    def run_training(weight):
        ppo = make_bandit_ppo(
            LabeledBandit(), network=PredictingNetwork(), extensions=[LabelLoss(weight)]
        )
        state, metrics = ppo.replace(learning_rate=0.05).train(KEY)
        obs = {"cue": 100.0 + jnp.eye(4), "on": jnp.ones(4, bool)}
        return state, metrics, ppo.policy(state).forward(obs)[0].extras["prediction"]

    states, metrics, predictions = jax.jit(jax.vmap(run_training))(np.array([0.0, 1.0]))
    np.testing.assert_allclose(predictions[1], [0, 3, 6, 9], atol=0.2)
    assert np.abs(predictions[0] - np.array([0, 3, 6, 9])).max() > 3
    assert (metrics["label_loss"][0] == 0).all()
    assert metrics["label_loss"][1, -1] < 0.05 < 5 < metrics["label_loss"][1, 0]
    np.testing.assert_allclose(metrics["mean_cue"], 100.25)  # not normalized
    assert states.extensions[0]["step_count"].tolist() == [8192, 8192]


class PlayerTerm(rlx.Extension):
    def compute_loss(self, policy, outputs, batch):
        ones = jnp.ones(batch.first.shape)
        terms = {"is_opponent_step": batch.extras["is_opponent"], "one": ones}
        return terms | {"loss_scale": policy.reward_scale * ones}

    def process_batch(self, state, policy, rollout, batch):
        batch = batch.add_extras(is_opponent=~rollout.turns.is_learner)
        return state, batch, {"batch_scale": policy.reward_scale}


def test_loss_terms_are_averaged_over_learner_steps_only():
    ppo = make_bandit_ppo(Nim(), opponents="random", extensions=PlayerTerm(), total_steps=1)
    metrics = ppo.train(KEY)[1]
    np.testing.assert_allclose([metrics["is_opponent_step"], metrics["one"]], [[0], [1]], atol=1e-6)
    np.testing.assert_allclose(metrics["loss_scale"], metrics["batch_scale"], rtol=1e-5)
    assert abs(metrics["batch_scale"][0] - 1) > 0.1


class SparseBoard(rlx.Env):
    action_space = rlx.spaces.Discrete(2)

    def reset(self, key):
        return 0, rlx.TimeStep(jax.nn.one_hot(0, 512), jnp.ones(2, bool))

    def step(self, key, state, action):
        return self.reset(key)


def test_extension_receives_plain_observations_on_sparse_board():
    shapes = []

    class ShapeRecorder(rlx.Extension):
        def process_batch(self, state, policy, rollout, batch):
            shapes.extend([rollout.obs.shape, batch.obs.shape])
            return state, batch, {}

        def compute_loss(self, policy, outputs, batch):
            shapes.extend([batch.obs.shape, outputs.logits.shape, outputs.value.shape])
            return {}

    jax.eval_shape(rlx.PPO(SparseBoard(), extensions=[ShapeRecorder()]).train, KEY)
    assert shapes == [(128, 16, 512), (128, 16, 512), (1, 512, 512), (1, 512, 2), (1, 512)]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"compute_loss": lambda *_: {"x": 0.0}}, r"'x' of Invalid.compute_loss .* \(1, 64\)"),
        ({"compute_loss": lambda *args: args[-1].value}, "must return a dict of arrays"),
        ({"compute_loss": lambda *args: {"entropy": args[-1].value}}, "unused name, not 'entropy'"),
        ({"process_batch": lambda *args: args[-1]}, r"must return \(state, batch, metrics\)"),
        ({"process_batch": lambda *args: (1.0, args[-1], {})}, "changed the shapes of its state"),
        ({"process_batch": lambda *args: (None, args[-1], {"x": args[-1].value})}, r"shape \(\)"),
        ({"process_batch": lambda *args: args[-1].add_extras(x=jnp.ones(3))}, "leading axes"),
        ({"info_keys": ("label",)}, "unknown key of ts.info in info_keys 'label'"),
        ({"info_keys": "label"}, "info_keys must be a tuple of strings"),
        ({"compute_loss": lambda *args: args[2].extras["x"]}, r"key 'x'; outputs.extras has \[\]"),
        ({"process_batch": lambda *args: args[3].info["x"]}, r"key 'x'; .* from info_keys"),
        ({"process_batch": lambda *args: (None, args[-1], {"steps": 3})}, "reserved metric name"),
        ({"compute_loss": lambda *args: {"episode_x": args[-1].value}}, "reserved metric name"),
        ({"process_batch": lambda *args: (None, args[-1]._replace(value=KEY[None]), {})}, "keep"),
        ({"reset_group_size": 5}, r"group size \(5\) must divide num_envs \(32\)"),
    ],
)
def test_invalid_extension_is_rejected_with_cause(members, message):
    extension = type("Invalid", (rlx.Extension,), members)()
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(make_bandit_ppo(extensions=[extension]).train, KEY)


def test_misspelled_method_is_rejected():
    with pytest.raises(TypeError, match="defines compute_losses: did you mean compute_loss"):
        type("Misspelled", (rlx.Extension,), {"compute_losses": lambda *_: {}})


def test_extension_class_is_rejected_in_place_of_instance():
    with pytest.raises(TypeError, match=r"instances of rlx\.Extension"):
        make_bandit_ppo(extensions=[LabelLoss])


def test_extension_classes_with_equal_fields_have_different_tree_structures():
    first, second = (type(name, (rlx.Extension,), {})() for name in "AB")
    assert jax.tree.structure(first) != jax.tree.structure(second)


def test_target_kl_equals_update_with_only_the_steps_below_it():
    settings = {"num_minibatches": 1, "optimizer": "sgd", "learning_rate": 1.0, "clip_epsilon": 9.0}
    ppo = make_bandit_ppo(num_epochs=1, **settings)
    state = ppo.init(KEY)

    @jax.jit
    def run_reference(state):
        """Take six single steps on one batch, and return the KL before each and the parameters."""
        inputs, _, rollout = rlx.ppo.update.collect_samples(ppo, state)
        batch = rlx.ppo.update.prepare_batch(ppo, state, rollout)[2]

        def take_step(state, _):
            result, metrics = rlx.ppo.update.optimize_policy(
                ppo, state, batch, inputs.minibatches, jnp.array(True)
            )
            return state.replace(params=result.params), (metrics["approx_kl"], result.params)

        return jax.lax.scan(take_step, state, length=6)[1]

    divergences, params = jax.device_get(run_reference(state))
    assert (np.diff(divergences) > 0).all()
    targets = np.array([divergences[1] / 2, divergences[2:4].mean(), 2 * divergences[-1]])
    update = jax.vmap(lambda x: ppo.replace(num_epochs=6, target_kl=x).update(state))
    states, metrics = jax.jit(update)(targets)
    assert metrics["gradient_steps"].tolist() == [1, 3, 6]
    expected = jax.tree.map(lambda x: x[[0, 2, 5]], params)
    chex.assert_trees_all_close(states.params, expected, atol=1e-5)
    expected_means = [divergences[:count].mean() for count in (2, 4, 6)]
    np.testing.assert_allclose(metrics["approx_kl"], expected_means, rtol=1e-3)


def test_schedule_reaches_zero_although_target_kl_skips_steps():
    schedule = optax.piecewise_constant_schedule(1.0, {32: 0.0})  # 0 from the third update on
    ppo = make_bandit_ppo(optimizer="sgd", learning_rate=schedule, target_kl=1e-9)
    states = [ppo.init(KEY)]
    for _ in range(3):
        state, metrics = ppo.update(states[-1])
        assert metrics["gradient_steps"] < 16 or len(states) == 3
        states.append(state)
    with pytest.raises(AssertionError):
        chex.assert_trees_all_equal(states[1].params, states[2].params)
    chex.assert_trees_all_equal(states[2].params, states[3].params)


class HiddenBonus(rlx.Env):
    """Two steps, of which the second is truncated. Each gives a bonus that `obs` does not show."""

    action_space = rlx.spaces.Discrete(1)

    def _observe(self, bonus, time):
        critic_obs = {"bonus": 1000 + bonus}
        ts = rlx.TimeStep(jnp.zeros(1), jnp.ones(1, bool), critic_obs=critic_obs)
        return (bonus, time), ts.replace(reward=bonus, truncated=time == 2)

    def reset(self, key):
        return self._observe(jax.random.rademacher(key, (), jnp.float32), 0)

    def step(self, key, state, action):
        return self._observe(state[0], state[1] + 1)


@pytest.mark.parametrize("network", [rlx.networks.MLP((16,)), rlx.networks.Recurrent(4, (16,))])
def test_critic_learns_value_from_critic_obs_across_truncations(network):
    ppo = make_bandit_ppo(HiddenBonus(), network=network, gamma=0.5, learning_rate_decay=1.0)
    policy = ppo.policy(ppo.train(KEY)[0])
    obs, memory = np.zeros((2, 1)), policy.initial_memory((2,))
    value = policy.value(obs, memory=memory, critic_obs={"bonus": np.array([999.0, 1001.0])})
    np.testing.assert_allclose(value, [-2, 2], atol=0.1)  # bonus / (1 - gamma)
    assert policy.step(KEY, obs, np.ones((2, 1), bool), memory)[0].tolist() == [0, 0]


def test_critic_obs_missing_from_step_is_rejected():
    class Inconsistent(HiddenBonus):
        def step(self, key, state, action):
            return state, super().step(key, state, action)[1].replace(critic_obs=None)

    with pytest.raises(ValueError, match="critic_obs must be set by both reset and step"):
        jax.eval_shape(rlx.PPO(Inconsistent()).init, KEY)
