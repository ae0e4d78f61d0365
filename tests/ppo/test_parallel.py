"""JAX counts devices only once, so this file runs its checks in a child process that has two."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rlx
from rlx.ppo.sharding import Sharding
from rlx.ppo.update import collect_samples, optimize_policy, prepare_batch
from tests.ppo.constraints.problems import Combination


def make_mesh():
    return jax.sharding.Mesh(np.array(jax.devices()), "d")


def check_averaged_gradients():
    """Compare with one device that gets the same rollouts and minibatches."""
    length, shard_size = 16, 4
    settings = {"rollout_length": length, "num_envs": 2 * shard_size, "num_epochs": 2}
    settings |= {"learning_rate": 0.02, "max_grad_norm": 0.05, "clip_epsilon": 0.05}
    ppo = rlx.PPO(rlx.make("GridWorld-10x10"), potential="distance", **settings)
    parallel = rlx.ppo.DataParallel(ppo, make_mesh())
    state = parallel.init(jax.random.key(0))
    updated, metrics = jax.jit(parallel.update)(state)

    def collect_shard(state):
        inputs, _, rollout = collect_samples(ppo, state, Sharding(("d",)))
        time, env = jnp.divmod(inputs.minibatches.astype(int), shard_size)
        return rollout, time * 2 * shard_size + env + shard_size * jax.lax.axis_index("d")

    specs = {"in_specs": (parallel._make_specs(state),), "out_specs": jax.P(None, "d")}
    collect = jax.shard_map(collect_shard, mesh=parallel.mesh, check_vma=False, **specs)

    @jax.jit
    def optimize_on_one_device(state, rollout, minibatches):
        batch = prepare_batch(ppo, state, rollout)[2]
        return optimize_policy(ppo, state, batch, minibatches, jnp.array(True))

    expected, losses = optimize_on_one_device(*jax.device_get((state, *jax.jit(collect)(state))))
    assert metrics["legal_share"] < 1 and metrics["clip_fraction"] > 0.1
    chex.assert_trees_all_close(updated.params, expected.params, atol=1e-4)
    chex.assert_trees_all_close(updated.opt_state, expected.opt_state, atol=1e-6)
    chex.assert_trees_all_close({name: metrics[name] for name in losses}, losses, atol=1e-4)


class MaxAdvantage(rlx.Extension):
    """Divides advantages by their maximum over the whole batch, which no shard can compute."""

    def init_state(self, policy):
        return 0.0

    def process_batch(self, state, policy, rollout, batch):
        maximum = jnp.abs(batch.advantage).max()
        batch = batch._replace(advantage=batch.advantage / maximum)
        return state + maximum, batch, {"max_advantage": maximum}


def check_gathered_rollouts():
    """Compare with one device that starts from the same seed."""
    settings = {"rollout_length": 16, "num_envs": 8, "num_epochs": 2, "num_minibatches": 2}
    plain = rlx.PPO(rlx.make("GridWorld-10x10"), learning_rate=0.02, max_grad_norm=0.05, **settings)
    # This optimizer couples the actor to the critic, and its state holds a PRNG key.
    coupled = optax.chain(optax.clip_by_global_norm(0.01), optax.noisy_sgd(1.0, 1e-6, key=0))
    extensions = rlx.extensions.GroupBaseline(8), MaxAdvantage(), rlx.extensions.ReferenceKL()
    for ppo in (
        plain,
        plain.replace(optimizer=lambda _: coupled),
        plain.replace(network=rlx.networks.Recurrent(8, (8,))),
        plain.replace(env=Combination(length=4), cost_limits={"shortcuts": 0.5}),
        plain.replace(extensions=extensions, target_kl=1e-3),
    ):
        parallel = rlx.ppo.DataParallel(ppo, make_mesh(), gather=True)
        state = ppo.init(jax.random.key(0))
        expected, expected_metrics = ppo.update(state)

        def run_loop(state, metrics, count, update=parallel.update):  # as a run directory does
            return jax.lax.fori_loop(0, count, lambda _, carry: update(carry[0]), (state, metrics))

        inputs = jax.device_put(state, parallel.shardings), jax.device_get(expected_metrics), 1
        program = jax.jit(run_loop).lower(*inputs).compile()
        actual, metrics = jax.device_get(program(*inputs))
        assert compute_distance(expected.params, state.params) > 0.02
        chex.assert_trees_all_close(
            (actual.params, actual.extensions, actual.feasibility, metrics),
            (expected.params, expected.extensions, expected.feasibility, expected_metrics),
            atol=1e-4,
        )
        chex.assert_trees_all_equal(actual.runner.env, jax.device_get(expected.runner.env))
        if ppo is plain:  # each device computes the gradient of only one network
            products = [x for x in program.as_text().splitlines() if " dot(" in x]
            for branch, other in (("branch_0_fun", "critic"), ("branch_1_fun", "actor")):
                gradients = [x for x in products if branch in x and "transpose(jvp" in x]
                assert gradients and not any(f"/{other}/" in x for x in gradients)
    assert metrics["gradient_steps"] < ppo.steps_per_update


@jax.jit
def compute_distance(params, other_params):
    return optax.tree.norm(optax.tree.sub(params, other_params))


class OneHotBoard(rlx.Env):
    """The observation has one nonzero cell, whose value is the state."""

    action_space = rlx.spaces.Discrete(2)

    def _observe(self, key, level):
        obs = level * jax.nn.one_hot(jax.random.randint(key, (), 0, 4), 256)
        return level, rlx.TimeStep(obs, jnp.ones(2, bool))

    def reset(self, key):
        return self._observe(key, jnp.float32(1))

    def step(self, key, level, action):
        level, ts = self._observe(key, level)
        return level, ts.replace(reward=level * action)


def check_compressed_observations():
    """Use a rollout that is sparse as a whole, on each device separately, and on one device."""
    settings = {"rollout_length": 8, "num_envs": 8, "optimizer": "sgd", "learning_rate": 0.1}
    ppo = rlx.PPO(OneHotBoard(), network=rlx.networks.MLP((8,)), **settings)
    parallel = rlx.ppo.DataParallel(ppo, make_mesh(), gather=True)
    update, start, shardings = (
        jax.jit(parallel.update),
        ppo.init(jax.random.key(0)),
        parallel.shardings,
    )
    assert "build_table" in str(jax.make_jaxpr(update)(start))  # although one shard is too small
    for levels in ([1] * 8, [1] * 4 + [2] * 4, [1] * 7 + [2], [2] + [1] * 7):
        level, env = jnp.float32(levels), start.runner.env
        env = env._replace(state=level, obs=env.obs * level[:, None])
        state = start.replace(runner=start.runner._replace(env=env))
        expected, actual = ppo.update(state)[0], update(jax.device_put(state, shardings))[0]
        assert compute_distance(expected.params, state.params) > 0.02
        chex.assert_trees_all_close(actual.params, expected.params, atol=1e-5)


CHECKS = {
    check.__name__: check
    for check in (check_averaged_gradients, check_gathered_rollouts, check_compressed_observations)
}


@pytest.fixture(scope="module")
def tracebacks():
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command, root = [sys.executable, "-m", "tests.ppo.test_parallel"], Path(__file__).parents[2]
    return json.loads(subprocess.check_output(command, env=env, cwd=root, timeout=900))


@pytest.mark.parametrize("check", CHECKS)
def test_update_on_two_devices_equals_update_on_one(check, tracebacks):
    assert tracebacks[check] is None, tracebacks[check]


def run_check(check):
    try:
        check()
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    print(json.dumps({name: run_check(check) for name, check in CHECKS.items()}))
