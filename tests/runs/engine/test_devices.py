"""Several devices and hosts. Each needs a child process, because JAX fixes its device count."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import rlx
from rlx.backend.cpu.cores import count_usable_cores
from rlx.runs.engine.devices import should_use_two_devices
from rlx.runs.storage.checkpoints import CheckpointStore
from tests.runs.tiny import (
    BATCH_SIZE,
    ENV,
    ROOT,
    SOURCE,
    make_child_env,
    read_final_arrays,
    run_python,
)

pytestmark = pytest.mark.usefixtures("without_curve")

# Runs a script, and asserts before each checkpoint that the parameters are equal on all devices
# of all hosts. Gloo, which connects CPU hosts, is bound to the loopback address.
CHECK_REPLICAS_SCRIPT = """
import functools, runpy, sys, jax, numpy as np
from jax._src.lib import _jax
from jax.experimental import multihost_utils
from rlx.runs.engine.compiled import CompiledGroup
gloo = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
copy_to_host = CompiledGroup.copy_to_host
def check_and_copy(self, tree):
    if isinstance(tree, dict) and self.num_trials == 1:
        replicas = np.array([s.data for s in tree["params.Dense_0.kernel"].addressable_shards])
        replicas = multihost_utils.process_allgather(replicas, tiled=True)
        assert (replicas == replicas[0]).all()
        print(len(replicas), "equal replicas")
    return copy_to_host(self, tree)
CompiledGroup.copy_to_host = check_and_copy
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_on_two_hosts(*args):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-c", CHECK_REPLICAS_SCRIPT, "rlx/cli/multihost.py", "--hosts=2"]
    launcher.append(f"--bind=127.0.0.1:{port}")
    hosts = [
        subprocess.Popen(
            [*launcher, f"--coordinator=127.0.0.1:{port}", f"--host-id={host}", *map(str, args)],
            cwd=ROOT,
            env=make_child_env(2),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for host in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=600)[0] for host in hosts]
    finally:
        for host in hosts:
            host.send_signal(signal.SIGKILL)
    assert [host.returncode for host in hosts] == [0, 0], outputs
    return outputs


def assert_close(arrays, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(arrays[name], array, rtol=1e-5, atol=1e-5, err_msg=name)


def test_four_devices_and_two_hosts_match_one_device_and_resume_on_it(tmp_path):
    env = f"{SOURCE}:SingleLegalAction"
    one_device = rlx.runs.train(env, tmp_path / "one", devices=1, milestones=10, quiet=True)
    expected = CheckpointStore(one_device.path / "checkpoints").read_arrays(BATCH_SIZE)
    args = env, "--stop-at", BATCH_SIZE, "--out"

    command = "-c", CHECK_REPLICAS_SCRIPT, "scripts/train.py", *args, tmp_path / "devices"
    process = run_python(*command, env=make_child_env(4))
    assert "on 4 cpu devices" in process.stdout and "4 equal replicas" in process.stdout, (
        process.stderr
    )
    primary, secondary = run_on_two_hosts("train", *args, tmp_path / "hosts")
    assert "4 cpu devices of 2 hosts" in primary and "Training" not in secondary
    assert "4 equal replicas" in primary and "4 equal replicas" in secondary

    def get_gradient(arrays):  # after one step, Adam's first moment is a tenth of it
        return {name: 10 * x for name, x in arrays.items() if name.startswith("optimizer.0.mu")}

    assert max(abs(x).max() for x in get_gradient(expected).values()) > 0.05
    for name in ("devices", "hosts"):
        assert_close(get_gradient(read_final_arrays(tmp_path / name)), get_gradient(expected))
        assert_close(read_final_arrays(tmp_path / name), expected)
    resumed = rlx.runs.resume(tmp_path / "devices", devices=1, quiet=True)
    assert_close(read_final_arrays(resumed), read_final_arrays(one_device))


def test_continuous_actions_compile_on_two_devices(tmp_path):
    """The mask of a `Box` has size 0, which crashed the compiler of jax 0.11.2."""
    script = (
        "import rlx, sys\n"
        "for seeds in (1, 2):\n"
        "    rlx.runs.train('gymnax:Pendulum-v1', f'{sys.argv[1]}/{seeds}', seeds=seeds,"
        " devices=2, total_steps=64, num_envs=4, rollout_length=16, optimizer='adam')"
    )
    process = run_python("-c", script, tmp_path, env=make_child_env(2))
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("on 2 cpu devices") == 2


@pytest.mark.skipif(count_usable_cores() < 2, reason="needs two cores")
def test_seeds_sharded_over_cores_match_single_runs(finished_run, tmp_path):
    args = ENV, "--seeds", 3, "--devices", 2, "--out", tmp_path
    process = run_python("scripts/train.py", *args, env=make_child_env())
    assert "cpu devices: seeds 0 to 2" in process.stdout, process.stderr
    kernels = read_final_arrays(tmp_path)["params.Dense_0.kernel"]
    assert len(np.unique(kernels, axis=0)) == len(kernels) == 3
    np.testing.assert_allclose(
        kernels[:1], read_final_arrays(finished_run)["params.Dense_0.kernel"], atol=1e-4
    )


@pytest.mark.skipif(count_usable_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize(("options", "count"), [("", 2), ("devices=1", 1)])
def test_configure_cpu_devices_defaults_to_two_for_single_trial(options, count):
    code = (
        "import jax; from rlx.runs.config.schema import Config;"
        "from rlx.runs.engine.devices import configure_cpu_devices;"
        f"configure_cpu_devices(Config(env='any', {options})); print(jax.device_count())"
    )
    assert run_python("-c", code, env=make_child_env()).stdout == f"{count}\n"


@pytest.mark.parametrize(("num_envs", "expected"), [(1, False), (64, True)])
@pytest.mark.parametrize("clip_apart", [False, True])
def test_should_use_two_devices_only_for_large_batch(num_envs, expected, clip_apart):
    ppo = rlx.PPO(rlx.make("gymnax:CartPole-v1"), num_envs=num_envs, clip_apart=clip_apart)
    assert should_use_two_devices(ppo) == expected


@pytest.mark.skipif(count_usable_cores() < 2, reason="needs two cores")
def test_two_core_run_matches_one_core_and_resumes_exactly(tmp_path):
    options = {"network": "mlp", "num_envs": 8, "rollout_length": 32, "total_steps": 512}
    options["num_epochs"] = 8  # enough work for a second core
    flags = [f"--{name.replace('_', '-')}={x}" for name, x in options.items()]
    code = (
        "import sys; from rlx.cli import main; resumed, uninterrupted, *flags = sys.argv[1:];"
        "main(['train', *flags, '--out', resumed, '--stop-at', '256']); main(['resume', resumed]);"
        "main(['train', *flags, '--out', uninterrupted]);"
        "main(['train', *flags, '--out', uninterrupted + '-tight', '--memory-limit', '1e-3'])"
    )
    directories = tmp_path / "resumed", tmp_path / "uninterrupted"
    process = run_python("-c", code, *directories, "GridWorld-10x10", *flags, env=make_child_env())
    assert process.stdout.count("on 2 cpu devices") == 3, process.stderr
    assert process.stdout.count("on 1 of 2 cpu devices") == 1  # two cannot each hold the rollout
    np.testing.assert_equal(*map(read_final_arrays, directories))
    one_device = rlx.runs.train("GridWorld-10x10", tmp_path / "one", quiet=True, **options)
    two_devices = read_final_arrays(directories[1])
    for name, array in read_final_arrays(one_device).items():
        np.testing.assert_allclose(two_devices[name], array, rtol=1e-5, atol=1e-4, err_msg=name)


def test_slurm_script_trains_requeues_and_resumes(tmp_path):
    stubs = {
        "srun": 'echo "$1"; shift; SLURM_PROCID=1 "$@"',
        "scontrol": '[[ $1 == show ]] && printf "a\\nb\\n" || echo "$@"',
        "python": 'echo "$@"; exit $STATUS',
    }
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run_job(status):
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a,b", "SLURM_NTASKS": "2"}
        slurm["SLURM_CPUS_PER_TASK"] = "16"
        variables = slurm | {"PATH": f"{tmp_path}:{os.defpath}", "STATUS": status}
        command = ["bash", ROOT / "scripts/slurm.sh", tmp_path, "Env", "--seed", "3"]
        return subprocess.run(command, env=variables, capture_output=True, text=True).stdout

    launcher = (
        "--cpus-per-task=16\n-m rlx.cli.multihost --coordinator a:20007 --hosts 2 --host-id 1"
    )
    assert run_job("143") == f"{launcher} train Env --seed 3 --out {tmp_path}\nrequeue 7\n"
    (tmp_path / "config.toml").touch()
    assert run_job("0") == f"{launcher} resume {tmp_path}\n"
