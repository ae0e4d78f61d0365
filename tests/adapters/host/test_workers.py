"""The state that worker processes inherit, their results, and their failures."""

import contextlib
import importlib
import os
import random
import threading
from functools import partial

import chex
import gymnasium
import jax
import numpy as np
import psutil
import pytest

import rlx
from rlx.adapters import adapt, in_workers
from rlx.adapters.host import api, profiler
from rlx.adapters.host.callback import unwrap_callback_error
from tests.adapters.helpers import KEY, make_tiny_ppo
from tests.adapters.host import worker_envs
from tests.adapters.host.worker_envs import ProbeEnv, WalkEnv, sample_module_generator


def list_workers():
    """Return the processes below the supervisors of this process's fork server."""
    supervisors = [x for server in psutil.Process().children() for x in server.children()]
    workers = []
    for supervisor in supervisors:
        with contextlib.suppress(psutil.NoSuchProcess):  # it exits just after its workers
            workers += supervisor.children(recursive=True)
    return workers


@jax.jit
def reset_instances(env, keys):
    return jax.vmap(env.reset)(keys)[1].obs


def observe_in_workers(env, worker_count=2):
    """Return the first observation in each worker, or raise the workers' exception."""
    try:
        keys = jax.random.split(KEY, worker_count)
        return reset_instances(in_workers(env, worker_count), keys).tolist()
    except (ValueError, RuntimeError) as error:
        raise unwrap_callback_error(error) from None


@pytest.mark.parametrize(
    "read_value",
    [
        lambda: np.random.rand(),
        lambda: random.random(),
        partial(sample_module_generator, "SEEDED_GENERATOR"),
        partial(sample_module_generator, "LEGACY_GENERATOR"),
        partial(sample_module_generator, "PYTHON_GENERATOR"),
        np.random.Generator(np.random.Philox(0)).random,
    ],
)
def test_workers_have_distinct_reproducible_random_streams(read_value):
    env = adapt(ProbeEnv, read_value=read_value)
    samples = observe_in_workers(env, 3)
    assert len(set(samples)) == 3 and observe_in_workers(env, 3) == samples


def test_workers_do_not_reseed_generator_of_copied_instance():
    env = adapt(ProbeEnv(np.random.default_rng(5).random))
    assert observe_in_workers(env) == [np.float32(np.random.default_rng(5).random())] * 2


def test_workers_inherit_data_assigned_after_import(monkeypatch):
    monkeypatch.setattr(worker_envs, "LEVEL", 100)
    monkeypatch.setattr(ProbeEnv, "offset", 20, raising=False)
    monkeypatch.setenv("PROBE_OFFSET", "3")
    env = adapt(ProbeEnv, read_value=worker_envs.sum_assigned_values)
    assert observe_in_workers(env) == [123, 123]


def test_workers_inherit_state_of_user_defined_objects(monkeypatch):
    monkeypatch.setattr(worker_envs.SETTINGS, "level", 30)
    monkeypatch.setitem(worker_envs.TABLE, "level", 4)
    assert observe_in_workers(adapt(ProbeEnv, read_value=worker_envs.sum_nested_levels)) == [34, 34]


def test_workers_reopen_lazily_initialized_resource(monkeypatch):
    monkeypatch.setattr(worker_envs, "IS_DOUBLED", True)
    env = adapt(ProbeEnv, read_value=worker_envs.read_lazy_connection)
    assert observe_in_workers(env) == [10, 10]


def test_workers_inherit_gymnasium_registry(monkeypatch):
    kwargs = {"read_value": lambda: 7}
    spec = gymnasium.envs.registration.EnvSpec("Probe-v0", ProbeEnv, kwargs=kwargs)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert observe_in_workers(rlx.make("gymnasium:Probe-v0")) == [7, 7]
    assert observe_in_workers(adapt(lambda: gymnasium.make("Probe-v0"))) == [7, 7]


IMPORTER_MODULE = """
import os, gymnasium, jax
{}

class ImporterEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 2**24, ())
    action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None, importer_pid=os.getpid()):
        return importer_pid * int(jax.numpy.sign(VALUE)), dict()
"""


@pytest.mark.parametrize(
    ("statement", "process_count"),
    [
        ("import scipy.linalg; VALUE = 3", 1),
        ("VALUE = jax.numpy.ones(3).sum()", 2),
        ("VALUE, FILE = 3, open(__file__)", 2),
    ],
)
def test_workers_share_one_import_only_if_fork_safe(statement, process_count, tmp_path):
    (path := tmp_path / "not importable.py").write_text(IMPORTER_MODULE.format(statement))
    importer_pids = set(observe_in_workers(rlx.make(f"{path}:ImporterEnv")))
    assert len(importer_pids) == process_count and not importer_pids & {0, os.getpid()}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_worker_can_start_and_terminate_child_process():
    trainer_pid = os.getpid()

    def get_exit_code():
        return 0 if os.getpid() == trainer_pid else worker_envs.terminate_child_process()

    assert observe_in_workers(adapt(ProbeEnv, read_value=get_exit_code)) == [-15, -15]


def test_serialization_recreates_lock_and_rejects_unpicklable_argument():
    lock, numbers = threading.Lock(), (x for x in range(9))
    assert observe_in_workers(adapt(ProbeEnv, read_value=lambda: lock.locked() + 4)) == [4, 4]
    with pytest.raises(ValueError, match=r"cannot pickle 'generator'.*constructor"):
        observe_in_workers(adapt(ProbeEnv, read_value=lambda: next(numbers)))


def test_warning_from_all_workers_is_logged_once(caplog):
    trainer_pid = os.getpid()

    def warn_in_worker():
        if os.getpid() != trainer_pid:
            api.warn_once("a warning from the workers")
        return 0

    observe_in_workers(adapt(ProbeEnv, read_value=warn_in_worker))
    assert caplog.messages == ["a warning from the workers"]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("lazy_generator", "sample = np.random.default_rng(0).random"),
        ("lazy_global_seed", "np.random.seed(0); sample = np.random.rand"),
    ],
)
def test_workers_reseed_lazily_imported_module(name, source, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text(f"import numpy as np; {source}")
    monkeypatch.syspath_prepend(tmp_path)
    env = adapt(ProbeEnv, read_value=lambda: importlib.import_module(name).sample())
    samples = observe_in_workers(env, 3)
    assert len(set(samples)) == 3 and observe_in_workers(env, 3) == samples


def test_replacement_env_starts_with_next_episode_in_workers():
    first, second = (in_workers(adapt(ProbeEnv, read_value=lambda x=x: x), 1) for x in (1, 2))

    def step_and_restart():
        state, ts = second.step(KEY, first.reset(KEY)[0], 0)
        return ts.obs, ts.terminated, second.restart(KEY, state)[1].obs

    assert jax.device_get(jax.jit(step_and_restart)()) == (1, True, 2)


@pytest.fixture(scope="module")
def worker_ppo():
    return make_tiny_ppo(in_workers(adapt(WalkEnv), 3))


def test_train_with_workers_matches_single_process_and_stops_workers(worker_ppo):
    state, metrics = worker_ppo.train(KEY)
    expected_state, expected_metrics = make_tiny_ppo(adapt(WalkEnv)).train(KEY)
    chex.assert_trees_all_equal((state.params, metrics), (expected_state.params, expected_metrics))
    assert not list_workers()
    # A further update starts new workers.
    assert worker_ppo.replace(total_steps=192).update(state)[1]["episodes"] > 4


@pytest.mark.parametrize(
    ("failure_mode", "message"),
    [
        ("exit", "worker process .* died, with exit code 7"),
        ("exception", "KeyError: 'injected' .*worker_envs.py"),
    ],
)
def test_worker_failure_raises_one_line_error_and_stops_workers(
    failure_mode, message, worker_ppo, monkeypatch
):
    monkeypatch.setattr(worker_envs, "FAILURE_MODE", failure_mode)
    with pytest.raises(Exception, match=message) as caught:
        worker_ppo.train(KEY)
    assert "\n" not in str(unwrap_callback_error(caught.value))
    assert not list_workers()


@pytest.mark.parametrize(
    ("seconds", "step_count", "expects_hint"),
    [(9, 4000, True), (9, 10**6, False), (3, 1000, False)],
)
def test_profiler_suggests_workers_once_if_slow_steps_dominate(seconds, step_count, expects_hint):
    step_profiler = adapt(WalkEnv).start_profiler()
    step_profiler._start_time -= 10
    profiler.totals["seconds"] += seconds
    profiler.totals["steps"] += step_count
    assert ("--workers" in (step_profiler.get_worker_hint() or "")) == expects_hint
    assert step_profiler.get_worker_hint() is None
