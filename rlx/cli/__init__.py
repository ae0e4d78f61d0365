"""The `rlx` command. Each subcommand is a function whose module is imported only when it runs."""

import atexit
import gc
import inspect
import logging
import pkgutil
import re
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rlx.cli.cache import enable_compilation_cache
from rlx.errors import TRACER_LEAK, TrainingError, find_user_frame, make_name_error

EXIT_FAILURE, EXIT_INVALID_INPUT = 1, 2

# tyro's subcommands need every signature in advance, which would import JAX for `rlx --help`.
COMMANDS = {
    "train": ("training:train_run", "Train on an environment, in a new run directory"),
    "tune": ("training:tune_run", "Search for the best settings, and train with them"),
    "resume": ("training:resume_run", "Resume a stopped run"),
    "eval": ("evaluation:evaluate_run", "Evaluate a run's policies on complete episodes"),
    "solve": ("solving:solve_instances", "Search for the best plan for an instance"),
    "rate": ("evaluation:rate_agents", "Rate the agents of a game in a round robin"),
    "play": ("outputs:write_replay", "Write an episode as a GIF"),
    "plot": ("outputs:plot_runs", "Plot learning curves and compare runs"),
    "export": ("outputs:export_run", "Export a policy for JAX or ONNX"),
    "check": ("environments:check_environment", "Check an environment for errors"),
    "audit": ("environments:audit_bonus", "Test whether a bonus can change the optimal policy"),
    "list": ("environments:list_environments", "List the available environments"),
}


def main(args: Sequence[str] | None = None) -> int:
    """Run the command line `args`, and return its exit status: 128 + N after signal N."""
    name, *command_args = list(sys.argv[1:] if args is None else args) or ["--help"]
    if name in ("-h", "--help"):
        lines = [f"  {command:8}{summary}" for command, (_, summary) in COMMANDS.items()]
        footer = "\n`rlx COMMAND --help` lists the options of a command."
        print("usage: rlx COMMAND ...\n", *lines, footer, sep="\n")
        return 0
    if name == "--version":
        from importlib.metadata import version

        print("rlx", version("rlx"))
        return 0
    enable_compilation_cache()
    # Imports and tracing create millions of long-lived objects, which take a second to scan.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    handler, logger = _StderrHandler(), logging.getLogger("rlx")
    logger.addHandler(handler)
    logger.propagate = False  # a library may have added a handler to the root logger
    try:
        return _run_command(name, command_args)
    except KeyboardInterrupt as interrupt:
        print(f"rlx: stopped{f' and {interrupt}' if interrupt.args else ''}", file=sys.stderr)
        return 128 + getattr(interrupt, "signal", 2)
    except Exception as error:
        if (message := _format_error(error)) is None:
            raise  # a bug in rlx, which needs its traceback
        print(f"rlx: error: {message}", file=sys.stderr)
        return EXIT_FAILURE if isinstance(error, TrainingError) else EXIT_INVALID_INPUT
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _run_command(name: str, args: list[str]) -> int:
    if name not in COMMANDS:
        raise make_name_error("command", name, COMMANDS)
    start_time = time.monotonic()
    from rlx.cli.arguments import parse_arguments

    command = pkgutil.resolve_name(f"rlx.cli.{COMMANDS[name][0]}")
    try:
        arguments = parse_arguments(command, name, args)
        if "start_time" in arguments:
            arguments["start_time"] = start_time
        return command(**arguments) or 0
    except (ValueError, RuntimeError) as error:
        # JAX wraps the exceptions of a host environment, and drops the user's stack frames.
        callback = sys.modules.get("rlx.adapters.host.callback")
        if callback and (original := callback.unwrap_callback_error(error)) is not error:
            raise original from None
        raise


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because the progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"rlx: {record.getMessage()}", file=sys.stderr)


def _format_error(error: Exception) -> str | None:
    """Return `error` as one line with its source location, or None if the user did not cause it."""
    location = _format_source_location(error)
    if isinstance(error, TrainingError | ValueError | OSError | MemoryError | NotImplementedError):
        return " ".join(str(error).splitlines()) + location
    if match := re.search(r"leaked intermediate value was created on line (.+?):(\d+)", str(error)):
        return f"the code {TRACER_LEAK} ({match[1]}, line {match[2]})"
    cause = error.msg if isinstance(error, SyntaxError) else str(error).strip()
    first_line = f"{type(error).__name__}: {cause}".partition("\n")[0]  # JAX appends long hints
    return first_line + location if location else None


def _format_source_location(error: Exception) -> str:
    """Return " (FILE, line N)" for the user code that caused `error`, or an empty string."""
    if isinstance(error, SyntaxError) and error.filename and Path(error.filename).is_file():
        return f" ({error.filename}, line {error.lineno})"
    if isinstance(error, NotImplementedError):  # a method is missing, so report its class
        *_, (last_frame, _) = traceback.walk_tb(error.__traceback__)
        if last_frame.f_globals["__name__"] == "rlx.env":
            cls = type(last_frame.f_locals["self"])
            with suppress(OSError, TypeError):  # the class has no source file
                return f" ({inspect.getfile(cls)}, line {inspect.getsourcelines(cls)[1]})"
    frame = find_user_frame(error)
    return f" ({frame.filename}, line {frame.lineno})" if frame else ""
