"""Writes the output files of a command atomically, and never over a file from another source."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlx.runs.storage.migration.directories import list_format_1_outputs
from rlx.runs.storage.run_directory import require_local_path

DIGEST_FILE = ".rlx-written"
"""The file, in the output directory, that lists a digest of each output."""


def resolve_output_path(out: str | os.PathLike[str], suffix: str | None = None) -> Path:
    """Return `out` as a local file path. Raise ValueError if its extension contradicts `suffix`."""
    path = Path(out).expanduser()
    require_local_path(path)
    if path.name in ("", ".."):
        raise ValueError(f"the output path must name a file, but {out} is a directory")
    is_generic = re.fullmatch(r"(\.bin|\.v?\d+)?", path.suffix.lower())
    # For an existing file, the error from `stage_outputs` takes precedence.
    if suffix and path.suffix.lower() != suffix and not (is_generic or path.exists()):
        raise ValueError(f"{path} would not be in {path.suffix} format: use the extension {suffix}")
    return path


@contextmanager
def stage_outputs(path: Path, command: str) -> Iterator[Path]:
    """Yield a temporary path for `path`, then move all files in its directory next to `path`.

    No file is moved if the block raises, or if one would replace anything except an unmodified
    output of the same `command`.
    """
    directory = path.parent
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".rlx-partial-", dir=directory) as temporary:
        staging = directory / Path(temporary).name
        yield staging / path.name
        names = sorted(file.relative_to(staging) for file in staging.rglob("*") if file.is_file())
        if (digest_file := directory / DIGEST_FILE).exists():
            known = recorded = set(digest_file.read_text("ascii", "replace").split())
        else:
            unrecorded = list_format_1_outputs(directory)
            known, recorded = {_hash_output(x, directory, name) for x, name in unrecorded}, set()
        for name in names:
            digest = _hash_output(command, directory, name)
            if os.path.lexists(directory / name) and not (digest and digest in known):
                raise FileExistsError(
                    f"{directory / name} exists and is not an unmodified output of "
                    f"`rlx {command}`: choose another name, or move that file"
                )
        for name in names:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
        # Append the digests first, so that neither a kill nor a concurrent writer loses any.
        digests = known | {_hash_output(command, staging, name) for name in names}
        with digest_file.open("a", encoding="ascii") as file:
            file.writelines(f"{digest}\n" for digest in digests - recorded if digest)
        for name in names:
            (staging / name).replace(directory / name)


def _hash_output(command: str, directory: Path, name: Path) -> str:
    """Return a digest of `command`, `name` and the contents, or "" for a link or a directory."""
    if (directory / name).is_symlink() or not (directory / name).is_file():
        return ""
    header = os.fsencode(f"{command}\0{name.as_posix()}\0")
    return hashlib.sha256(header + (directory / name).read_bytes()).hexdigest()
