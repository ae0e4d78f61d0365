"""The commands that write a file from a run: `play`, `export` and `plot`."""

from pathlib import Path
from typing import Any

from tyro.conf import Positional

import rlx
from rlx.cli.arguments import ExplicitFlags
from rlx.cli.selection import PolicySelection


def write_replay(
    policy: PolicySelection,
    out: Path | None = None,
    episodes: int = 100,
    greedy: bool = False,
    seed: int = 0,
    max_steps: int = 100_000,
    fps: float = 8.0,
) -> None:
    """Write an episode as a GIF that shows the legal actions, with the environment's result files.

    Args:
        out: The GIF file, after which the other files are named. By default, play.gif in the run
            directory.
        episodes: Run this many episodes, and keep the best. In a game the policy controls all
            players.
        greedy: Take the most probable action instead of sampling.
        seed: The seed of the episodes.
        max_steps: An episode with more steps is an error.
        fps: Frames per second.
    """
    run, index = policy.load_best_trial()
    replay = rlx.runs.play(
        run,
        out,
        lane=index,
        episodes=episodes,
        greedy=greedy,
        checkpoint=policy.checkpoint,
        seed=seed,
        fps=fps,
        max_steps=max_steps,
    )
    suffix = f", the best of {episodes:,} episodes" if episodes > 1 else ""
    print(f"Return {replay.episode_return:.7g} in {replay.length:,} steps{suffix}")
    print("Wrote", ", ".join(map(str, replay.files)))


def export_run(
    policy: PolicySelection,
    out: Path | None = None,
    sample: bool = False,
    explicit_flags: ExplicitFlags = frozenset(),
) -> None:
    """Export a policy, with its normalizer and masking, as one ONNX or `jax.export` file.

    Args:
        out: The file, which ends in .onnx or .jax. By default, policy.jax in the run directory.
        sample: Sample the action, with a PRNG key as the last argument. This is the default in a
            game with hidden information.
    """
    from rlx.policy.agents import requires_sampling
    from rlx.runs.exporting import EXPORT_FILE

    run, index = policy.load_best_trial()
    path = out or run.path / EXPORT_FILE
    override = sample if "sample" in explicit_flags else None
    exported = rlx.runs.export(run, path, lane=index, checkpoint=policy.checkpoint, sample=override)
    sample = requires_sampling(run.env) if override is None else override
    if isinstance(exported, bytes):
        _print_onnx_usage(exported, path, sample)
    else:
        _print_jax_usage(exported, path, sample)


def _print_onnx_usage(model: bytes, path: Path, sample: bool) -> None:
    import onnx

    graph = onnx.load_from_string(model).graph
    print(f"Wrote {path}, which agrees with the policy under ONNX Runtime.\n")
    for role, values in (("input", graph.input), ("output", graph.output)):
        print(*(f"  {role} {onnx.helper.printable_value_info(x)[1:]}" for x in values), sep="\n")
    if sample:
        print("\nThis game has hidden information, so sample from `probabilities`.")


def _print_jax_usage(exported: Any, path: Path, sample: bool) -> None:
    inputs, _ = exported.in_tree.unflatten(x.str_short() for x in exported.in_avals)
    outputs = exported.out_tree.unflatten(x.str_short() for x in exported.out_avals)
    input_names = ["obs", "mask", "memory", "first"][: len(inputs) - sample] + ["key"] * sample
    output_names = "action, memory" if "memory" in input_names else "action"
    print(
        f"Wrote {path}. With jax and flatbuffers installed:\n\n"
        f"  policy = jax.export.deserialize(bytearray(open({str(path)!r}, 'rb').read()))\n"
        f"  {output_names} = policy.call({', '.join(input_names)})\n"
    )
    for name, shapes in (*zip(input_names, inputs, strict=True), (output_names, outputs)):
        print(f"  {name}: {shapes}")


def plot_runs(
    dirs: Positional[list[Path]],
    metric: str = "episode_return",
    out: Path | None = None,
    title: str = "",
) -> None:
    """Plot the learning curves of runs with confidence intervals, and print their results.

    Args:
        dirs: The run directories.
        metric: A key of metrics.jsonl.
        out: The image file: PNG, SVG or PDF. By default, plot.png in the first run directory.
        title: The title of the plot.
    """
    if not dirs:
        raise ValueError("expected at least one run directory")
    from rlx.runs.report.summary import TABLE_CAPTION, format_results_table

    path = out or dirs[0] / "plot.png"
    path = path if path.suffix or not path.name else path.with_suffix(".png")
    rlx.runs.plot(*dirs, metric=metric, out=path, title=title)
    results = [
        result._replace(point={"run": directory} | result.point) if len(dirs) > 1 else result
        for directory in dirs
        for result in rlx.runs.summarize(directory)
    ]
    print(format_results_table(results), TABLE_CAPTION, f"Wrote {path}", sep="\n")
