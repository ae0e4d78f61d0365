"""The accelerator back end, run on whichever device the tests have."""

import chex
import jax
import numpy as np
import pytest

import rlx
from rlx.backend import use_backend
from rlx.networks import CNN, MLP, Board, Recurrent
from tests.backend.helpers import OneHotGrid

KEY = jax.random.key(0)

# Together, these cases cover every kernel that the CPU back end overrides.
CASES = {
    "sparse inputs": (OneHotGrid, {"network": MLP((16,))}),
    "gradient slices": ("GridWorld-10x10", {"num_envs": 256, "num_minibatches": 1}),
    "convolution": (OneHotGrid, {"network": CNN((4,), (3,), hidden=(8,))}),
    "board game": ("pgx:tic_tac_toe", {"network": Board(4, (1,), 8, reach=1)}),
    "recurrence": ("gymnax:CartPole-v1", {"network": Recurrent(8, (8,))}),
}


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("case", CASES)
def test_accelerator_update_matches_cpu_update(case):
    source, settings = CASES[case]
    sizes = {"num_envs": 8, "rollout_length": 18, "num_epochs": 2, "num_minibatches": 2}
    env = rlx.make(source) if isinstance(source, str) else source()
    ppo = rlx.PPO(env, optimizer="sgd", learning_rate=0.1, **sizes | settings)
    state, results, programs = ppo.init(KEY), [], set()
    for backend in ("cpu", "accelerator"):
        with use_backend(backend):
            lowered = jax.jit(ppo.update).lower(state)
        programs.add(lowered.as_text())
        updated, metrics = lowered.compile()(state)
        results.append((updated.params, updated.runner.env.obs, updated.totals, metrics))
    assert len(programs) == 2
    changes = jax.tree.leaves(jax.tree.map(np.subtract, updated.params, state.params))
    assert np.linalg.norm(np.concatenate(changes, axis=None)) > 1e-3
    chex.assert_trees_all_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.presets
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("large_batch", [False, True])
def test_accelerator_backend_solves_mining(large_batch):
    env = rlx.make("Mining-10x10")
    ppo = rlx.PPO(env, **env.preset | (env.accelerator_preset if large_batch else {}))
    with use_backend("accelerator"):
        result = rlx.evaluate(env, ppo.policy(ppo.train(KEY)[0]), KEY)
    assert result.returns.mean() >= 39.5 and result.illegal_actions.sum() == 0
