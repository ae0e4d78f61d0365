"""Kill a run with SIGKILL at random times, resume it, and compare it with an uninterrupted run.

python scripts/kill_and_resume.py --kills 20
"""

import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

RLX_COMMAND = [sys.executable, "-c", "import sys, rlx.cli; sys.exit(rlx.cli.main())"]
TRAIN_ARGS = ["train", "GridWorld-10x10", "--checkpoint-seconds=0.3"]
STEPS_PER_KILL = 1_000_000  # more than a fast machine trains between two kills
KILL_PHASES = ("training", "saving", "training", "saving", "starting")


def find_latest_checkpoint(run_directory: Path) -> Path | None:
    """Return the checkpoint with the highest step count, or None if there is none."""
    paths = [path for path in run_directory.glob("checkpoints/*") if path.name.isdecimal()]
    return max(paths, key=lambda path: int(path.name), default=None)


def start_and_kill_run(run_directory: Path, train_args: list[str], phase: str) -> bool:
    """Start or resume the run and kill it in `phase`. Return whether a save was in progress."""
    if (run_directory / "config.toml").exists():
        args = ["resume", str(run_directory)]
    else:
        args = [*train_args, f"--out={run_directory}"]
    previous_checkpoint = find_latest_checkpoint(run_directory)
    partial_checkpoint = run_directory / "checkpoints/scratch"
    with subprocess.Popen([*RLX_COMMAND, *args, "--quiet"]) as process:

        def wait_until(condition: Callable[[], bool]) -> None:
            while not condition() and process.poll() is None:
                time.sleep(0.01)

        if phase == "starting":
            time.sleep(random.uniform(0, 4))
        else:
            wait_until(lambda: find_latest_checkpoint(run_directory) != previous_checkpoint)
            time.sleep(random.uniform(0, 0.2))
        if phase == "saving":
            wait_until(partial_checkpoint.exists)
            time.sleep(random.uniform(0, 0.05))
        if process.poll() is not None:
            sys.exit(
                f"the run exited with code {process.returncode} before it was killed; "
                f"if it finished, increase STEPS_PER_KILL ({STEPS_PER_KILL:,})"
            )
        process.kill()
    return phase != "starting" and partial_checkpoint.exists()


def read_checksums(run_directory: Path) -> str:
    """Return the index of the latest checkpoint, which has a checksum for every array."""
    return Path(find_latest_checkpoint(run_directory) or run_directory, "index.json").read_text()


def main(kills: int = 20) -> None:
    """Exit with status 0 if a killed and resumed run equals an uninterrupted run.

    Args:
        kills: The number of times to kill the run.
    """
    train_args = [*TRAIN_ARGS, f"--total-steps={(kills + 1) * STEPS_PER_KILL}"]
    with tempfile.TemporaryDirectory() as directory:
        reference, killed = Path(directory, "reference"), Path(directory, "killed")
        subprocess.run([*RLX_COMMAND, *train_args, f"--out={reference}", "--quiet"], check=True)
        phases = itertools.islice(itertools.cycle(KILL_PHASES), kills)
        interrupted_saves = sum(start_and_kill_run(killed, train_args, phase) for phase in phases)
        subprocess.run([*RLX_COMMAND, "resume", str(killed), "--quiet"], check=True)
        same_state = read_checksums(reference) == read_checksums(killed)
        expected_rows = (reference / "metrics.jsonl").read_text()
        same_metrics = (killed / "metrics.jsonl").read_text() == expected_rows
    print(
        f"{kills} kills, {interrupted_saves} during a save. "
        f"Same state: {same_state}. Same metrics: {same_metrics}."
    )
    sys.exit(0 if same_state and same_metrics else 1)
