"""A size-limited reader for .npz files."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

MAX_ARRAY_BYTES = 2**30


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays in `path`. Raise ValueError if it is corrupt, pickled or too large."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_ARRAY_BYTES:
                raise ValueError("its arrays exceed the limit of 1 GiB")
        with np.load(path) as file:
            return dict(file)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as NumPy arrays: {error}") from None
