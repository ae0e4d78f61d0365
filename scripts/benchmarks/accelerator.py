"""Run benchmarks and tests on an accelerator, without network access, and write a report."""

import os
import platform
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
import tyro

from benchmarks.processes import call_in_subprocess, get_device_kind
from benchmarks.selection import select_by_name
from rlx.backend.cpu.cores import count_usable_cores

ROOT = Path(__file__).parents[2]
_MAX_TEST_WORKERS = 12  # each worker allocates accelerator memory
_CORE_TESTS = (
    "tests/test_masking.py tests/test_maths.py tests/test_shaping.py tests/spaces/test_heads.py "
    "tests/ppo/test_advantages.py tests/ppo/test_trainer.py tests/ppo/test_resets.py "
    "tests/policy/test_policy.py"
)
_COMMAND_ENVS = ("Mining-10x10", "jumanji:TSP-v1", "pgx:connect_four", "MicroRTS-8x8")


def get_sections(on_cpu: bool) -> dict[str, list[str]]:
    """Return the arguments of `python` for each section. A section's commands run concurrently.

    On a CPU the sections are small, because they only test the report itself.
    """
    script, worker_count = "scripts/benchmark.py", min(count_usable_cores(), _MAX_TEST_WORKERS)
    envs = _COMMAND_ENVS[:1] if on_cpu else _COMMAND_ENVS

    def select_args(for_cpu: str, for_accelerator: str = "") -> str:
        return for_cpu if on_cpu else for_accelerator

    throughput = f"throughput {select_args('cartpole')} --compile-together --no-command --repeats 3"
    return {
        "commands": [f"{script} walk --env {env}" for env in envs],
        "learning": [f"{script} presets {select_args('Mining-10x10 --seeds 0', '--jobs 6')}"],
        "same-work": [f"{script} {throughput}"],
        "options": [f"{script} options {select_args('gymnax:CartPole-v1')}"],
        "resets": [f"{script} resets"],
        "profile": [
            f"{script} phases {select_args('cartpole', 'cartpole-wide breakout --kernels 8')}"
        ],
        "tests": [f"-m pytest -q --tb=short -p no:cacheprovider -n {worker_count} {_CORE_TESTS}"],
    }


def run_python(arguments: str, timeout: float, log_path: Path) -> tuple[str, bool]:
    """Run `python` with `arguments`, and return its output as Markdown and whether it succeeded.

    After `timeout` seconds the process is killed, and its partial output is returned.
    """
    start, argv = time.monotonic(), shlex.split(arguments)
    with log_path.open("a") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-u", *argv],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=log_file,
            text=True,
        )
    try:
        output, _ = process.communicate(timeout=timeout)
        status = f"**failed**; see {log_path.name}" if process.returncode else "succeeded"
    except subprocess.TimeoutExpired:
        for descendant in (*psutil.Process(process.pid).children(recursive=True), process):
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        output, status = process.communicate()[0], "**timed out**"
    summary = f"`python {shlex.join(argv)}` took {time.monotonic() - start:.0f} s and {status}."
    return f"{summary}\n\n{output}\n", process.returncode == 0


def main(
    sections: tyro.conf.Positional[tuple[str, ...]] = (),
    out: Path = Path("report"),
    timeout: float = 600.0,
) -> None:
    """Write SECTION.md after each section, and concatenate these files in report.md.

    Args:
        sections: Any of commands, learning, same-work, options, resets, profile and tests. All
            of them by default.
        out: The output directory. Results of other sections in it are kept.
        timeout: The timeout of each section, in seconds.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # many processes share the accelerator
    device_kind = call_in_subprocess(get_device_kind)
    commands_by_section = get_sections(on_cpu=device_kind == "cpu")
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "optax"))
    machine = f"{device_kind}, {count_usable_cores()} cores, Python {platform.python_version()}"
    run_with_timeout = partial(run_python, timeout=timeout, log_path=out / "errors.log")
    succeeded = True
    out.mkdir(parents=True, exist_ok=True)
    for name, commands in select_by_name(commands_by_section, sections).items():
        with ThreadPoolExecutor(len(commands)) as executor:
            outputs, success_flags = zip(*executor.map(run_with_timeout, commands), strict=True)
        text = f"## {name}\n\n{machine}, {versions}.\n\n{''.join(outputs)}"
        (out / f"{name}.md").write_text(text, encoding="utf-8")
        files = filter(Path.exists, (out / f"{section}.md" for section in commands_by_section))
        (out / "report.md").write_bytes(b"".join(map(Path.read_bytes, files)))
        print(text, flush=True)
        succeeded &= all(success_flags)
    sys.exit(not succeeded)
