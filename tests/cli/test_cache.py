import os
import warnings

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from rlx.cli.cache import enable_compilation_cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The cache directory of the commands, configured after JAX has been imported."""
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    settings = {
        "jax_compilation_cache_dir": str(tmp_path / "rlx/jax"),
        "jax_compilation_cache_max_size": 2**30,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    previous = {name: jax.config.values[name] for name in settings}

    def apply_settings(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    apply_settings(settings)
    yield tmp_path / "rlx/jax"
    apply_settings(previous)


def compile_function(function):
    """Compile `function` like a new command, and return the warnings that are shown."""
    shown = []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        enable_compilation_cache()
        jax.jit(lambda x: function(x))(np.float32(1))
    return shown


@pytest.mark.parametrize("size", [0, 100])
def test_cache_replaces_truncated_entry(cache, size):
    compile_function(jax.lax.sin)
    (entry,) = cache.glob("*-cache")
    os.truncate(entry, size)
    assert compile_function(jax.lax.sin) == []
    stat = entry.stat()
    assert stat.st_size > 100
    assert compile_function(jax.lax.sin) == [] and entry.stat().st_mtime_ns == stat.st_mtime_ns


def test_cache_accepts_new_entries_despite_missing_access_time(cache):
    compile_function(jax.lax.sin)
    next(cache.glob("*-atime")).unlink()
    assert compile_function(jax.lax.cos) == []
    assert len(list(cache.glob("*-cache"))) == 2


def test_cache_shows_unrelated_warnings(cache):
    assert compile_function(lambda x: warnings.warn("unrelated", stacklevel=1) or x) == [
        "unrelated"
    ]
