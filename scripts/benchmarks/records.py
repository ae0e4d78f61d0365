"""A cache of measurements, so that a long benchmark can run in parts."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")


def load_or_compute(path: Path, compute_result: Callable[[], Result]) -> Result:
    """Return the JSON in `path`. If that file does not exist, first write `compute_result()`."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute_result()))
    return json.loads(path.read_text())
