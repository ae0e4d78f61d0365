import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import rlx
from rlx.backend import Backend, get_backend, get_layer_backend, use_backend
from rlx.backend.accelerator import AcceleratorBackend
from rlx.backend.cpu import CpuBackend

PACKAGE = Path(rlx.__file__).parent

# The libraries are imported first, since some of them change the process themselves.
PROCESS_STATE_CHECK = """
import gc, importlib, logging, os, pathlib, re, signal, threading, warnings
import chex, flax.linen, gymnasium, jax, jax.experimental.buffer_callback, matplotlib.figure
import optax, orbax.checkpoint, scipy.sparse.linalg, scipy.stats, tyro
from jax._src import xla_bridge
from jax._src.interpreters import mlir

def get_state():
    rules = {"all": mlir._lowerings, **mlir._platform_specific_lowerings}
    return {
        "lowerings": {(platform, *item) for platform in rules for item in rules[platform].items()},
        "config": dict(jax.config.values),
        "environment": dict(os.environ),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "logging": list(logging.root.handlers),
        "signals": [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)],
        "garbage collection": gc.get_threshold(),
        "threads": threading.active_count(),
        "devices": xla_bridge.backends_are_initialized(),
    }

before = get_state()
import rlx
package = pathlib.Path(rlx.__file__).parent
for path in package.rglob("*.py"):
    name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
    if not re.search("gymnax|jumanji|pgx|pettingzoo|onnx|search", name):  # more libraries
        importlib.import_module(name.removesuffix(".__init__"))
print([name for name, value in get_state().items() if value != before[name]])
"""


def test_import_does_not_change_process_state():
    command = [sys.executable, "-c", PROCESS_STATE_CHECK]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.stdout == "[]\n", result.stderr


def find_sources(pattern):
    paths = (x for x in PACKAGE.rglob("*.py") if re.search(pattern, x.read_text(encoding="utf-8")))
    return {path.relative_to(PACKAGE).as_posix() for path in paths}


def test_private_imports_and_platform_checks_are_confined_to_backend():
    assert find_sources(r"jax\._src") == {"backend/jax_internals.py"}
    checks = find_sources(r"default_backend|platform_dependent|\.platform\b")
    assert checks == {"backend/__init__.py", "backend/cpu/__init__.py", "backend/deadlock.py"}


@pytest.mark.parametrize(
    ("platform", "variable", "expected"),
    [
        ("cpu", "", CpuBackend),
        ("gpu", "", AcceleratorBackend),
        ("tpu", "", AcceleratorBackend),
        ("cpu", "accelerator", AcceleratorBackend),
        ("gpu", "cpu", CpuBackend),
    ],
)
def test_environment_variable_overrides_platform(platform, variable, expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setenv("RLX_BACKEND", variable)
    assert type(get_backend()) is expected


def test_get_backend_rejects_unknown_name(monkeypatch):
    monkeypatch.setenv("RLX_BACKEND", "acelerator")
    with pytest.raises(ValueError, match="did you mean 'accelerator'"):
        get_backend()


def test_jit_retraces_for_each_backend():
    prefers_large_batches = jax.jit(lambda: get_backend().prefers_large_batches)
    for name in ("cpu", "accelerator", "cpu"):
        with use_backend(name):
            assert prefers_large_batches() == (name == "accelerator")


def test_layer_backend_is_portable_outside_trainer():
    with use_backend("cpu"):
        assert type(get_layer_backend()) is Backend
