import pytest

from rlx.cli import main
from tests.runs.conftest import (  # noqa: F401
    child_process_settings,
    finished_run,
    stopped_run,
    swept_run,
    without_curve,
)


@pytest.fixture
def run_command(capsys):
    """A function that runs a command, asserts that it succeeds, and returns its stdout."""

    def run_and_capture(*args):
        capsys.readouterr()
        status = main([str(arg) for arg in args])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run_and_capture
