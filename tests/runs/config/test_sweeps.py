import csv
import logging

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import rlx
from rlx.backend import get_backend
from rlx.backend.cpu import CpuBackend
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.trials import group_trials, make_trials
from rlx.runs.engine import memory
from rlx.runs.engine.compiled import CompiledGroup
from rlx.runs.engine.devices import choose_mesh
from rlx.runs.storage.metrics import get_next_boundary
from tests.runs.tiny import BATCH_SIZE, ENV, Corridor, assert_same_run, read_final_arrays

pytestmark = pytest.mark.usefixtures("without_curve")


def test_swept_trial_matches_standalone_trainer(swept_run):
    (trial,) = swept_run.find(seed=2, point={"shaping_scale": 1.0, "env.prize": 5.0})
    env = Corridor(prize=5.0)
    ppo = rlx.PPO(env, potential="cell", **env.preset)
    state, metrics = ppo.train(jax.random.key(2))

    # The same logits on raw observations near 100 show that the normalizer was restored too.
    obs = {"cell": 100.0 + np.arange(3.0), "time": np.arange(3.0)}
    np.testing.assert_allclose(
        swept_run.policy(trial).logits(obs), ppo.policy(state).logits(obs), atol=1e-4
    )
    rows = [row for row in swept_run.metrics() if row["lane"] == trial]
    assert sum(row["episodes"] for row in rows) == metrics["episodes"].sum()
    assert rows[0]["entropy"] == pytest.approx(float(metrics["entropy"][:3].mean()), abs=1e-5)
    assert len(np.unique(read_final_arrays(swept_run)["params.Dense_0.kernel"], axis=0)) == 12


def test_metrics_have_labeled_rows_for_each_seed(swept_run):
    point = {"shaping_scale": 0.0, "env.prize": 5.0}
    rows = [(row["seed"], row["steps"]) for row in swept_run.metrics() if row["sweep"] == point]
    assert rows == [(seed, steps) for steps in (96, 160, 256, 320) for seed in range(3)]


def test_swept_policy_acts_legally_on_unbatched_observation(swept_run):
    _, ts = swept_run.env.reset(jax.random.key(0))
    obs = jax.tree.map(np.float32, ts.obs)
    policy = swept_run.policy(swept_run.best())
    assert policy.logits(obs).argmax() == 2  # the illegal action
    assert policy.greedy(obs, ts.mask).tolist() == 1


def test_summarize_returns_one_result_per_point(swept_run):
    results = rlx.runs.summarize(swept_run)
    assert [(r.point["shaping_scale"], r.point["env.prize"], r.seeds) for r in results] == [
        (scale, prize, 3) for scale in (0, 1) for prize in (1, 5)
    ]
    last = [row["episode_return"] for row in swept_run.metrics()[-12:]]
    for index, result in enumerate(results):
        returns = last[3 * index :][:3]
        assert result.final_return == pytest.approx(np.mean(returns))
        assert (
            min(returns) - 1e-9
            <= result.low
            <= result.final_return
            <= result.high
            <= max(returns) + 1e-9
        )
        assert result.best_lane == 3 * index + np.argmax(returns)
    with (swept_run.path / "summary.csv").open() as file:
        saved = [float(row["final_return"]) for row in csv.DictReader(file)]
    assert saved == [result.final_return for result in results]


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=20))
def test_interquartile_mean_matches_scipy(values):
    expected = scipy.stats.trim_mean(values, 0.25)
    assert rlx.runs.interquartile_mean(values) == pytest.approx(expected, abs=1e-9)


def test_confidence_interval_matches_scipy():
    values = np.random.default_rng(1).normal(size=30)
    expected = scipy.stats.bootstrap(
        (values,), lambda x, axis: scipy.stats.trim_mean(x, 0.25, axis), method="percentile", rng=0
    )
    np.testing.assert_allclose(rlx.runs.interval(values), expected.confidence_interval, atol=0.04)


@given(st.integers(1, 200), st.integers(1, 300))
def test_get_next_boundary_gives_requested_count_and_ends_at_last_update(updates, points):
    boundaries = {get_next_boundary(update, updates, points) for update in range(updates)}
    assert len(boundaries) == min(updates, points) and max(boundaries) == updates


def test_group_trials_splits_only_on_static_settings():
    sweep = {"num_epochs": [1, 2], "gamma": [0.9, 0.99], "env.prize": [1, 2.5]}
    groups = group_trials(make_trials(resolve_config({"env": ENV, "seeds": 2, "sweep": sweep})))
    assert [[trial.number for trial in group] for group in groups] == [[*range(8)], [*range(8, 16)]]


def test_compile_to_fit_reduces_vmap_size_until_memory_suffices(monkeypatch):
    config = resolve_config({"env": ENV, "seeds": 64, "devices": 1})
    (group,) = group_trials(make_trials(config))
    mesh = choose_mesh(config, group)
    monkeypatch.setattr(CompiledGroup, "_compile_programs", lambda *_: None)
    monkeypatch.setattr(CompiledGroup, "peak_bytes", property(lambda self: self.vmap_size * 10**6))
    assert memory.compile_to_fit(group, mesh, 64 * 10**6).vmap_size == 64
    assert (
        memory.compile_to_fit(group, mesh, 64 * 10**6, CpuBackend.max_trial_batch_size).vmap_size
        == 16
    )
    assert 5 <= memory.compile_to_fit(group, mesh, 10 * 10**6).vmap_size <= 10
    with pytest.raises(ValueError, match=r"needs at least .* raise num_minibatches"):
        memory.compile_to_fit(group, mesh, 10**6 - 1)


def test_memory_and_compilations_do_not_grow_with_run_length(caplog):
    # JAX's jit cache does not distinguish lowering rules, which change the memory plan. A local
    # class ensures that neither program comes from another test, and both use the same rules.
    class UncachedCorridor(Corridor):
        pass

    def compile_group(total_steps):
        config = resolve_config({"env": ENV, "total_steps": total_steps})
        (trial,) = make_trials(config)
        group = [trial._replace(ppo=trial.ppo.replace(env=UncachedCorridor()))]
        with get_backend().override_lowerings():
            return CompiledGroup(group, choose_mesh(config, group), 1)

    short, long = compile_group(10 * BATCH_SIZE), compile_group(2**32)
    assert 0 < short.peak_bytes == long.peak_bytes
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        state = long.init_state()
        for count in (1, 7, 2):
            state, _ = long.start_updates(state, count)
        assert long.copy_to_host(state)["update"] == 10
    assert "Compiling" not in caplog.text


def test_runs_that_differ_only_in_leaves_compile_once(finished_run, tmp_path, caplog):
    rlx.runs.train(ENV, tmp_path / "first", quiet=True, log_points=4)
    numbers = {"seed": 3, "learning_rate": 0.0, "gamma": 0.5, "env_args": {"prize": 7.0}}
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        other = rlx.runs.train(ENV, tmp_path / "other", quiet=True, **numbers)
    assert "XLA compilation" not in caplog.text
    assert_same_run(tmp_path / "first", finished_run)
    first, last = (other.policy(checkpoint=other.checkpoints()[index]).params for index in (0, -1))
    jax.tree.map(
        np.testing.assert_array_equal, first, last
    )  # learning_rate=0.0 applied, although the program is shared


def test_nan_stops_only_its_trials_while_others_train_in_batches(
    swept_run, tmp_path, monkeypatch, caplog, capsys
):
    monkeypatch.setattr(memory, "plan_vmap_size", lambda *_: 4)
    sweep = {"env.poison_age": [-1, 45]}  # a step of the sixth update
    with pytest.raises(rlx.TrainingError, match="non-finite reward in update 6 of seed 0 with env"):
        rlx.runs.train(ENV, tmp_path, seeds=3, sweep=sweep, log_points=4, devices=1)
    assert "the others continue" in caplog.text and "3 trials at a time" in capsys.readouterr().out

    run = rlx.runs.load(tmp_path)
    assert [row["steps"] for row in run.metrics() if row["lane"] == 3] == [96, 160]
    for seed in range(3):  # the first trials of `swept_run` scale their potential by 0
        for trial, steps in ((seed, None), (3 + seed, 5 * BATCH_SIZE)):
            policies = run.policy(trial), swept_run.policy(seed, steps)
            np.testing.assert_allclose(
                *(p.params["Dense_0"]["kernel"] for p in policies), atol=1e-4
            )


def test_failed_run_keeps_last_finite_parameters_and_resumes_after_edit(finished_run, tmp_path):
    with pytest.raises(rlx.TrainingError, match=r"non-finite reward in update 8 of seed 0$"):
        rlx.runs.train(ENV, tmp_path, env_args={"poison_age": 60}, log_points=4, quiet=True)
    assert rlx.runs.load(tmp_path).checkpoints() == [96, 160, 7 * BATCH_SIZE]
    assert np.isfinite(read_final_arrays(tmp_path)["params.Dense_0.kernel"]).all()

    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("poison_age = 60", ""))
    assert rlx.runs.resume(tmp_path, quiet=True).metrics() == finished_run.metrics()
