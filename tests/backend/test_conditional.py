import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlx.backend.conditional import CostModel, plan_chunks, update_rows
from rlx.backend.cost import estimate_cost, get_used_arguments

ROW_COUNT, WIDTH = 50, 1000
MODELS = {
    "single rows": CostModel(operations_per_launch=1, operations_per_branch=0),
    "padded chunks": CostModel(operations_per_launch=1000, operations_per_branch=0),
    "whole batch": CostModel(operations_per_launch=10**6, operations_per_branch=0),
    "no branch": CostModel(operations_per_launch=10**6, operations_per_branch=10**12),
}


def compute_rows(inputs, rows):
    return {"x": jnp.tanh(rows["x"] + inputs[:, None]), "count": rows["count"] + 1}


@jax.jit(static_argnames="model")
def update_two_trials(flags, inputs, rows, model):
    return jax.vmap(lambda x: update_rows(x, compute_rows, inputs, rows, model))(flags)


@pytest.mark.parametrize("model", MODELS)
@given(st.integers(0, 2**32), st.lists(st.integers(0, ROW_COUNT), min_size=2, max_size=2))
def test_update_rows_updates_each_flagged_row_once(model, seed, flag_counts):
    rng = np.random.default_rng(seed)
    flags = np.stack([rng.permutation(ROW_COUNT) < count for count in flag_counts])
    inputs, x = rng.normal(size=ROW_COUNT), rng.normal(size=(ROW_COUNT, WIDTH))
    rows = {"x": x, "count": np.zeros(ROW_COUNT, int)}
    updated = update_two_trials(flags, inputs, rows, MODELS[model])
    expected = np.where(flags[..., None], np.tanh(x + inputs[:, None]), x)
    np.testing.assert_allclose(updated["x"], expected, atol=1e-5)
    np.testing.assert_array_equal(updated["count"], flags)


def test_chunk_size_grows_with_launch_overhead():
    rows = {"x": jnp.zeros((ROW_COUNT, WIDTH)), "count": jnp.zeros(ROW_COUNT, int)}
    cost = estimate_cost(jax.make_jaxpr(compute_rows)(jnp.zeros(ROW_COUNT), rows).jaxpr)
    single, padded, unchunked, _ = (plan_chunks(cost, ROW_COUNT, 2, x) for x in MODELS.values())
    assert single[0] == 1 < padded[0] and unchunked is None


def test_estimate_cost_counts_iterations_and_skips_dead_or_constant_code():
    def accumulate_constant(x, unused):
        jnp.sort(unused)
        constant = jnp.cumsum(jnp.ones(10))
        return jax.lax.scan(lambda x, _: (x + constant, None), x, length=7)[0]

    traced = jax.make_jaxpr(accumulate_constant)(jnp.zeros(10), jnp.zeros(1000)).jaxpr
    assert estimate_cost(traced) == (7, 70, 0)
    assert get_used_arguments(traced) == [True, False]
