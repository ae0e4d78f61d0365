"""Argument parsing for all commands. This module does not import JAX."""

import ast
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, get_args

import tyro

from rlx.errors import make_name_error

RepeatedFlag = tyro.conf.UseAppendAction[Sequence[str]]
KeyValuePairs = Annotated[RepeatedFlag, tyro.conf.arg(metavar="KEY=VALUE")]
AgentNames = Annotated[RepeatedFlag, tyro.conf.arg(metavar="AGENT")]

ExplicitFlags = tyro.conf.Suppress[frozenset[str]]
"""The type of the parameter `explicit_flags`, which receives the names that the user has set."""
StartTime = tyro.conf.Suppress[float]
"""The type of the parameter `start_time`, which receives `time.monotonic()` before any import."""

_CONSTANTS = {"true": True, "false": False, "none": None, "inf": math.inf}


class _ConstantSubstituter(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        name = node.id.lower()
        return ast.Constant(_CONSTANTS[name]) if name in _CONSTANTS else node


def parse_value(string: str) -> Any:
    """Parse a number, a boolean, None or a sequence of them. Return any other `string` unchanged.

    >>> [parse_value(string) for string in ("1e-3", "FALSE", "64,64", "goal", "a/b.txt", "'7'")]
    [0.001, False, (64, 64), 'goal', 'a/b.txt', '7']
    >>> parse_value("[true, none, -Inf]")
    [True, None, -inf]
    """
    try:
        tree = ast.parse(string.strip(), mode="eval")
        return ast.literal_eval(_ConstantSubstituter().visit(tree))
    except (ValueError, SyntaxError, TypeError):
        return string


def parse_sweep_values(string: str) -> Sequence[Any]:
    """Parse a comma-separated list, whose items may be unquoted strings."""
    value = parse_value(string)
    if isinstance(value, list | tuple):
        return value
    return [parse_value(item.strip()) for item in string.split(",")]


def parse_range(string: str) -> tuple[float, ...] | list[Any]:
    """Parse the interval LOW:HIGH as a tuple, and any other `string` as a list of choices.

    >>> [parse_range(string) for string in ("1e-3:0.1", "2,4", "nets.py:Wide")]
    [(0.001, 0.1), [2, 4], ['nets.py:Wide']]
    """
    bounds = tuple(map(parse_value, string.split(":")))
    if len(bounds) > 1 and all(isinstance(x, int | float) for x in bounds):
        return bounds
    return list(parse_sweep_values(string))


def parse_pairs(pairs: Iterable[str], parse: Callable[[str], Any] = parse_value) -> dict[str, Any]:
    """Convert KEY=VALUE strings to a dictionary, and apply `parse` to each value.

    >>> parse_pairs(["reward=goal", "max-steps=50"])
    {'reward': 'goal', 'max_steps': 50}
    """
    parsed = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if not (key and separator):
            raise ValueError(f"expected KEY=VALUE, but got {pair!r}")
        parsed[key.strip().replace("-", "_")] = parse(value.strip())
    return parsed


def parse_arguments(command: Callable[..., Any], name: str, args: list[str]) -> dict[str, Any]:
    """Return the keyword arguments that `args` gives for `command`, the function of `rlx NAME`."""
    registry = tyro.constructors.ConstructorRegistry()
    # The config validates its own flags, with the same messages as for a config file.
    integers_only = name not in ("train", "tune")
    registry.primitive_rule(functools.partial(_make_lenient_parser, integers_only=integers_only))
    # tyro would keep the line breaks within the description of an argument.
    command.__doc__ = (inspect.getdoc(command) or "").replace("\n" + 8 * " ", " ")
    arguments, unknown_args = tyro.cli(
        functools.wraps(command)(lambda **kwargs: kwargs),
        prog=f"rlx {name}",
        args=args,
        return_unknown_args=True,
        config=(tyro.conf.OmitArgPrefixes,),
        registry=registry,
    )
    parameters = list(_flatten_parameters(command, arguments))
    if unknown_flags := [arg.partition("=")[0] for arg in unknown_args if arg.startswith("--")]:
        known_flags = [f"--{key.replace('_', '-')}" for key, _, _ in parameters]
        raise make_name_error("option", unknown_flags[0], known_flags)
    if unknown_args:
        raise ValueError(f"unexpected argument {unknown_args[0]!r}; see `rlx {name} --help`")
    for key, annotation, value in parameters:
        is_integer = type(value) is int or (value is None and annotation is not int)
        if annotation in (int, int | None) and not is_integer:
            raise ValueError(f"{key} must be an integer, not {value!r}")
    if "explicit_flags" in arguments:
        flags = (arg[2:].partition("=")[0] for arg in args if arg.startswith("--"))
        arguments["explicit_flags"] = {x.replace("-", "_").removeprefix("no_") for x in flags}
    return arguments


def _flatten_parameters(
    function: Callable[..., Any], arguments: dict[str, Any]
) -> Iterator[tuple[str, object, object]]:
    """Yield the name, annotation and value of each parameter, and of each field of a dataclass."""
    for name, parameter in inspect.signature(function).parameters.items():
        if dataclasses.is_dataclass(value := arguments[name]):
            yield from _flatten_parameters(type(value), vars(value))
        elif name not in ("explicit_flags", "start_time"):
            yield name, parameter.annotation, value


def _make_lenient_parser(
    info: tyro.constructors.PrimitiveTypeInfo, integers_only: bool
) -> tyro.constructors.PrimitiveConstructorSpec[Any] | None:
    """Return a parser that accepts any value, because tyro's own errors take several lines."""
    choices = get_args(info.type) if info.type_origin is Literal else ()
    if info.type is not int and (integers_only or not (choices or info.type is float)):
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=f"{{{','.join(choices)}}}" if choices else info.type.__name__.upper(),
        instance_from_str=lambda args: args[0] if choices else _parse_number(args[0]),
        is_instance=lambda value: isinstance(value, str if choices else info.type),
        str_from_instance=lambda value: [str(value)],
    )


def _parse_number(string: str) -> Any:
    """Parse `string`, and convert an integral float such as 1e6 to an integer."""
    number = parse_value(string)
    return int(number) if isinstance(number, float) and number.is_integer() else number
