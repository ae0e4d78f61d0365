import chex
import jax
import numpy as np
import optax
import pytest

import rlx
from rlx.cli import main
from rlx.ppo.optimizers import make_optimizer
from rlx.runs.config.building import build_trainer
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.trials import make_trials
from tests.runs.tiny import BATCH_SIZE, ENV, Corridor, edit_config, read_final_arrays

pytestmark = pytest.mark.usefixtures("without_curve")


def make_scaled_sgd(learning_rate, factor=0.5) -> optax.GradientTransformation:
    return optax.sgd(factor * learning_rate)


def test_sweep_with_named_optimizer_and_schedule_resumes_exactly(tmp_path):
    flags = ["train", ENV, "--optimizer=muon", "--optimizer-arg=weight_decay=0.1", "--quiet"]
    flags += ["--schedule=warmup_cosine", "--sweep=learning_rate=0.01,0.02", "--devices=1"]
    flags += ["--network=mlp", "--network-arg=hidden=16,16"]
    assert main([*flags, f"--out={tmp_path}/uninterrupted"]) == 0
    assert main([*flags, f"--out={tmp_path}/resumed", f"--stop-at={3 * BATCH_SIZE}"]) == 0
    resumed = rlx.runs.resume(tmp_path / "resumed", quiet=True)
    chex.assert_trees_all_equal(
        read_final_arrays(resumed), read_final_arrays(tmp_path / "uninterrupted")
    )
    edit_config(resumed, "num_epochs = ", "num_epochs = 1")
    with pytest.raises(ValueError, match="num_epochs has changed"):  # it would shift the schedule
        rlx.runs.resume(resumed)
    assert any("muon" in name for name in read_final_arrays(resumed))


@pytest.mark.parametrize(
    ("source", "name"), [(optax.adamw, "optax.adamw"), (make_scaled_sgd, ":make_scaled_sgd")]
)
def test_resolve_config_stores_optimizer_function_by_name(source, name):
    config = resolve_config({}, {"env": ENV, "optimizer": source})
    assert config.optimizer.endswith(name)
    assert make_optimizer(build_trainer(config).optimizer, 0.1).init({})


@pytest.mark.parametrize("swept_weight_decay", [False, True])
def test_optimizer_sweep_passes_each_argument_to_optimizers_that_accept_it(swept_weight_decay):
    sweep = {"optimizer": ["adam", "adamw", f"{__name__}:make_scaled_sgd"]}
    sweep |= {"optimizer.weight_decay": [0.5]} if swept_weight_decay else {}
    arguments = {"b1": 0.8, "factor": 0.25} | ({} if swept_weight_decay else {"weight_decay": 0.5})
    config = resolve_config({"env": ENV, "sweep": sweep, "optimizer_args": arguments})
    assert [dict(trial.ppo.optimizer.arguments) for trial in make_trials(config)] == [
        {"b1": 0.8},
        {"b1": 0.8, "weight_decay": 0.5},
        {"factor": 0.25},
    ]


def make_user_muon(learning_rate, beta=0.9) -> optax.GradientTransformation:
    return optax.sgd(learning_rate, beta)


def test_optimizer_sweep_matches_arguments_by_signature_not_by_name():
    sweep = {"optimizer": ["muon", f"{__name__}:make_user_muon"]}
    arguments = {"beta": 0.5, "adam_weight_decay": 0.1}
    config = resolve_config({"env": ENV, "sweep": sweep, "optimizer_args": arguments})
    actual = [dict(trial.ppo.optimizer.arguments) for trial in make_trials(config)]
    assert actual == [arguments, {"beta": 0.5}]


def test_optimizer_sweep_rejects_argument_that_no_optimizer_accepts(tmp_path):
    sweep = {"optimizer": ["adamw", "lion"]}
    with pytest.raises(ValueError, match="did you mean 'weight_decay'"):
        rlx.runs.train(ENV, tmp_path, sweep=sweep, optimizer_args={"weight_decy": 0.1})


def test_build_trainer_rejects_arbitrary_callable_as_optimizer():
    with pytest.raises(
        ValueError, match=r"needs the return annotation `-> optax\.GradientTransformation`"
    ):
        build_trainer(resolve_config({"env": ENV, "optimizer": "builtins:print"}))


def test_schedule_replaces_preset_decay_also_in_repeated_run(tmp_path):
    options = {"total_steps": 4 * BATCH_SIZE, "schedule": "linear", "quiet": True}
    run = rlx.runs.train(ENV, tmp_path / "run", **options)
    rates = [row["learning_rate"] for row in run.metrics()]
    np.testing.assert_allclose(rates, [0.05, 0.0375, 0.025, 0.0125], rtol=1e-5)
    repeated = rlx.runs.train(out=tmp_path / "new", config=run.path / "config.toml", quiet=True)
    assert repeated.metrics() == run.metrics()
    edit_config(run, "learning_rate_decay = 0.5", "learning_rate_decay = 0.25")
    with pytest.raises(ValueError, match="learning_rate_decay has no effect"):
        rlx.runs.resume(run)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--schedule=linear --schedule-arg=end_value=-1", "end_value must be finite and at least"),
        ("--schedule=cosine --sweep=schedule.alpha=0,-0.1", "alpha must be finite and at least"),
        ("--schedule=cosine --optimizer=sm3", "not a schedule"),
        ("--schedule=cosine --optimizer=rprop", "not a schedule"),
    ],
)
def test_train_command_reports_invalid_schedule_in_one_line(flags, message, tmp_path, capsys):
    assert main(["train", ENV, "--devices=1", f"--out={tmp_path}/run", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("optimizer", ["schedule_free_adamw", optax.contrib.schedule_free_sgd(0.1)])
def test_schedule_free_policy_has_the_evaluation_parameters(optimizer, tmp_path):
    ppo = rlx.PPO(Corridor(), **Corridor().preset, optimizer=optimizer)
    state = ppo.update(ppo.init(jax.random.key(0)))[0]
    expected = optax.contrib.schedule_free_eval_params(state.opt_state, state.params)
    assert optax.tree.norm(optax.tree.sub(expected, state.params)) > 1e-4
    chex.assert_trees_all_close(ppo.policy(state).params, expected, atol=1e-6)
    run = rlx.runs.load(rlx.runs.save(tmp_path / "run", ppo, state))
    chex.assert_trees_all_close(run.policy().params, expected, atol=1e-6)
