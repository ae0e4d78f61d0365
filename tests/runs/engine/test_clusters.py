"""Behavior that is specific to accelerators and clusters, tested with mocks."""

from types import SimpleNamespace

import jax
import pytest

from rlx.cli import multihost
from rlx.runs.config.resolution import resolve_config
from rlx.runs.config.trials import group_trials, make_trials
from rlx.runs.engine import devices, memory
from rlx.runs.engine.compiled import CompiledGroup
from rlx.runs.engine.memory import GIB
from tests.runs.tiny import ENV

HOST_1_FLAGS = ["--coordinator", "node0:29500", "--hosts", "2", "--host-id", "1"]


def make_group_and_mesh(**options):
    config = resolve_config({"env": ENV, "devices": 1, **options})
    (group,) = group_trials(make_trials(config))
    return group, devices.choose_mesh(config, group)


def make_gpu_mesh(bytes_limit, **shape):
    gpu = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": bytes_limit})
    return SimpleNamespace(local_devices=[gpu], shape=shape)


def test_compile_to_fit_halves_vmap_size_if_compiler_runs_out_of_memory(monkeypatch):
    def compile_or_raise(self, *_):
        if self.vmap_size > max_size:
            raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(CompiledGroup, "_compile_programs", compile_or_raise)
    monkeypatch.setattr(CompiledGroup, "peak_bytes", 1)
    group, mesh = make_group_and_mesh(seeds=16)
    max_size, message = 5, "RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm."
    assert memory.compile_to_fit(group, mesh, GIB).vmap_size == 4
    for max_size, message in ((0, "RESOURCE_EXHAUSTED: hbm"), (5, "INTERNAL: a bug")):  # noqa: B007
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            memory.compile_to_fit(group, mesh, GIB)


def test_memory_budget_and_error_refer_to_allocator_limit():
    mesh = make_gpu_mesh(60 * GIB)
    assert [memory.get_memory_budget(mesh, limit) / GIB for limit in (None, 10, 75)] == [54, 10, 60]
    message = r"may use 54 GiB of the 60 GiB that JAX's allocator .*CLIENT_MEM_FRACTION"
    with pytest.raises(ValueError, match=message):
        memory.plan_vmap_size(make_group_and_mesh(rollout_length=2**40)[0], mesh, 54 * GIB)


def test_plan_vmap_size_counts_both_observations_of_step():
    steps = 4 * 2**20  # each holds two observations of 8 bytes, and 16 bytes more
    group, mesh = make_group_and_mesh(rollout_length=steps // 4, seeds=8)
    assert memory.plan_vmap_size(group, mesh, 3 * 32 * steps + 10**5) == 3


def test_plan_vmap_size_counts_multihost_gather(monkeypatch):
    group, mesh = (
        make_group_and_mesh(seeds=64, num_envs=1024, rollout_length=1)[0],
        make_gpu_mesh(GIB, trials=64),
    )
    budget = 64 * 1024 * 4 - 1  # 1 byte less than an int32 per environment and trial
    assert memory.plan_vmap_size(group, mesh, budget) == 1
    monkeypatch.setattr(jax, "process_count", lambda: 8)
    with pytest.raises(ValueError, match="use fewer seeds"):
        memory.plan_vmap_size(group, mesh, budget)


@pytest.mark.parametrize(("host", "index"), [(0, 3), (3, 0)])
def test_is_primary_host_uses_launcher_id_not_process_index(monkeypatch, host, index):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr("rlx.backend.jax_internals.global_state.process_id", host)
    monkeypatch.setattr(jax, "process_index", lambda: index)
    assert devices.is_primary_host() == (host == 0)


@pytest.fixture
def initialize_calls(monkeypatch):
    """The arguments of each call to a mock of `jax.distributed.initialize`."""
    calls = []

    def record_call(*cluster, cluster_detection_method, coordinator_bind_address):
        assert not jax.config.values["jax_enable_preemption_service"]
        calls.append((*cluster, cluster_detection_method, coordinator_bind_address))

    monkeypatch.setattr(jax.distributed, "initialize", record_call)
    monkeypatch.setattr(multihost, "enable_compilation_cache", lambda: None)
    monkeypatch.setattr(multihost.cli, "main", lambda args: 143)
    yield calls
    jax.config.update("jax_enable_preemption_service", True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (HOST_1_FLAGS, ("node0:29500", 2, 1, "deactivate", None)),
        (
            [*HOST_1_FLAGS, "--bind", "127.0.0.1:1"],
            ("node0:29500", 2, 1, "deactivate", "127.0.0.1:1"),
        ),
        ([], (None,) * 5),
    ],
)
def test_multihost_passes_only_explicit_options_to_jax(initialize_calls, flags, expected):
    assert multihost.main([*flags, "resume", "DIR"]) == 143
    assert initialize_calls == [expected]


@pytest.mark.parametrize("flags", [HOST_1_FLAGS[:4], ["--coordinator", "node0", *HOST_1_FLAGS[2:]]])
def test_multihost_rejects_incomplete_cluster_options(initialize_calls, flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        multihost.main([*flags, "resume", "DIR"])
    assert "--coordinator" in capsys.readouterr().err.splitlines()[-1] and not initialize_calls
