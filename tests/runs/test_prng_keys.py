"""Keys of a PRNG implementation other than JAX's default."""

import os

import chex
import jax
import pytest

import rlx
from rlx.runs.storage.arrays import pack_state
from tests.runs.tiny import BATCH_SIZE, ENV, Corridor, assert_same_run, run_python


class KeyInState(Corridor):
    def reset(self, key):
        state, ts = super().reset(key)
        return (key, state), ts

    def restart(self, key, state):
        return self.reset(key)

    def step(self, key, state, action):
        state, ts = super().step(key, state[1], action)
        return (key, state), ts


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_save_and_restore_preserve_rbg_keys(impl, tmp_path):
    ppo = rlx.PPO(KeyInState(), **Corridor().preset)
    state, other_state = (ppo.init(jax.random.key(seed, impl=impl)) for seed in (0, 1))
    assert (state.key != other_state.key).all()
    state = ppo.update(state)[0]
    restored = rlx.runs.restore(rlx.runs.save(tmp_path / "run", ppo, state), ppo)
    chex.assert_trees_all_equal(
        pack_state(ppo.update(restored)[0]), pack_state(ppo.update(state)[0])
    )


def test_resume_is_exact_with_default_rbg_and_rejects_other_prng(tmp_path):
    # In a new process, because JAX's trace caches ignore a change of the default implementation.
    script = f"""
import rlx, shutil
rlx.runs.train({ENV!r}, "{tmp_path}/uninterrupted")
run = rlx.runs.train({ENV!r}, "{tmp_path}/stopped", stop_at={BATCH_SIZE})
rlx.runs.resume(shutil.copytree(run, "{tmp_path}/resumed"))
"""
    process = run_python("-c", script, env=os.environ | {"JAX_DEFAULT_PRNG_IMPL": "rbg"})
    assert process.returncode == 0, process.stderr
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")
    with pytest.raises(ValueError, match="JAX_DEFAULT_PRNG_IMPL"):
        rlx.runs.resume(tmp_path / "stopped", quiet=True)


def test_evaluate_accepts_rbg_key_for_env_with_raw_key_data():
    env = rlx.make("jumanji:Knapsack-v1", num_items=3, total_budget=3.0)
    result = rlx.evaluate(env, "random", jax.random.key(0, impl="rbg"), 2)
    assert result.lengths.tolist() == [3, 3]  # each weight is below 1, so all items fit
