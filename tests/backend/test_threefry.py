import jax
import numpy as np
import pytest
from jax.extend.random import threefry_2x32

from rlx.backend.cpu import CpuBackend


# The known-answer test vectors of Random123, the reference implementation.
@pytest.mark.parametrize(
    ("key", "count", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_matches_reference_vectors(key, count, expected):
    with CpuBackend().override_lowerings():
        result = jax.jit(lambda *x: threefry_2x32(*x))(np.uint32(key), np.uint32(count))
    assert tuple(result.tolist()) == expected


def lower_sampling():
    sample = jax.jit(jax.vmap(lambda key: jax.random.uniform(key, (3,))))
    keys = jax.ShapeDtypeStruct((5, 2), np.uint32)
    return sample.trace(keys).lower(lowering_platforms=("cpu",)).as_text()


def test_threefry_is_unrolled_only_inside_override():
    with CpuBackend().override_lowerings():
        assert "while" not in lower_sampling()
    assert "while" in lower_sampling()
