"""The scripts use internal names of rlx. These tests fail if such a name changes."""

import functools
import importlib
import pkgutil
import shlex
from pathlib import Path

import pytest
import tyro

import benchmark
from benchmarks import accelerator
from benchmarks.training import ablations
from rlx.backend import get_backend
from rlx.backend.cpu import CpuBackend

ROOT = Path(__file__).parents[2]
MODULE_NAMES = sorted(
    ".".join(path.relative_to(ROOT / "scripts").with_suffix("").parts).removesuffix(".__init__")
    for path in (ROOT / "scripts").rglob("*.py")
)
BASELINE_PACKAGES = {"equinox", "jaxnasium", "rejax", "sb3_contrib", "stable_baselines3", "torch"}


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_script_module_imports(name):
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name not in BASELINE_PACKAGES:
            raise
        pytest.skip(f"needs {error.name}, from the peers dependency group")


def test_benchmark_launcher_names_modules_with_main():
    for module_name in benchmark.MODULES.values():
        assert callable(pkgutil.resolve_name(f"benchmarks.{module_name}:main"))


@pytest.mark.parametrize("ablation", ablations.ABLATIONS.values(), ids=ablations.ABLATIONS)
def test_ablation_replaces_existing_attributes(ablation):
    assert set(ablation.workloads) <= ablations.WORKLOADS.keys()
    for name, replacement in ablation.overrides.items():
        assert getattr(CpuBackend, name) != replacement
    for target, replacement in ablation.patches.items():
        assert pkgutil.resolve_name(target) != replacement
    with ablations.apply_ablation(ablation):
        for name, replacement in ablation.overrides.items():
            assert getattr(type(get_backend()), name) == replacement


def parse_benchmark_args(name, args):
    main = pkgutil.resolve_name(f"benchmarks.{benchmark.MODULES[name]}:main")
    tyro.cli(functools.wraps(main)(lambda *args, **kwargs: None), args=args)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_accelerator_sections_have_valid_arguments(on_cpu):
    sections = accelerator.get_sections(on_cpu)
    (pytest_command,) = sections.pop("tests")
    test_paths = [arg for arg in shlex.split(pytest_command) if arg.startswith("tests/")]
    assert test_paths
    assert [path for path in test_paths if not (ROOT / path).exists()] == []
    for commands in sections.values():
        for script, name, *args in map(shlex.split, commands):
            assert (ROOT / script).exists()
            parse_benchmark_args(name, args)
