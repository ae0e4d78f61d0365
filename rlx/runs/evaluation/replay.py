"""Writing the best episode of a policy as a GIF and as the environment's result files."""

import logging
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from rlx.policy import evaluation
from rlx.runs.evaluation.episodes import evaluate_in_batches
from rlx.runs.run import load
from rlx.runs.storage.outputs import resolve_output_path, stage_outputs


class Replay(NamedTuple):
    """The return and length of the best episode, and the files written for it."""

    episode_return: float
    length: int
    files: list[Path]


def play(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    lane: int | None = None,
    episodes: int = 100,
    greedy: bool = False,
    checkpoint: int | None = None,
    seed: int = 0,
    fps: float = 8.0,
    max_steps: int = evaluation.MAX_STEPS,
) -> Replay:
    """Run `episodes` episodes, and write the best as a GIF and as the environment's result files.

    Args:
        run: A `Run`, or its directory.
        out: The GIF file, after which the other files are named. By default, play.gif in the run
            directory. A long episode is subsampled to 300 frames.
        lane: The index of the trial. By default, `run.best()`.
        episodes: The number of episodes from which the best is chosen.
        greedy: Take the most probable action instead of sampling.
        checkpoint: The step count of a checkpoint. By default, as in `Run.policy`.
        seed: The seed of the episodes.
        fps: Frames per second.
        max_steps: An episode with more steps is an error.

    Returns:
        The return and length of that episode, and the paths of the files.
    """
    run = load(run)
    if not 0 < fps <= 50:
        raise ValueError(f"fps must be above 0 and at most 50, not {fps}")
    path = resolve_output_path(out or run.path / "play.gif")
    lane = run.best() if lane is None else lane
    policy, env = run.policy(lane, checkpoint), run.lanes[lane].ppo.env
    results = evaluate_in_batches(env, policy, episodes, seed, greedy=greedy, max_steps=max_steps)
    best_index = np.lexsort((-results.returns, ~results.feasible))[0]
    if not results.feasible[best_index]:
        logging.getLogger("rlx").warning("none of %d episodes is feasible", len(results.feasible))
    key = jax.random.wrap_key_data(results.keys[best_index])
    replay_episode = partial(
        evaluation.play, policy=policy, key=key, greedy=greedy, max_steps=int(max_steps)
    )
    prefix = path.with_suffix("") if path.suffix.lower() == ".gif" else path
    with stage_outputs(prefix, "play") as staged_prefix:
        if not (staged_files := env.write_replay(replay_episode, staged_prefix, fps)):
            raise ValueError(f"{run.config.env} has no render or write_result method for a replay")
    files = [_rebase_path(Path(x), staged_prefix.parent, path.parent) for x in staged_files]
    return Replay(float(results.returns[best_index]), int(results.lengths[best_index]), files)


def _rebase_path(path: Path, old_parent: Path, new_parent: Path) -> Path:
    """Replace `old_parent` by `new_parent` in `path`, if `path` is inside it."""
    is_inside = path.resolve().is_relative_to(old_parent.resolve())
    return new_parent / path.resolve().relative_to(old_parent.resolve()) if is_inside else path
