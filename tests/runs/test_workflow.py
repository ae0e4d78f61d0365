"""Imitation, warm starts, comparison with baselines, validation and saving from Python."""

import csv
import json
import os
import shutil
import subprocess
import sys

import chex
import jax
import numpy as np
import optax
import pytest

import rlx
from rlx.cli import main
from rlx.runs.engine.validation import Validator
from rlx_envs.jobshop import DISPATCH_RULES
from tests.envs.jobshop.validator import compute_rule_makespan, format_shop, make_random_shop
from tests.runs.tiny import (
    BATCH_SIZE,
    ENV,
    Corridor,
    assert_same_run,
    edit_config,
    read_final_arrays,
)

pytestmark = pytest.mark.usefixtures("without_curve")

KEY = jax.random.key(0)
SHOPS = [make_random_shop(seed, 5, 3) for seed in range(3)]
SHORT_RUN = {"num_envs": 8, "rollout_length": 9, "total_steps": 288, "quiet": True}


@pytest.fixture(scope="module")
def imitation_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shops")
    size = {"jobs": 3, "machines": 3}
    return rlx.runs.train(
        "JobShop",
        directory / "run",
        env_args=size,
        imitate="SPT",
        network_args={"hidden": (16,)},
        imitation_steps=15_000,
        **SHORT_RUN,
    )


@pytest.fixture
def instance_directory(tmp_path):
    (tmp_path / "set").mkdir()
    for index, shop in enumerate(SHOPS):
        (tmp_path / "set" / f"={index}.txt").write_text(format_shop(shop))
    return tmp_path / "set"


def test_imitation_starts_near_teacher_return(imitation_run):
    result = rlx.runs.compare(imitation_run, ["SPT", "random"], episodes=300)
    policy, teacher, random = (returns.mean() for returns in result.returns.values())
    assert policy - random > 0.8 * (teacher - random) > 0
    assert imitation_run.metrics()[0]["steps"] == 72


def test_init_from_transfers_to_larger_instance_and_resumes_exactly(imitation_run, tmp_path):
    options = SHORT_RUN | {"env_args": {"jobs": 5, "machines": 3}, "init_from": imitation_run.path}
    finished_run = rlx.runs.train("JobShop", tmp_path / "uninterrupted", **options)
    stopped_run = rlx.runs.train("JobShop", tmp_path / "stopped", stop_at=72, **options)
    assert finished_run.config.network_args == {"hidden": (16,)}
    chex.assert_trees_all_close(
        stopped_run.policy().params, imitation_run.policy().params, atol=0.02
    )
    assert_same_run(rlx.runs.resume(stopped_run, quiet=True), finished_run)


def test_eval_runs_each_agent_on_instance_files_and_arrays(
    imitation_run, instance_directory, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(instance_directory, tmp_path / "shops"))
    (tmp_path / "shops/README.md").write_text("3 shops of last week")
    rules = [f"--baseline={rule}" for rule in DISPATCH_RULES]
    flags = ["--best-of=8", f"--csv={tmp_path}/out.csv", "--json", "--instances", "."]
    assert main(["eval", str(imitation_run.path), *rules, *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    for rule in DISPATCH_RULES:
        assert report["returns"][rule] == [-compute_rule_makespan(shop, rule) for shop in SHOPS]
    differences = np.subtract(report["returns"]["policy"], report["returns"]["MWKR"])
    radius = 4.3027 * differences.std(ddof=1) / np.sqrt(3)
    np.testing.assert_allclose(
        report["players"][2]["lead_interval"],
        differences.mean() + np.array([-radius, radius]),
        rtol=1e-3,
    )
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [float(row["policy"]) for row in rows] == report["returns"]["policy"]
    assert rows[0]["instance"] == "'=0.txt"

    np.savez(
        tmp_path / "set.npz", machine=np.array(SHOPS)[..., 0], duration=np.array(SHOPS)[..., 1]
    )
    from_arrays = rlx.runs.compare(imitation_run, instances=[tmp_path / "set.npz"], best_of=8)
    assert from_arrays.returns["policy"].tolist() == report["returns"]["policy"]


class ArgmaxBandit(rlx.Env):
    instance: dict
    max_value: float
    action_space = rlx.spaces.Discrete(3)
    named_players = property(
        lambda self: {"top": lambda key, obs, mask: self.instance["v"].argmax()}
    )

    def reset(self, key):
        return 0, rlx.TimeStep(0.0, np.ones(3, bool))

    def step(self, key, state, action):
        reward = jax.numpy.asarray(self.instance["v"])[action] / self.max_value
        return 0, self.reset(key)[1].replace(reward=reward, terminated=True)


def make_bandit(instance=None) -> rlx.Env:
    instance = instance or {"v": np.ones(3)}
    return ArgmaxBandit(instance, instance["v"].max())


def test_compare_builds_each_instance_with_its_own_named_agents(tmp_path):
    env = rlx.make(f"{__file__}:make_bandit")
    ppo = rlx.PPO(env, network=rlx.networks.MLP(()))
    run = rlx.runs.save(tmp_path / "run", ppo, ppo.init(KEY))
    result = rlx.runs.compare(run, "top", instances={"v": np.diag([1.0, 5.0, 9.0])})
    assert result.returns["top"].tolist() == [1, 1, 1]


def test_train_rejects_source_inside_run_directory(imitation_run, tmp_path):
    shutil.copytree(imitation_run.path, untrusted := tmp_path / "untrusted")
    shutil.copytree(imitation_run.path, untrusted / "sub")
    edit_config(untrusted, 'init_from = "None"', f'init_from = "{untrusted}/sub"')
    with pytest.raises(ValueError, match="is inside the run directory"):
        rlx.runs.train(out=tmp_path / "new", config=untrusted / "config.toml")


def test_validation_preserves_training_and_selects_best_checkpoint(tmp_path, monkeypatch):
    scores, score_trials = iter([1.0, 9.0, 2.0, 3.0, 4.0]), Validator.score_trials
    monkeypatch.setattr(
        Validator,
        "score_trials",
        lambda *args: {0: score_trials(*args)[0] | {"validation_return": next(scores)}},
    )
    options = {"total_steps": 10 * BATCH_SIZE, "milestones": 0, "quiet": True}
    unvalidated = rlx.runs.train(ENV, tmp_path / "unvalidated", **options)
    rlx.runs.train(
        ENV, tmp_path / "run", validate=True, validation_points=5, stop_at=5 * BATCH_SIZE, **options
    )
    run = rlx.runs.resume(tmp_path / "run", quiet=True)
    chex.assert_trees_all_equal(
        {name: read_final_arrays(run)[name] for name in read_final_arrays(unvalidated)},
        read_final_arrays(unvalidated),
    )
    logged = {
        row["update"]: row["validation_return"]
        for row in run.metrics()
        if "validation_return" in row
    }
    assert logged == {2: 1, 4: 9, 6: 2, 8: 3, 10: 4}
    assert run.checkpoints() == [4 * BATCH_SIZE, 8 * BATCH_SIZE, 10 * BATCH_SIZE]
    chex.assert_trees_all_equal(run.policy().params, run.policy(0, 4 * BATCH_SIZE).params)


def test_validation_evaluates_instances_greedily(imitation_run, instance_directory, tmp_path):
    options = SHORT_RUN | {
        "env_args": imitation_run.config.env_args,
        "network_args": {"hidden": (16,)},
    }
    run = rlx.runs.train(
        "JobShop", tmp_path / "run", validation_instances=[instance_directory], **options
    )
    returns = rlx.runs.compare(run, instances=instance_directory, greedy=True).returns["policy"]
    np.testing.assert_allclose(run.validated(0)[0], returns.mean(), rtol=1e-6)


def test_save_writes_resumable_run(tmp_path):
    ppo = rlx.PPO(Corridor(), **Corridor().preset | {"total_steps": 2 * BATCH_SIZE})
    state = ppo.update(ppo.init(KEY))[0]
    run = rlx.runs.load(rlx.runs.save(tmp_path / "run", ppo, state))
    chex.assert_trees_all_equal(run.policy().params, state.params)
    resumed = rlx.runs.resume(run, quiet=True)
    chex.assert_trees_all_close(resumed.policy().params, ppo.update(state)[0].params, atol=1e-6)
    with pytest.raises(FileExistsError):
        rlx.runs.save(tmp_path / "run", ppo, state)


def test_save_and_restore_support_unnamed_components(tmp_path):
    unnamed = {"potential": lambda state: 1.0 * state.cell, "optimizer": optax.sgd(0.1, 0.9)}
    ppo = rlx.PPO(Corridor(), **Corridor().preset | unnamed)
    state = ppo.update(ppo.init(KEY))[0]
    path = rlx.runs.save(tmp_path / "run", ppo, state)
    chex.assert_trees_all_equal(rlx.runs.restore(path, ppo), state)
    assert rlx.runs.evaluate(path, 4)["episodes"] == 4
    with pytest.raises(ValueError, match="resume it in Python"):
        rlx.runs.resume(path)


def test_save_stores_opponents_and_extension_of_unguarded_script(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import jax, rlx\n"
        "from tests.multiplayer.nim import Nim\n"
        "class Local(rlx.Extension): pass\n"
        "ppo = rlx.PPO(Nim(), opponents=['self', 'random'], extensions=[Local()], num_envs=4)\n"
        "shapes = jax.eval_shape(ppo.init, jax.random.key(0))\n"
        "state = jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), shapes)\n"
        f"rlx.runs.save({str(tmp_path / 'run')!r}, ppo, state)\n"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, script], check=True, env=env, timeout=300)
    run = rlx.runs.load(tmp_path / "run")
    assert (run.config.opponents, run.config.extensions) == (("self", "random"), ("unnamed",))
    assert run.policy().greedy(np.zeros(11), np.array([False, True])) == 1


def test_save_rejects_ppo_subclass(tmp_path):
    class CustomPPO(rlx.PPO):
        pass

    ppo = CustomPPO(Corridor(), **Corridor().preset)
    with pytest.raises(TypeError, match="not the subclass CustomPPO"):
        rlx.runs.save(tmp_path / "run", ppo, None)
    assert not (tmp_path / "run").exists()
