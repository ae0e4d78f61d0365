"""One-line error messages for unknown names, invalid arguments and errors in user code."""

import difflib
import inspect
import math
import numbers
import os
import re
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

_MAX_LISTED = 12
MAX_SEED = 2**32 - 1

TRACER_LEAK = (
    "keeps a JAX array that was created during tracing, in a cache, a global or a lazy import: "
    "create it with NumPy, or when the module is imported"
)


def make_name_error(category: str, name: str, known: Iterable[str], hint: str = "") -> ValueError:
    """Return the error for a `name` outside `known`, with the closest match or a list of all.

    >>> make_name_error("argument", "gravty", ["gravity", "length"])
    ValueError("unknown argument 'gravty': did you mean 'gravity'?")
    >>> make_name_error("flag", "--steps", ["--sweep", "--total-steps"])
    ValueError("unknown flag '--steps': did you mean '--total-steps'?")
    """
    by_lowercase = {option.lower(): option for option in sorted(known)}
    word = name.lower().lstrip("-")
    matches = [option for option in by_lowercase if option.endswith((f"-{word}", f"_{word}"))]
    matches = matches or difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    matches = matches or [
        option for option in by_lowercase if name and option.startswith(name.lower())
    ]
    if matches:
        return ValueError(
            f"unknown {category} {name!r}: did you mean {by_lowercase[matches[0]]!r}?"
        )
    options = list(by_lowercase.values())
    listed = ", ".join(options[:_MAX_LISTED] + ["..."] * (len(options) > _MAX_LISTED))
    suggestion = f"choose from {listed} {hint}".rstrip() if options else "there are none"
    return ValueError(f"unknown {category} {name!r}: {suggestion}")


def check_arguments(
    factory: Callable[..., Any],
    arguments: Mapping[str, Any],
    extra_names: Collection[str] = (),
    complete: bool = True,
) -> None:
    """Raise ValueError unless `factory` accepts each of `arguments` outside `extra_names`.

    A string is rejected for a numeric or boolean parameter, because any string would count as true.
    If `complete` is set, all required arguments must be present.
    """
    factory_name = getattr(getattr(factory, "func", factory), "__name__", "the environment")
    parameters = inspect.signature(factory).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    known = [*(p.name for p in named if p.name != "_class"), *extra_names]
    if not any(p.kind == p.VAR_KEYWORD for p in parameters):
        for name in arguments:
            if name not in known:
                raise make_name_error(f"argument of {factory_name}", name, known)
    for parameter in named:
        value = arguments.get(parameter.name)
        if isinstance(value, str) and (expected := _describe_non_string_type(parameter)):
            raise ValueError(
                f"{parameter.name} of {factory_name} must be {expected}, not {value!r}"
            )
    missing = [p.name for p in named if p.default is p.empty and p.name not in arguments]
    if complete and missing:
        raise ValueError(f"{factory_name} needs a value for {', '.join(missing)}")


def _get_annotation_words(parameter: inspect.Parameter) -> set[str]:
    """Return the identifiers in the annotation of `parameter`, without evaluating it."""
    if parameter.annotation is parameter.empty:
        return set()
    words = re.findall(r"\w+", inspect.formatannotation(parameter.annotation))
    return {"None" if word == "Optional" else word for word in words} - {"typing", "Union"}


def _describe_non_string_type(parameter: inspect.Parameter) -> str | None:
    """Describe the type of `parameter`, or return None if it may accept a string."""
    types, default = _get_annotation_words(parameter) - {"None"}, parameter.default
    if not types & {"str", "Literal", "Any", "object"} and isinstance(default, numbers.Real):
        types = {"bool" if isinstance(default, bool) else "float"}
    if not types or not types <= {"bool", "int", "float"} or isinstance(default, str):
        return None
    return "true or false" if types == {"bool"} else "a number"


def replace_none_with_string(
    factory: Callable[..., Any], arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `arguments` with "none" in place of None for parameters that accept only strings."""
    parameters = inspect.signature(factory).parameters.values()
    string_names = {
        p.name
        for p in parameters
        if _get_annotation_words(p) == {"str"} or {"Literal", "none"} <= _get_annotation_words(p)
        if p.default is not None
    }
    return {k: "none" if x is None and k in string_names else x for k, x in arguments.items()}


def require_integer(name: str, value: object, minimum: int, maximum: float = 2**31 - 1) -> int:
    """Return `value` as an int. Raise ValueError unless it is an integer within the bounds.

    >>> require_integer("episodes", 1e3, minimum=1)
    1000
    """
    number: Any = cast(Any, value).item() if getattr(value, "shape", None) == () else value
    if type(number) not in (int, float) or not minimum <= number <= maximum or number % 1:
        bounds = (
            f"from {minimum} to {maximum:,}" if maximum < math.inf else f"of at least {minimum}"
        )
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(number)


def find_user_frame(error: BaseException) -> traceback.FrameSummary | None:
    """Return the innermost traceback frame of `error` that is in neither rlx nor a library."""
    libraries = f"{Path(__file__).parent}{os.sep}", sysconfig.get_path("stdlib"), "<"
    user_frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries)
        and not {"site-packages", "rlx_envs"} & set(Path(frame.filename).parts)
    ]
    return user_frames[-1] if user_frames else None


class TrainingError(RuntimeError):
    """A dead end, a non-finite number or an endless episode stopped training or evaluation."""


def format_number(number: float) -> str:
    """Format `number` with four significant digits, or as a dash if it is NaN.

    >>> [format_number(number) for number in (39.876, -123456.7, float("nan"))]
    ['39.88', '-123,457', '-']
    """
    if math.isnan(number):
        return "-"
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"
