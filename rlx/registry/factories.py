"""Determines whether a function returns an environment, without calling it.

An untrusted config names a function and its arguments, so only environment factories may be called.
"""

import ast
import importlib.util
import inspect
import sys
import textwrap
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, get_origin

from rlx.adapters import SUITES, is_environment


def is_environment_source(
    source: object, receives_env: bool = False, callers: tuple[object, ...] = ()
) -> bool:
    """Return whether `source` is an environment class or instance, or a function that returns one.

    Args:
        source: Any object. For a function, its return annotation or else its source code decides.
        receives_env: Whether one of its arguments is an environment.
        callers: The functions that are already being analyzed.
    """
    if isinstance(source, partial):
        return is_environment_source(source.func, receives_env, callers)
    if is_environment(source):
        return True
    source = source.__func__ if inspect.ismethod(source) else source
    if not inspect.isfunction(source) or source in callers:
        return False
    # These take an environment's name, and `rlx.make` calls only what this module accepts.
    makers = [getattr(sys.modules.get(name), "make", None) for name in ("rlx.registry", *SUITES)]
    function, annotation = inspect.unwrap(source), source.__annotations__.get("return")
    if isinstance(annotation, str):  # a postponed annotation, which must not be evaluated
        annotation = _resolve_dotted_name(annotation.partition("[")[0], function.__globals__)
    if (callers and source in makers) or is_environment(get_origin(annotation) or annotation):
        return True
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    return isinstance(definition, ast.FunctionDef) and _returns_environment(
        function, definition, receives_env, (*callers, source)
    )


def _returns_environment(
    function: Callable[..., object],
    definition: ast.FunctionDef,
    receives_env: bool,
    callers: tuple[object, ...],
) -> bool:
    """Return whether a returned value derives from an environment, through variables and calls."""
    nodes = _list_local_nodes(definition)
    parameters = inspect.signature(function).parameters
    scope = {
        **function.__globals__,
        **inspect.getclosurevars(function).nonlocals,
        **{name: parameter.default for name, parameter in parameters.items()},
    }
    imports = map_imported_names(nodes)
    assigned: dict[str, list[ast.expr]] = {}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                first = target.elts[0] if isinstance(target, ast.Tuple) and target.elts else target
                assigned.setdefault(ast.unparse(first), []).append(node.value)
    # A local class is an environment if one of its bases is.
    assigned |= {node.name: node.bases for node in nodes if isinstance(node, ast.ClassDef)}

    def is_env(node: ast.expr | None, visited: tuple[str, ...] = (), wraps: bool = False) -> bool:
        match node:
            case ast.Call(func, args, keywords):
                arguments = [*args, *(keyword.value for keyword in keywords)]
                return is_env(func, visited, any(is_env(x, visited) for x in arguments))
            case ast.IfExp(_, body, orelse):
                return is_env(body, visited) or is_env(orelse, visited)
            case ast.Dict(values=options) | ast.List(options) | ast.BoolOp(values=options):
                return any(is_env(option, visited) for option in options)
            case ast.Subscript(value) | ast.Attribute(value, "unwrapped" | "replace" | "get"):
                return is_env(value, visited)
            case ast.Name(name) if name in assigned and name not in visited:
                return any(is_env(value, (*visited, name)) for value in (*assigned[name], node))
            case ast.Name(name) if receives_env and name in parameters:
                return True
            case ast.Name() | ast.Attribute():
                name = ast.unparse(node)
                if (root := name.partition(".")[0]) in imports:
                    scope[root] = _import_name(
                        imports[root], function.__globals__.get("__package__")
                    )
                resolved = _resolve_dotted_name(name, scope)
                if inspect.ismethod(resolved) and inspect.isclass(resolved.__self__):
                    resolved = [resolved, resolved.__self__]  # a class method may be a constructor
                resolved = list(resolved.values()) if isinstance(resolved, dict) else resolved
                sources = resolved if isinstance(resolved, list | tuple) else [resolved]
                return any(is_environment_source(source, wraps, callers) for source in sources)
        return False

    return any(is_env(node.value) for node in nodes if isinstance(node, ast.Return))


def _list_local_nodes(parent: ast.AST) -> list[ast.AST]:
    """Return the descendants of `parent`, excluding nested functions."""
    children = [x for x in ast.iter_child_nodes(parent) if not isinstance(x, ast.FunctionDef)]
    return children + [node for child in children for node in _list_local_nodes(child)]


def map_imported_names(nodes: list[ast.AST]) -> dict[str, str]:
    """Return the qualified name of each name that an import statement among `nodes` binds.

    >>> map_imported_names(ast.parse("import a.b, c as d; from .e import f").body)
    {'a': 'a', 'd': 'c', 'f': '.e.f'}
    """
    names = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                names[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (f"{node.module}." if node.module else "")
            names |= {alias.asname or alias.name: module + alias.name for alias in node.names}
    return names


def _import_name(name: str, package: str | None) -> Any:
    module, _, attribute = importlib.util.resolve_name(name, package).rpartition(".")
    if module and hasattr(owner := importlib.import_module(module), attribute):
        return getattr(owner, attribute)
    return importlib.import_module(name, package)


def _resolve_dotted_name(name: str, scope: Mapping[str, Any]) -> Any:
    root, *attributes = name.split(".")
    return reduce(lambda owner, x: getattr(owner, x, None), attributes, scope.get(root))
