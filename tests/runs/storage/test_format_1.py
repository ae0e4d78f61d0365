"""Runs stored by the first release. Never regenerate them: later releases must open them."""

import json
import re
import shutil

import jax
import numpy as np
import pytest

import rlx
from rlx.runs.storage.arrays import flatten_state, get_state_shapes
from tests.ppo.probes import Recall
from tests.runs.tiny import ROOT

pytestmark = pytest.mark.usefixtures("without_curve")


def test_format_1_run_opens_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # its config names the environment by a relative path
    run = rlx.runs.load(shutil.copytree("tests/runs/data/format_1", tmp_path / "run"))
    obs = {"cell": np.float32(101), "time": np.float32(2)}
    expected = [[-0.5384557, 0.5357643, 0.0037435], [-0.4451562, 0.4457914, -0.0031499]]
    np.testing.assert_allclose([run.policy(n).logits(obs) for n in (0, 1)], expected, atol=1e-5)

    before = run.metrics()
    rows = rlx.runs.resume(run, quiet=True).metrics()
    assert rows[:2] == before and [row["steps"] for row in rows[::2]] == [96, 160, 256, 320]
    assert min(row["episode_return"] for row in rows[-2:]) > 0.7


PINNED = json.loads((ROOT / "tests/runs/data/kinds_1/pinned.json").read_text())


def add_variance(policy, amount):
    moments = jax.tree.map_with_path(
        lambda path, x: x + amount * (path[-1].name == "variance"), policy.obs_moments
    )
    return policy.replace(obs_moments=moments)


def compute_first_logits(run, extra_variance=0.0):
    policies = [add_variance(run.policy(trial.number), extra_variance) for trial in run.lanes]
    obs = run.env.reset(jax.random.key(7))[1].obs
    return [policy.logits(obs, policy.initial_memory()) for policy in policies]


@pytest.mark.parametrize("name", PINNED)
def test_format_1_run_reproduces_pinned_outputs(name, tmp_path, monkeypatch):
    """Compare with the first release's outputs, before and after it resumed for one update."""
    monkeypatch.chdir(ROOT)
    run = rlx.runs.load(shutil.copytree(f"tests/runs/data/kinds_1/{name}", tmp_path / "run"))
    np.testing.assert_allclose(compute_first_logits(run), PINNED[name]["logits"], atol=1e-5)
    policy, ts = run.policy(0), run.env.reset(jax.random.key(7))[1]
    action, _ = policy.step(None, ts.obs, ts.mask, policy.initial_memory(), greedy=True)
    if name == "gymnasium":  # Its actions start at -1, and the first release counted them from 0.
        action = action + 1
    np.testing.assert_allclose(action, PINNED[name]["greedy"], atol=1e-5)

    # With Adam's state lost, the logits of every run would differ by over 0.02.
    resumed = rlx.runs.resume(run, quiet=True)
    if name == "poker":  # Advantages no longer use the critic's value of the opponent's hand.
        assert resumed.checkpoints() == [64, 96]
        return
    # Format 1 added 1e-8 to each variance permanently. Now the third update removes a third of it.
    logits = compute_first_logits(resumed, extra_variance=1e-8 / 3)
    np.testing.assert_allclose(logits, PINNED[name]["resumed"], atol=1e-4)


def test_stored_array_names_are_stable():
    network = rlx.networks.Recurrent(4, ())
    ppo = rlx.PPO(Recall(), network=network, potential=lambda _: 0.0, normalize_obs=True)
    names = {
        re.sub(r"(Dense_|actor\.|critic\.|recurrence).*", "*", x)
        for x in flatten_state(get_state_shapes(ppo))
    }
    assert names == {
        *("update", "key", "fault", "fault_update", "prior_updates", "params.*"),
        *("optimizer.0.count", "optimizer.0.mu.*", "optimizer.0.nu.*"),
        *("obs_moments.mean", "obs_moments.variance"),
        *("return_size.mean_square", "return_size.returns"),
        *(f"actors.position.{x}" for x in ("state.0", "state.1", "obs", "mask", "player")),
        *("actors.potential.", "actors.memory", "actors.first"),
        *(f"totals.episode_{x}" for x in ("return", "length", "shaping")),
    }
