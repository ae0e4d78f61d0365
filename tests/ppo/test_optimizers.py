import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rlx
from rlx.ppo.gradient_steps import OptimizationState, run_gradient_steps
from rlx.ppo.optimizers import FactorySpec, compute_eval_params, make_optimizer, make_schedule
from tests.ppo.probes import MaskedBandit, make_bandit_ppo, make_scripted_env, make_scripted_ppo

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
PARAMS = {"kernel": jnp.asarray(RNG.normal(size=(16, 16))), "bias": jnp.ones(16)}
DATA = jnp.asarray(RNG.normal(size=(1, 6, 16)))
MINIBATCHES = jnp.arange(6).reshape(3, 2)


def compute_squared_error(params, x):
    return jnp.square(x @ params["kernel"] + params["bias"]).mean()


def optimize_params(compute_loss, optimizer, initial, minibatches, **options):
    def compute_sample_loss(params, minibatch):
        zeros = jnp.zeros(minibatch.first.shape)
        return compute_loss(params, minibatch.obs), {"value_loss": zeros, "approx_kl": zeros}

    fields = dict.fromkeys(rlx.ppo.Batch._fields) | {"obs": DATA, "first": DATA[..., 0] > 0}
    inputs = optimizer, initial, rlx.ppo.Batch(**fields), minibatches
    return run_gradient_steps(compute_sample_loss, *inputs, **options)[0]


@pytest.mark.parametrize(
    "optimizer",
    [
        make_optimizer("muon", 0.1),
        optax.adamw(0.1, weight_decay=1, mask={"kernel": True, "bias": False}),
    ],
)
def test_gradient_steps_match_optax_and_skip_failed_run(optimizer):
    params, state = PARAMS, optimizer.init(PARAMS)
    start = OptimizationState(params, state, jnp.array(True))
    take_steps = jax.jit(
        lambda start: optimize_params(
            compute_squared_error, optimizer, start, MINIBATCHES, max_grad_norm=1e9
        )
    )
    for rows in MINIBATCHES:
        gradient = jax.jit(jax.grad(compute_squared_error))(params, DATA[:, rows])
        updates, state = jax.jit(optimizer.update)(gradient, state, params)
        params = optax.apply_updates(params, updates)
    chex.assert_trees_all_close(take_steps(start).params, params, atol=1e-4)
    failed = start._replace(is_finite=jnp.array(False))
    chex.assert_trees_all_equal(take_steps(failed), failed)


def test_optimizer_factory_allows_learning_rate_sweep():
    def run_training(rate):
        return make_bandit_ppo(optimizer=optax.adamw, learning_rate=rate).train(KEY)[1][
            "episode_return"
        ][-1]

    constant, learning = jax.jit(jax.vmap(run_training))(jnp.array([0.0, 1e-2]))
    assert constant < 0.5 < 0.95 < learning


def test_schedule_counts_gradient_steps():
    ppo = make_scripted_ppo(make_scripted_env([1, 2]), 2, total_steps=6, num_epochs=2)
    scheduled = ppo.replace(learning_rate=optax.linear_schedule(0.6, 0.0, 6))
    state, metrics = scheduled.train(KEY)
    np.testing.assert_allclose(metrics["learning_rate"], [0.6, 0.4, 0.2], rtol=1e-5)
    with pytest.raises(ValueError, match="decayed to 0"):
        scheduled.update(state)
    named = ppo.replace(learning_rate=0.4, schedule="cosine")
    np.testing.assert_allclose(named.train(KEY)[1]["learning_rate"], [0.4, 0.3, 0.1], rtol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("linear", [1, 0.95, 0]),
        ("warmup-cosine", [0, 1, 0]),
        (FactorySpec("exponential_decay", (("decay_rate", 0.1),)), [1, 0.1**0.05, 0.1]),
    ],
)
def test_named_schedule_spans_run(schedule, factors):
    np.testing.assert_allclose(
        make_schedule(schedule, 100)(jnp.array([0, 5, 100])), factors, atol=1e-6
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamww"}, "did you mean 'adamw'"),
        ({"optimizer": FactorySpec("adamw", (("decay", 1),))}, "did you mean 'weight_decay'"),
        ({"optimizer": "lbfgs"}, "only gradients"),
        ({"optimizer": optax.polyak_sgd()}, "only gradients"),
        ({"optimizer": "rprop", "schedule": "cosine"}, "not a schedule"),
        ({"optimizer": optax.sm3, "learning_rate": lambda step: 0.1}, "not a schedule"),
        ({"schedule": "cosine", "learning_rate_decay": 0.5}, "learning_rate_decay has no effect"),
        ({"learning_rate": lambda step: 0.1, "learning_rate_decay": 0.5}, "decay has no effect"),
        ({"optimizer": "rprop", "learning_rate_decay": 0.5}, "decay has no effect with rprop"),
        ({"optimizer": optax.sgd(0.1), "learning_rate": 0.2}, "learning_rate has no effect"),
        ({"optimizer": optax.sgd(0.1), "learning_rate_decay": 0.5}, "decay has no effect"),
        ({"optimizer": optax.sgd(0.1), "schedule": "cosine"}, "schedule has no effect"),
        (
            {"schedule": FactorySpec("linear", (("end_value", -1),))},
            "end_value must be .* at least 0",
        ),
        ({"schedule": FactorySpec("linear", (("transition_steps", 0),))}, "must be above 0"),
        ({"schedule": FactorySpec("constant", (("value", 0),))}, "is 0 in all 784 gradient steps"),
        ({"learning_rate": optax.linear_schedule(1.0, -1.0, 100)}, "-0.02 at gradient step 51"),
        ({"schedule": "exponential_decay"}, "needs a value for decay_rate"),
        ({"schedule": optax.constant_schedule(1.0)}, "as the learning_rate"),
    ],
)
def test_invalid_optimizer_or_schedule_is_rejected_with_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(rlx.PPO(MaskedBandit(), **settings).train, KEY)


def test_type_error_inside_optimizer_is_not_replaced():
    def apply_faulty_update(gradient, state, params):
        return len(None)

    optimizer = optax.GradientTransformation(lambda params: (), apply_faulty_update)
    with pytest.raises(TypeError, match="NoneType"):
        make_optimizer(optimizer, 0.1).init(PARAMS)


def test_sweep_of_ignored_learning_rate_is_rejected():
    ppo = rlx.PPO(MaskedBandit(), optimizer=optax.sgd(0.1))
    with pytest.raises(ValueError, match="learning_rate has no effect"):
        jax.vmap(lambda rate: ppo.replace(learning_rate=rate).train(KEY))(jnp.ones(2))
    jax.eval_shape(lambda ppo: ppo.replace(gamma=0.5).init(KEY), ppo)  # here all leaves are traced


class BanditWithDecay(MaskedBandit):
    preset = property(lambda self: {"learning_rate": 0.4, "learning_rate_decay": 0.9})


def test_schedule_or_optimizer_replaces_preset_values():
    env = BanditWithDecay()
    ppo = rlx.PPO(env, **env.preset, total_steps=6, num_envs=1, rollout_length=2, num_minibatches=1)
    metrics = ppo.replace(schedule="cosine").train(KEY)[1]
    np.testing.assert_allclose(metrics["learning_rate"], [0.4, 0.3, 0.1], rtol=1e-5)
    jax.eval_shape(ppo.replace(optimizer=optax.sgd(0.1)).init, KEY)


@pytest.mark.parametrize("step_count", [1, 2, 19, 20, 41])
@pytest.mark.parametrize("name", ["warmup_constant", "warmup_cosine"])
def test_warmup_reaches_peak_in_short_run(name, step_count):
    assert make_schedule(name, step_count)(step_count // 20) == pytest.approx(1)


@pytest.mark.parametrize(("adam_weight_decay", "bias_factor"), [(None, 0.95), (0.0, 1), (2, 0.8)])
def test_muon_decays_every_parameter(adam_weight_decay, bias_factor):
    arguments = ("weight_decay", 0.5), ("adam_weight_decay", adam_weight_decay)
    optimizer = make_optimizer(FactorySpec("muon", arguments), 0.1)
    zero_gradient = jax.tree.map(jnp.zeros_like, PARAMS)
    updates, _ = jax.jit(optimizer.update)(zero_gradient, optimizer.init(PARAMS), PARAMS)
    expected = {"kernel": 0.95 * PARAMS["kernel"], "bias": bias_factor * PARAMS["bias"]}
    chex.assert_trees_all_close(optax.apply_updates(PARAMS, updates), expected, rtol=1e-5)


def test_eval_params_are_mean_of_schedule_free_iterates():
    optimizers = {"free": optax.contrib.schedule_free_sgd(0.1), "plain": optax.sgd(0.1)}
    optimizer = optax.chain(optax.partition(optimizers, {"a": "free", "b": "plain"}))
    params = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    state = optimizer.init(params)
    for _ in range(3):  # the iterates are -0.1, -0.2 and -0.3
        updates, state = optimizer.update({"a": jnp.ones(()), "b": jnp.ones(())}, state, params)
        params = optax.apply_updates(params, updates)
    assert compute_eval_params(state, params) == pytest.approx({"a": -0.2, "b": -0.3}, rel=1e-5)


@pytest.mark.parametrize(("is_separate", "norms"), [(True, (1.0, 0.5)), (False, (0.9988, 0.0499))])
def test_gradient_clipping_is_separate_or_joint(is_separate, norms):
    def compute_loss(params, _):
        return 10 * params["actor"] + 0.5 * params["critic"]

    params, optimizer = {"actor": jnp.zeros(()), "critic": jnp.zeros(())}, optax.sgd(1.0)
    start = OptimizationState(params, optimizer.init(params), jnp.array(True))
    end = optimize_params(
        compute_loss,
        optimizer,
        start,
        MINIBATCHES[:1],
        max_grad_norm=1.0,
        clip_separately=is_separate,
    )
    np.testing.assert_allclose([-end.params["actor"], -end.params["critic"]], norms, atol=1e-4)


def test_gradient_of_any_shape_is_clipped_to_float64_norm():
    shapes = (), (0,), (7,), (64, 80), (90, 50), (4099,)
    slopes = {str(shape): np.random.default_rng(1).normal(size=shape) for shape in shapes}
    norm = np.sqrt(sum(np.square(x).sum() for x in slopes.values()))

    def compute_loss(params, _):
        return sum((params[name] * x).sum() for name, x in slopes.items())

    params, optimizer = jax.tree.map(jnp.zeros_like, slopes), optax.sgd(1.0)
    start = OptimizationState(params, optimizer.init(params), jnp.array(True))
    end = optimize_params(compute_loss, optimizer, start, MINIBATCHES[:1], max_grad_norm=2.0)
    chex.assert_trees_all_close(
        end.params, jax.tree.map(lambda x: -2 * x / norm, slopes), rtol=1e-5
    )
