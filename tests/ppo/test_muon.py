"""Muon, against the implementation of optax."""

import jax
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

from rlx.ppo.muon import muon

SHAPES = {"tall": (300, 16), "wide": (16, 100), "square": (20, 16), "filters": (3, 3, 8, 16)}


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("rank", [0, 1, 16])
def test_muon_matches_optax_in_updates_and_state_names(rank):
    rng = np.random.default_rng(rank)

    def sample_tree(rank):
        """A low rank is the worst case for the Gram matrix."""
        kernels = {
            name: rng.normal(size=(*shape[:-1], rank)) @ rng.normal(size=(rank, shape[-1]))
            for name, shape in SHAPES.items()
        }
        return jax.tree.map(np.float32, kernels | {"head": rng.normal(size=(16, 2))})

    axes = {k: MuonDimensionNumbers(tuple(range(len(x) - 1)), -1) for k, x in SHAPES.items()}
    reference = optax.contrib.muon(
        0.5,
        weight_decay=0.1,
        adam_weight_decay=0.1,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=axes | {"head": None},
    )
    params, gradients = sample_tree(16), [sample_tree(rank) for _ in range(2)]

    def run_steps(optimizer):
        state, update = optimizer.init(params), jax.jit(optimizer.update)
        for gradient in gradients:
            updates, state = update(gradient, state, params)
        return dict(jax.tree.leaves_with_path((updates, state)))

    actual, expected = run_steps(muon(0.5, weight_decay=0.1)), run_steps(reference)
    assert actual.keys() == expected.keys()
    for path, array in expected.items():
        np.testing.assert_allclose(actual[path], array, atol=1e-3, err_msg=str(path))
