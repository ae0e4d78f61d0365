import compileall
import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

# Most tests spend far longer compiling than running.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_num_cpu_devices", 1)  # otherwise the first command under test would set it
gc.set_threshold(100_000)
if jax.__version_info__ < (0, 11):  # its older code generator compiles twice as fast
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_configure(config):
    """Share one compilation cache between all workers and their child processes."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = directory = tempfile.mkdtemp(prefix="rlx-tests-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    if sys.dont_write_bytecode:  # each child process would otherwise compile rlx from source
        for package in ("rlx", "envs"):
            compileall.compile_dir(config.rootpath / package, quiet=2)
    min_seconds = os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", float(min_seconds))


@pytest.fixture(scope="module", autouse=True)
def limit_memory_maps():
    """Each compiled kernel is a memory map, and Linux allows a process 65,530 of them."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def optimized():
    """Enable compiler optimizations, for tests that train long enough to amortize them."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def full_precision():
    """Use float32 matrix products, for comparisons with float64. A GPU's default has 10 bits."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(params=["plain", "jitted"])
def variant(request):
    """A function wrapper that runs the test once without `jax.jit` and once with it."""
    return jax.jit if request.param == "jitted" else lambda function: function
