"""A padded shop behaves like the original, and shares its structure with shops of similar size."""

import itertools

import jax
import numpy as np
import pytest

import rlx
from tests.envs.jobshop.constraint_validator import format_table, make_random_problem

KEY = jax.random.key(0)
NAMES = ["JobShop", "FlexibleJobShop"]


def make_arrays(name, seed, jobs, machines):
    rng = np.random.default_rng(seed)
    if name == "JobShop":
        machine, duration = rng.integers(0, [[[machines]], [[30]]], (2, jobs, machines))
        return {"machine": machine, "duration": duration}
    duration = rng.integers(1, 30, (machines, jobs, 3))
    ineligible = (rng.random(duration.shape) < 0.5) & (duration > duration.min(0))
    return {"duration": np.where(ineligible, -1, duration), "length": rng.integers(1, 4, jobs)}


@jax.jit
def reset_env(env):
    state, ts = env.reset(KEY)
    return state, ts, env.potentials["lower_bound"](state)


@jax.jit
def step_env(env, state, action):
    state, ts = env.step(KEY, state, action)
    return state, ts, env.potentials["lower_bound"](state)


def assert_padding_is_equivalent(env, seed, directory):
    """Play the same random episode in `env` and its padded copy, and compare every result."""
    rng, envs = np.random.default_rng(seed), (env, env.pad_instance())
    results = [reset_env(x) for x in envs]
    while True:
        (_, ts, potential), (_, padded_ts, padded_potential) = jax.device_get(results)
        assert np.argwhere(ts.mask).tolist() == np.argwhere(padded_ts.mask).tolist()
        assert (ts.reward, ts.terminated) == (padded_ts.reward, padded_ts.terminated)
        assert potential == padded_potential
        for features, padded_features in zip(ts.obs, padded_ts.obs, strict=True):
            real_features = padded_features[tuple(map(slice, features.shape))]
            np.testing.assert_allclose(real_features, features, atol=1e-4)
            assert np.isfinite(padded_features).all()
        if ts.terminated:
            break
        action = rng.choice(np.argwhere(ts.mask)).squeeze()
        results = [step_env(x, result[0], action) for x, result in zip(envs, results, strict=True)]
    contents = [
        [path.read_bytes() for path in x.write_result(result[0], directory / "plan")]
        for x, result in zip(envs, results, strict=True)
    ]
    assert contents[0] == contents[1]


@pytest.mark.parametrize("name", NAMES)
def test_pad_instance_preserves_episode_and_result_files(tmp_path, name):
    for seed in range(3):
        env = rlx.make(name, instance=make_arrays(name, seed, 4, 3))
        assert_padding_is_equivalent(env, seed, tmp_path)


@pytest.mark.parametrize("name", NAMES)
def test_pad_instance_preserves_time_constraints(tmp_path, name):
    path = tmp_path / "shop.csv"
    problem = make_random_problem(0, flexible=name == "FlexibleJobShop")._replace(now=5)
    path.write_text(format_table(problem))
    env = rlx.make(name, instance=path)
    assert env.instance.constraints.downtime.size and env.instance.constraints.now
    assert_padding_is_equivalent(env, 0, tmp_path)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "constraints", [({}, {}), ({"now": 3}, {"downtime": [[0, 1, 2], [0, 5, 9]]})]
)
def test_pad_instance_gives_one_structure_per_size_class(name, constraints):
    small, exact = (
        rlx.make(name, instance=make_arrays(name, 0, *size) | extra).pad_instance()
        for size, extra in zip([(11, 6), (15, 10)], constraints, strict=True)
    )
    assert jax.tree.structure(small) == jax.tree.structure(exact)
    assert list(map(jax.typeof, jax.tree.leaves(small))) == list(
        map(jax.typeof, jax.tree.leaves(exact))
    )
    assert small.pad_instance().instance.size.tolist() == [11, 6]


def test_pad_instance_keeps_taillard_sizes():
    for size in itertools.product([15, 20, 30, 50, 100], [15, 20]):
        env = rlx.make("JobShop", instance=make_arrays("JobShop", 0, *size)).pad_instance()
        assert (env.jobs, env.machines) == size
