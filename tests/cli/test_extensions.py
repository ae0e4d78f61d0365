"""A user-defined extension and a privileged critic, from the command line."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.backend.cpu.cores import count_usable_cores
from rlx.cli import main
from tests.runs.tiny import (
    BATCH_SIZE,
    ENV,
    Corridor,
    assert_same_run,
    make_child_env,
    read_final_arrays,
    run_python,
)

pytestmark = pytest.mark.usefixtures("without_curve")

EXTENSION_SOURCE = """
import jax.numpy as jnp
import rlx

class ValuePenalty(rlx.Extension):
    weight: float = 1.0

    def init_state(self, policy):
        return {"initial_kernel": policy.params["Dense_0"]["kernel"], "count": jnp.int32(0)}

    def process_batch(self, state, policy, rollout, batch):
        drift = jnp.abs(policy.params["Dense_0"]["kernel"] - state["initial_kernel"]).sum()
        state = state | {"count": state["count"] + 1}
        return state, batch, {"batch_count": state["count"], "kernel_drift": drift}

    def compute_loss(self, policy, outputs, batch):
        return {
            "value_penalty": self.weight * (outputs.value - 5) ** 2,
            "constant_term": jnp.full_like(outputs.value, self.weight),
        }
"""
KERNEL = "params.Dense_0.kernel"


@pytest.fixture(scope="module")
def extension_flags(tmp_path_factory):
    file = tmp_path_factory.mktemp("extension") / "penalty.py"
    file.write_text(EXTENSION_SOURCE)
    return [f"--extension={file}:ValuePenalty", "--log-points=10", "--milestones=1"]


@pytest.fixture(scope="module")
def extension_run(extension_flags, tmp_path_factory):
    """A run of 10 updates with weight=2. Tests must not modify it."""
    path = tmp_path_factory.mktemp("extension_run")
    assert main(["train", ENV, *extension_flags, "--extension-arg=weight=2", f"--out={path}"]) == 0
    return rlx.runs.load(path)


def read_extension_array(run, field):
    return read_final_arrays(run)[f"extensions.0.{field}"]


def test_extension_metrics_are_logged_and_plotted(extension_run):
    rows = extension_run.metrics()
    assert [row["batch_count"] for row in rows] == list(range(1, 11))
    assert rows[0]["kernel_drift"] == 0 < rows[1]["kernel_drift"]
    assert {row["constant_term"] for row in rows} == {2}
    assert rows[-1]["value_penalty"] < rows[0]["value_penalty"]
    (axes,) = rlx.runs.plot(extension_run, metric="value_penalty").axes
    np.testing.assert_allclose(axes.lines[0].get_ydata(), [row["value_penalty"] for row in rows])


def test_extension_run_resumes_exactly(run_command, extension_run, tmp_path):
    config = extension_run.path / "config.toml"
    run_command("train", "--config", config, "--out", tmp_path, "--stop-at", 4 * BATCH_SIZE)
    assert read_extension_array(tmp_path, "count").tolist() == [4]
    run_command("resume", tmp_path)
    assert_same_run(tmp_path, extension_run)


def test_train_accepts_extension_instance(extension_run, tmp_path):
    (extension,) = extension_run.lanes[0].ppo.extensions
    options = {"log_points": 10, "milestones": 1, "quiet": True}
    run = rlx.runs.train(ENV, tmp_path, extensions=[type(extension)(weight=2.0)], **options)
    assert_same_run(run, extension_run)


def test_extension_field_is_swept_in_one_program(
    run_command, extension_flags, extension_run, finished_run, tmp_path
):
    run_command("train", ENV, *extension_flags, "--sweep=extension.weight=0,2", "--out", tmp_path)
    run = rlx.runs.load(tmp_path)
    assert [len(group) for group in run.groups] == [2]
    assert {row["value_penalty"] for row in run.metrics() if row["lane"] == 0} == {0}
    expected = np.concatenate([read_final_arrays(x)[KERNEL] for x in (finished_run, extension_run)])
    np.testing.assert_allclose(read_final_arrays(run)[KERNEL], expected, atol=1e-4)
    assert abs(expected[0] - expected[1]).max() > 0.01


@pytest.mark.skipif(count_usable_cores() < 2, reason="needs two cores")
def test_extension_on_two_devices_matches_one_device(extension_run, tmp_path):
    flags = "--config", extension_run.path / "config.toml", "--devices=2", "--out", tmp_path
    process = run_python("scripts/train.py", *flags, env=make_child_env())
    assert "on 2 cpu devices" in process.stdout, process.stderr
    arrays = read_final_arrays(tmp_path)
    for name, expected in read_final_arrays(extension_run).items():
        np.testing.assert_allclose(arrays[name], expected, rtol=1e-5, atol=1e-4, err_msg=name)
    for name in ("value_penalty", "batch_count", "kernel_drift"):
        actual, expected = (
            [row[name] for row in rlx.runs.read_metrics(run)] for run in (tmp_path, extension_run)
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-4, err_msg=name)


def test_init_from_initializes_extension_with_source_policy(
    run_command, extension_flags, extension_run, tmp_path
):
    run_command(
        "train", ENV, *extension_flags, "--init-from", extension_run.path, "--out", tmp_path
    )
    initial_kernel = read_extension_array(tmp_path, "initial_kernel")
    np.testing.assert_array_equal(initial_kernel, read_final_arrays(extension_run)[KERNEL])
    first_row = rlx.runs.read_metrics(tmp_path)[0]
    assert (first_row["kernel_drift"], first_row["batch_count"]) == (0, 1)


def test_extension_run_is_evaluated_and_exported(run_command, extension_run, tmp_path):
    report = json.loads(run_command("eval", extension_run.path, "--json"))
    assert (report["episodes"], report["illegal_actions"]) == (100, 0)
    assert_export_matches_policy(run_command, extension_run, tmp_path)


def test_save_records_extension_for_resume(extension_run, tmp_path):
    ppo = extension_run.lanes[0].ppo.replace(total_steps=11 * BATCH_SIZE)
    path = rlx.runs.save(tmp_path / "run", ppo, rlx.runs.restore(extension_run, ppo))
    run = rlx.runs.resume(path, quiet=True)
    assert run.lanes[0].ppo.extensions[0].weight == 2
    assert [row["batch_count"] for row in run.metrics()] == [11]


def test_target_kl_flag_stops_gradient_steps_early(run_command, tmp_path):
    flags = "--num-epochs=4", "--total-steps", BATCH_SIZE, "--out", tmp_path
    run_command("train", ENV, "--sweep=target_kl=1e-9,1e9", *flags)
    stopped_early, complete = read_final_arrays(tmp_path)["optimizer.0.count"]
    assert 0 < stopped_early < complete == 8  # 4 epochs of 2 minibatches


def assert_export_matches_policy(run_command, run, directory):
    printed = run_command("export", run.path, "--out", directory / "policy.jax")
    assert "action = policy.call(obs, mask)" in printed
    exported = jax.export.deserialize(bytearray((directory / "policy.jax").read_bytes()))
    cell, time = np.random.default_rng(0).normal(0, 30, (2, 500)).astype("f")
    inputs = {"cell": 100 + cell, "time": time}, np.tile([True, True, False], (500, 1))
    actions = exported.call(*inputs)
    np.testing.assert_array_equal(actions, jax.jit(run.policy().greedy)(*inputs))
    assert set(actions.tolist()) == {0, 1}


class PrivilegedCorridor(Corridor):
    """The critic also observes 500 plus the number of steps until truncation."""

    def _make_timestep(self, state, reward):
        state, ts = super()._make_timestep(state, reward)
        return state, ts.replace(critic_obs=jnp.float32(507 - state.time)[None])


def test_critic_obs_run_resumes_evaluates_and_exports(run_command, tmp_path):
    flags = f"{__file__}:PrivilegedCorridor", "--network=mlp", "--network-arg=hidden=[]"
    run_command("train", *flags, "--milestones=2", "--out", tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    shutil.rmtree(tmp_path / f"resumed/checkpoints/{10 * BATCH_SIZE}")
    assert f"from step {5 * BATCH_SIZE}" in run_command("resume", tmp_path / "resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "run")

    run = rlx.runs.load(tmp_path / "run")
    assert json.loads(run_command("eval", run.path, "--json"))["illegal_actions"] == 0
    assert_export_matches_policy(run_command, run, tmp_path)

    ppo, obs = run.lanes[0].ppo, {"cell": np.float32([101, 101]), "time": np.float32([2, 2])}
    compute_value = jax.jit(lambda x: x.value(obs, critic_obs=np.float32([[501], [506]])))
    values = compute_value(run.policy())
    np.testing.assert_array_equal(values, compute_value(ppo.policy(rlx.runs.restore(run, ppo))))
    assert values[0] != values[1]
    (moments,) = jax.tree.leaves(run.policy().critic_moments, lambda x: hasattr(x, "mean"))
    assert 500 < moments.mean.item() < 507
