"""The scope of the LAPACK guard. tests/runs/engine/test_hangs.py tests its effect."""

import jax
import pytest

import rlx
from rlx.backend import use_backend
from rlx.backend.deadlock import avoid_lapack_deadlock
from rlx.backend.jax_internals import CPU_LOWERINGS, LINALG_PRIMITIVES
from rlx.runs.engine import memory

ORIGINALS = {x: CPU_LOWERINGS[x] for x in LINALG_PRIMITIVES if x in CPU_LOWERINGS}


@pytest.fixture(autouse=True)
def assume_affected_jax(monkeypatch):
    monkeypatch.setattr("rlx.backend.deadlock._FIXED_IN", (99,))


def is_guarded():
    return any(CPU_LOWERINGS[primitive] != entry for primitive, entry in ORIGINALS.items())


def raise_guard_status(*_):
    raise LookupError(f"guarded={is_guarded()}")


def test_lapack_guard_stays_active_until_last_context_exits():
    first, second = avoid_lapack_deadlock(), avoid_lapack_deadlock()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert is_guarded()
    second.__exit__(None, None, None)
    assert not is_guarded()


@pytest.mark.parametrize("backend", ["cpu", "accelerator"])
def test_training_compiles_under_lapack_guard(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "compile_to_fit", raise_guard_status)
    with use_backend(backend), pytest.raises(LookupError, match="guarded=True"):
        rlx.runs.train("GridWorld-10x10", tmp_path, quiet=True)
    assert not is_guarded()


def test_evaluation_compiles_under_lapack_guard(monkeypatch):
    monkeypatch.setattr("rlx.policy.evaluation._Evaluator.run_episodes", raise_guard_status)
    with pytest.raises(LookupError, match="guarded=True"):
        rlx.evaluate(rlx.make("GridWorld-10x10"), "random", jax.random.key(0))
    assert not is_guarded()
