"""End-to-end test of job-shop training, evaluation and replay on the command line."""

import json
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import pytest
from PIL import Image

from rlx.cli import main
from rlx_envs.jobshop import DISPATCH_RULES
from tests.envs.jobshop.validator import (
    compute_rule_makespan,
    format_shop,
    make_random_shop,
    validate_csv,
)


def run_cli(*args):
    with redirect_stdout(StringIO()) as output:
        assert main(list(map(str, args))) == 0
    return output.getvalue()


@pytest.mark.usefixtures("optimized")
@pytest.mark.presets
def test_jobshop_policy_beats_dispatch_rules_on_larger_instance(tmp_path):
    shop, file, run_directory = make_random_shop(0, 10, 6), tmp_path / "shop.txt", tmp_path / "run"
    file.write_text(format_shop(shop))
    size_args = "--env-arg", "jobs=6", "--env-arg", "machines=4"
    run_cli("train", "JobShop", *size_args, "--total-steps", 100_000, "--out", run_directory)

    instance_args = run_directory, "--env-arg", f"instance={file}", "--episodes", 100
    report = json.loads(run_cli("eval", *instance_args, "--json"))
    rule_makespans = [compute_rule_makespan(shop, rule) for rule in DISPATCH_RULES]
    assert -report["best_return"] < min(rule_makespans)
    assert -report["mean_return"] < np.mean(rule_makespans)
    assert (report["mean_length"], report["illegal_actions"]) == (60, 0)

    run_cli("play", *instance_args, "--out", tmp_path / "best")
    validate_csv(shop, tmp_path / "best.csv", -report["best_return"])
    with Image.open(tmp_path / "best.png") as chart, Image.open(tmp_path / "best.gif") as animation:
        colors = [rgb for count, rgb in chart.getcolors(10_000) if count > 500]
        assert sum(len(set(rgb)) > 1 for rgb in colors) == 10  # one per job, plus grays
        assert animation.n_frames == 61
