"""Checkpoints: named arrays that orbax writes atomically, and that are verified when read."""

import json
import logging
import os
import shutil
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rlx.runs.storage.arrays import Arrays
from rlx.runs.storage.migration.arrays import upgrade_arrays
from rlx.runs.storage.migration.configs import FORMAT

_INDEX_FILE = "index.json"
_RECORD_FILE = "record.json"
_ARRAY_DIRECTORY = "arrays"

CheckpointRecord = dict[str, Any]
"""The metadata of a checkpoint: its `format`, and the keywords of `save_checkpoint`."""

logger = logging.getLogger("rlx")


def make_checkpointer() -> Any:
    """Return an orbax checkpointer that does not synchronize with other hosts."""
    import orbax.checkpoint as ocp  # a slow import, which `Recorder` runs in the background

    host = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _make_index(arrays: Arrays) -> dict[str, dict[str, Any]]:
    return {
        name: {"shape": list(x.shape), "dtype": x.dtype.name, "crc32": zlib.crc32(x.tobytes())}
        for name, x in arrays.items()
    }


def _compute_checksum(record: CheckpointRecord) -> int:
    return zlib.crc32(json.dumps(record).encode())


def _check_free_space(directory: Path, arrays: Arrays) -> None:
    """Raise OSError if `arrays` do not fit in `directory`. Orbax would log long tracebacks."""
    probe = directory / "probe"
    probe.write_bytes(bytes(2**16 + sum(array.nbytes + 2**10 for array in arrays.values())))
    probe.unlink()


def _sync_path(path: Path) -> None:
    if path.is_file() or os.name == "posix":  # Windows cannot open a directory
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class CheckpointStore:
    """A directory of checkpoints, each named after its number of environment steps."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def list_steps(self) -> list[int]:
        """Return the steps of the existing checkpoints, in increasing order."""
        return sorted(int(entry.name) for entry in self.path.glob("*") if entry.name.isdecimal())

    def save_checkpoint(
        self, steps: int, arrays: Arrays, keep: Collection[int] = (), **metadata: object
    ) -> None:
        """Write `arrays`, then delete all checkpoints except the newest two and those in `keep`."""
        scratch = self.path / "scratch"
        shutil.rmtree(scratch, ignore_errors=True)  # a killed process may have left it
        try:
            scratch.mkdir(parents=True)
            _check_free_space(scratch, arrays)
            (scratch / _INDEX_FILE).write_text(json.dumps(_make_index(arrays)))
            record = {"format": FORMAT, **metadata}
            checksum = {"crc32": _compute_checksum(record)}
            (scratch / _RECORD_FILE).write_text(json.dumps(record | checksum))
            # Orbax rejects empty arrays, which the index describes completely.
            nonempty = {name: array for name, array in arrays.items() if array.size}
            make_checkpointer().save(scratch / _ARRAY_DIRECTORY, nonempty)
            for path in (*scratch.rglob("*"), scratch):
                _sync_path(path)
            _sync_path(scratch.rename(self.path / str(steps)).parent)
        except (OSError, ValueError) as error:  # tensorstore reports system errors as ValueError
            shutil.rmtree(scratch, ignore_errors=True)
            cause = getattr(error, "strerror", None) or str(error).split(" [")[0].split(": ")[-1]
            raise OSError(
                f"cannot write a checkpoint in {self.path}; the earlier ones are intact, so "
                f"free some disk space and use `rlx resume` ({cause})"
            ) from error
        for obsolete in set(self.list_steps()[:-2]).difference(keep):
            # Rename first, so that a kill cannot leave a partial checkpoint under a valid name.
            shutil.rmtree((self.path / str(obsolete)).rename(scratch))

    def read_record(self, steps: int) -> CheckpointRecord:
        """Return the metadata of checkpoint `steps`. Raise ValueError if it is corrupt."""
        path = self.path / str(steps) / _RECORD_FILE
        if not path.exists():
            return {"format": 1}
        with suppress(ValueError):
            record = json.loads(path.read_text())
            if isinstance(record, dict) and record.pop("crc32", None) == _compute_checksum(record):
                return record
        raise ValueError(f"checkpoint {path.parent} is corrupt")

    def read_arrays(self, steps: int) -> Arrays:
        """Return checkpoint `steps` in the current format. Raise ValueError if it is corrupt."""
        path, stored_format = self.path / str(steps), self.read_record(steps)["format"]
        try:
            index = json.loads((path / _INDEX_FILE).read_text())
            arrays = make_checkpointer().restore(path / _ARRAY_DIRECTORY) | {
                name: np.empty(entry["shape"], entry["dtype"])
                for name, entry in index.items()
                if 0 in entry["shape"]
            }
            if _make_index(arrays) != index:
                raise ValueError(f"the arrays do not match the checksums in {_INDEX_FILE}")
        except Exception as error:  # orbax raises many exception types for corrupt files
            raise ValueError(f"checkpoint {path} is corrupt") from error
        return upgrade_arrays(arrays) if stored_format == 1 else arrays

    def iterate_newest_first(self) -> Iterator[tuple[int, Arrays]]:
        """Yield the valid checkpoints. Warn of corrupt ones, and raise ValueError if all are."""
        existing, valid_count = self.list_steps(), 0
        for steps in reversed(existing):
            try:
                arrays = self.read_arrays(steps)
            except ValueError as error:
                logger.warning("%s: falling back to the previous checkpoint", error)
            else:
                valid_count += 1
                yield steps, arrays
        if existing and not valid_count:
            raise ValueError(f"every checkpoint in {self.path} is corrupt; remove them to restart")

    def archive_later_checkpoints(self, steps: int) -> None:
        """Rename the checkpoints after `steps` to STEPS.unused, for a resumed run to replace."""
        for later in (x for x in self.list_steps() if x > steps):
            shutil.rmtree(self.path / f"{later}.unused", ignore_errors=True)
            (self.path / str(later)).rename(self.path / f"{later}.unused")
