"""A flax NNX network in a run directory."""

from pathlib import Path

import jax
import numpy as np
import pytest

import rlx
from rlx.registry import load_object
from rlx.runs.config.building import build_trainer
from rlx.runs.config.resolution import resolve_config
from tests.runs.tiny import BATCH_SIZE, ENV, assert_same_run, read_final_arrays

pytestmark = pytest.mark.usefixtures("without_curve")

NETWORK = f"{Path(__file__).with_name('user_components.py')}:LinearNNX"


def test_nnx_network_trains_resumes_and_exports(tmp_path):
    options = {"network": NETWORK, "network_args": {"hidden": 3, "gain": 0.5}, "quiet": True}
    options |= {"normalize_obs": False, "milestones": 0}
    rlx.runs.train(ENV, tmp_path / "resumed", stop_at=4 * BATCH_SIZE, **options)
    run = rlx.runs.resume(tmp_path / "resumed", quiet=True)
    assert_same_run(run, rlx.runs.train(ENV, tmp_path / "uninterrupted", **options))

    saved = {name: array[0] for name, array in read_final_arrays(run).items()}
    inputs = np.float32([[1, 2], [-3, 0], [100, 5]])
    hidden = inputs @ saved["params.first.kernel"] + saved["params.first.bias"]
    expected = 0.5 * (hidden @ saved["params.second.kernel"] + saved["params.second.bias"])[:, :3]
    obs = {"cell": inputs[:, 0], "time": inputs[:, 1]}
    assert hidden.shape == (3, 3)
    np.testing.assert_allclose(run.policy().logits(obs), expected, rtol=1e-5, atol=1e-5)
    rlx.runs.export(run)
    exported = jax.export.deserialize(bytearray((run.path / "policy.jax").read_bytes()))
    assert exported.call(obs, np.ones((3, 3), bool)).tolist() == expected.argmax(1).tolist()


def test_resolve_config_stores_nnx_network_by_class_and_arguments():
    network = rlx.networks.from_nnx(load_object(NETWORK), gain=2.0)
    config = resolve_config({"env": ENV, "network": network})
    assert (config.network, config.network_args) == (NETWORK, {"gain": 2.0})
    assert build_trainer(config).network == network
    with pytest.raises(ValueError, match="did you mean 'gain'"):
        resolve_config({"env": ENV, "network": NETWORK, "network_args": {"gian": 1}})
