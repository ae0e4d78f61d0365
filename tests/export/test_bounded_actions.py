"""Exports of policies whose continuous actions have bounds."""

import jax
import numpy as np
import onnxruntime
import pytest
from scipy import stats

import rlx
from rlx.networks import MLP
from rlx.spaces import Bounds, Box, Dict, Discrete, Each
from tests.policy.helpers import make_random_policy

BATCH_SIZE = 500
FORCE = Box(-1, 1, (2,))  # its logits are the means and the log standard deviations
SPACES = {"box": FORCE, "each": Each(Dict(kind=Discrete(3), force=FORCE), 4)}


class RandomBounds(rlx.Env):
    space: rlx.spaces.Space = rlx.static()

    action_space = property(lambda self: self.space)

    def reset(self, key):
        units = self.space.heads[0].units
        low = jax.random.uniform(key, (*units, 2), minval=-1.2, maxval=0.8)
        mask = Bounds(low, low + 0.5)
        if units:
            mask = {"kind": np.ones((*units, 3), bool), "force": mask}
        return 0, rlx.TimeStep(low.ravel()[:2], mask)

    def step(self, key, state, action):
        return self.reset(key)


class Case:
    """A policy with a batch of inputs. Row 0 has a NaN bound, and row 1 has empty intervals."""

    def __init__(self, space):
        self.env, rng = RandomBounds(space), np.random.default_rng(0)
        self.policy = make_random_policy(self.env, MLP((8,)), condition_heads=False)
        self.has_units, shape = isinstance(space, Each), (BATCH_SIZE, *space.heads[0].units)
        self.obs = rng.standard_normal((BATCH_SIZE, 2), np.float32)
        low = rng.uniform(-1.2, 0.8, (*shape, 2)).astype(np.float32)
        high = low + np.float32(0.5)
        low[0, 0], high[1], high[2], low[3] = np.nan, -2, np.inf, -np.inf
        self.mask = {"low": low, "high": high}
        self.low, self.high = low[2:].clip(-1, 1), high[2:].clip(-1, 1)
        if self.has_units:
            self.kind = rng.integers(3, size=shape)
            self.mask = {"kind": np.eye(3, dtype=bool)[self.kind], "force": self.mask}
        logits = np.asarray(self.policy.logits(self.obs)).reshape(*shape, -1)[2:]
        self.mean, self.std = logits[..., -4:-2], np.exp(logits[..., -2:])

    def validate_action(self, action):
        """Assert that `action` is legal, and return its continuous part from row 2 on."""
        force = np.asarray(action["force"] if self.has_units else action)
        np.testing.assert_array_equal(force[0], np.nan)
        np.testing.assert_array_equal(force[1], 0 if self.has_units else np.nan)
        assert ((self.low <= force[2:]) & (force[2:] <= self.high)).all()
        if self.has_units:
            np.testing.assert_array_equal(action["kind"][1:], self.kind[1:])
        return force[2:]


@pytest.fixture(scope="module", params=SPACES)
def case(request):
    return Case(SPACES[request.param])


def load_stablehlo(case, path, sample):
    rlx.runs.export_policy(case.env, case.policy, path, sample=sample)
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_stablehlo_greedy_action_is_mean_clipped_to_bounds(case, tmp_path):
    program = load_stablehlo(case, tmp_path / "policy.jax", sample=False)
    force = case.validate_action(program.call(case.obs, case.mask))
    np.testing.assert_allclose(force, case.mean.clip(case.low, case.high), atol=1e-5)


def test_stablehlo_samples_truncated_normal_distribution(case, tmp_path):
    program = load_stablehlo(case, tmp_path / "policy.jax", sample=True)
    force = case.validate_action(program.call(case.obs, case.mask, np.zeros(2, np.uint32)))
    low, high, z = ((np.float64(x) - case.mean) / case.std for x in (case.low, case.high, force))
    assert stats.kstest(stats.truncnorm.cdf(z, low, high).ravel(), "uniform").pvalue > 1e-3


def test_onnx_returns_clipped_mean_and_parameters_before_truncation(case, tmp_path):
    model = rlx.runs.export_policy(case.env, case.policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(model)
    if case.has_units:
        inputs = {f"mask.force.{name}": x for name, x in case.mask["force"].items()}
        inputs["mask.kind"] = case.mask["kind"]
    else:
        inputs = {f"mask.{name}": x for name, x in case.mask.items()}
    names = [x.name for x in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, {"obs": case.obs, **inputs}), strict=True))
    if case.has_units:
        action = {name: outputs[f"action.{name}"] for name in ("kind", "force")}
        parameters = outputs["gaussians"][:, :, 0]
    else:
        action, parameters = outputs["action"], outputs["probabilities"]
    force = case.validate_action(action)
    np.testing.assert_allclose(force, case.mean.clip(case.low, case.high), atol=1e-5)
    expected = np.concatenate([case.mean, case.std], -1)
    np.testing.assert_allclose(parameters[2:], expected, atol=1e-5, rtol=1e-5)
    assert np.isnan(parameters[0]).all()
