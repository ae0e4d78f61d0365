from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rlx
from rlx.tabular import evaluate, sarsa
from tests.tabular.random_mdps import make_deterministic_mdp, make_random_mdp

KEY = jax.random.key(0)


@pytest.mark.parametrize("gamma", [0.9, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_sarsa_with_shaping_equals_potential_initialization(gamma, seed):
    dense = make_random_mdp(seed, gamma, density=1.0)
    start = dense.potential[:, None]
    run_sarsa = partial(sarsa, key=KEY, episodes=2000, runs=16, max_steps=1024)
    shaped, initialized = (
        run_sarsa(dense.mdp.with_bonus(dense.shaping)),
        run_sarsa(dense.mdp, initial_q=start),
    )
    assert_array_equal(shaped.lengths, initialized.lengths)
    assert_allclose(shaped.q + start, initialized.q, atol=1e-4)
    assert np.nanmax(np.abs(run_sarsa(dense.mdp).lengths - shaped.lengths)) > 0


def test_sarsa_with_epsilon_one_evaluates_uniform_policy():
    dense = make_random_mdp(0, 0.9, density=1.0)
    q = sarsa(dense.mdp, KEY, 2000, 16, epsilon=1.0).q.mean(0)
    uniform = dense.mask / dense.mask.sum(-1, keepdims=True)
    assert_allclose(q, evaluate(dense.mdp, uniform).q, atol=0.12)


def test_sarsa_matches_worked_example_and_respects_max_steps():
    chain = make_deterministic_mdp([[1], [2], [2]], 0.5, terminal=[2], rewards=1.0).replace(
        start=np.eye(3)[0]
    )
    lengths, q = sarsa(chain, KEY, 2, step_size=0.5)
    assert lengths.tolist() == [[2, 2]]
    assert q.ravel().tolist() == [0.875, 0.75, 0]
    assert np.isnan(
        sarsa(make_deterministic_mdp([[1], [2], [0]], 0.5), KEY, 2, max_steps=10).lengths
    ).all()


@pytest.mark.parametrize("name", ["GridWorld-10x10", "Flags-5x5"])
def test_sarsa_ranks_potentials_as_in_paper(name):
    env = rlx.make(name)
    mdp, phi = env.mdp(), {k: jax.vmap(f)(env.states()) for k, f in env.potentials.items()}
    ranked = phi["distance"], phi.get("subgoal", phi["distance"] / 2), 0 * phi["distance"]
    best, middle, worst = (
        sarsa(mdp.with_bonus(mdp.shaping(potential)), KEY, 300, 8).lengths.sum(1)
        for potential in ranked
    )
    assert best.max() < middle.min() <= middle.max() < worst.min()


@pytest.mark.parametrize("arguments", [{"epsilon": 2}, {"runs": 0}, {"initial_q": np.zeros(7)}])
def test_sarsa_rejects_invalid_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        sarsa(make_random_mdp(0, 0.9).mdp, KEY, 1, **arguments)
