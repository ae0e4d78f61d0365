import resource

import numpy as np
import pytest

from rlx.runs.storage.checkpoints import CheckpointStore

ARRAYS = {
    "noise": np.random.default_rng(0).random((1, 50_000), np.float32),
    "empty": np.ones((1, 4, 0), bool),
    "half": np.ones((1, 2), "bfloat16"),
    "odd/name": np.arange(3, dtype=np.uint32),
}


def test_store_preserves_dtypes_and_retains_requested_steps(tmp_path):
    store = CheckpointStore(tmp_path)
    for steps in (1, 2, 3, 10, 20):
        store.save_checkpoint(steps, ARRAYS, keep=[2])
    assert store.list_steps() == [2, 10, 20]
    restored = store.read_arrays(20)
    assert {k: (x.dtype, x.shape, x.tobytes()) for k, x in restored.items()} == {
        k: (x.dtype, x.shape, x.tobytes()) for k, x in ARRAYS.items()
    }


@pytest.mark.parametrize("corruption", ["flip", "truncate", "delete"])
def test_store_detects_corrupt_arrays(tmp_path, corruption):
    store = CheckpointStore(tmp_path)
    store.save_checkpoint(1, ARRAYS)
    largest = max(tmp_path.rglob("*"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data if corruption == "flip" else data[:100])
    if corruption == "delete":
        largest.unlink()
    with pytest.raises(ValueError, match=r"every checkpoint .* is corrupt"):
        next(store.iterate_newest_first())


def test_store_keeps_previous_checkpoint_if_disk_is_full(tmp_path):
    store = CheckpointStore(tmp_path)
    store.save_checkpoint(1, ARRAYS)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write a checkpoint .* free some disk") as raised:
            store.save_checkpoint(2, ARRAYS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "\n" not in str(raised.value)
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
    np.testing.assert_equal(store.read_arrays(1)["noise"], ARRAYS["noise"])
