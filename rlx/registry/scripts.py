"""Prevents a user's script from starting to train when rlx imports a class from it."""

import ast
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from rlx.registry.factories import map_imported_names

_TRAINING_FUNCTIONS = ("rlx.runs.train", "rlx.runs.resume", "rlx.runs.save", "rlx.cli.main")
_GUARD_HINT = 'move the training under `if __name__ == "__main__":`'


def get_running_script() -> Path | None:
    """Return the file of `__main__`, or None in a notebook or an interactive session."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    return Path(file).resolve() if file and Path(file).is_file() else None


def has_definition(file: str | None, name: str) -> bool:
    """Return whether the Python `file` defines a class or function `name`, at any depth."""
    source = Path(file).read_bytes() if file and file.endswith(".py") else b""
    nodes = ast.walk(ast.parse(source))
    return any(isinstance(x, ast.ClassDef | ast.FunctionDef) and x.name == name for x in nodes)


def require_main_guard(path: Path) -> None:
    """Raise ValueError if importing `path` would start training. The file is not executed."""
    module = ast.parse(path.read_bytes(), str(path))
    imports = map_imported_names(list(ast.walk(module)))
    unvisited = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
    calls = list(_iterate_unguarded_calls(module))
    for call in calls:  # the loop appends the calls in each called function
        root, dot, attribute = ast.unparse(call.func).partition(".")
        if imports.get(root, root) + dot + attribute in _TRAINING_FUNCTIONS:
            raise ValueError(f"importing {path} would train, on line {call.lineno}: {_GUARD_HINT}")
        if root in unvisited:
            calls += _iterate_unguarded_calls(unvisited.pop(root))


def check_not_importing() -> None:
    """Raise ValueError inside `load_object`. This detects a file that trains through another."""
    if any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        == ("rlx.registry.imports", "load_object")
        for frame, _ in traceback.walk_stack(None)
    ):
        raise ValueError(f"a file starts training while rlx imports it: {_GUARD_HINT}")


def _iterate_unguarded_calls(parent: ast.AST) -> Iterator[ast.Call]:
    """Yield the calls in `parent`, except in function bodies and under a test of `__name__`."""
    for node in ast.iter_child_nodes(parent):
        is_guard = isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
        if not (is_guard or isinstance(node, ast.FunctionDef | ast.Lambda)):
            yield from [node] if isinstance(node, ast.Call) else []
            yield from _iterate_unguarded_calls(node)
