"""Measure the effect of the masks and rewards, by changing one setting of the preset at a time."""

from pathlib import Path
from typing import Any

import rlx
from experiments.microrts.bots import BOT_NAMES
from experiments.tables import print_header, print_row

VARIANTS: dict[str, dict[str, Any]] = {
    "preset": {},
    "win-alone": {"potential": None},
    "events": {"potential": None, "env_args": {"rewards": "events"}},
    "source-mask": {"env_args": {"masks": "source"}},
    "no-mask": {"masking": "none"},
}


def main(
    variants: tuple[str, ...] = tuple(VARIANTS),
    seeds: tuple[int, ...] = (0, 1),
    games: int = 200,
    out: Path = Path("runs/microrts"),
) -> None:
    """Train or resume each variant, and print each seed's win rate against the built-in bots.

    Args:
        variants: The variants to train.
        seeds: The seeds. Each has a separate run directory.
        games: The number of sampled games against each bot, half as each player.
        out: The parent directory of the run directories.
    """
    if unknown_names := set(variants) - VARIANTS.keys():
        raise SystemExit(
            f"unknown variant {unknown_names.pop()!r}: expected one of {', '.join(VARIANTS)}"
        )
    print_header("variant", *BOT_NAMES)
    for name in variants:
        options, win_counts = VARIANTS[name], []
        for seed in seeds:
            if (path := out / f"{name}-{seed}").exists():
                rlx.runs.resume(path, quiet=True)
            else:
                rlx.runs.train("MicroRTS-8x8", path, seed=seed, quiet=True, **options)
            run, use_mask = rlx.runs.load(path, rewards="result"), "masking" not in options
            reports = (
                rlx.runs.evaluate(run, games, opponent=bot, use_mask=use_mask) for bot in BOT_NAMES
            )
            win_counts.append(
                [sum(seat["wins"] for seat in report["seats"].values()) for report in reports]
            )
        counts_by_bot = zip(*win_counts, strict=True)
        cells = (", ".join(f"{count / games:.0%}" for count in counts) for counts in counts_by_bot)
        print_row(name, *cells)
