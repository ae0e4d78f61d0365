import itertools
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlx_envs.jobshop import DISPATCH_RULES, Instance, JobShop, follow_rule
from tests.envs.jobshop.validator import (
    compute_rule_makespan,
    find_optimal_makespan,
    make_random_shop,
    validate_schedule,
)

JOBS = MACHINES = 3
STEPS = JOBS * MACHINES
BATCH_SIZE = 96
ALL_PLANS = np.array(sorted(set(itertools.permutations(list(range(JOBS)) * MACHINES))), np.int32)

# These jobs may visit a machine twice or never, and durations may be 0.
operations = st.tuples(st.integers(0, MACHINES - 1), st.integers(0, 9))
irregular_shops = st.lists(st.tuples(*[operations] * MACHINES), min_size=JOBS, max_size=JOBS)
shops = irregular_shops | st.builds(
    make_random_shop, st.integers(), st.just(JOBS), st.just(MACHINES)
)
few_examples = settings(derandomize=True, deadline=None, max_examples=25)


def to_instance(shop):
    return Instance(*np.moveaxis(np.array(shop, np.int32), -1, 0))


# Jitted separately, so that both programs below reuse one trace.
reset_env, step_env = jax.jit(JobShop.reset), jax.jit(JobShop.step)


@partial(jax.jit, static_argnames="with_obs")
def _run_plans(instance, plans, with_obs):
    env, key = JobShop(JOBS, MACHINES, instance), jax.random.key(0)

    def step(state, action):
        state, ts = step_env(env, key, state, action)
        ts = ts if with_obs else ts.replace(obs=None)
        return state, (ts, env.potentials["lower_bound"](state))

    return jax.vmap(lambda plan: jax.lax.scan(step, reset_env(env, key)[0], plan))(plans)


def run_plans(shop, plans=ALL_PLANS, with_obs=False):
    """Return the final states [plans], and the time steps and potentials [plans, STEPS]."""
    state, (ts, potential) = jax.device_get(_run_plans(to_instance(shop), plans, with_obs))
    return state, ts, potential


@few_examples
@given(shops)
def test_step_builds_valid_schedule_with_terminal_reward(shop):
    state, ts, _ = run_plans(shop)
    assert (ts.terminated == (np.arange(STEPS) == STEPS - 1)).all()
    assert (ts.mask.any(-1) == ~ts.terminated).all()
    assert not ts.reward[:, :-1].any()
    outcomes = np.c_[state.start.reshape(-1, STEPS), ts.reward[:, -1]].tolist()
    for *starts, reward in set(map(tuple, outcomes)):
        validate_schedule(shop, np.reshape(starts, (JOBS, MACHINES)), -reward)


@few_examples
@given(shops)
def test_mask_permits_optimal_schedule(shop):
    _, ts, _ = run_plans(shop)
    legal = ~ts.info["illegal"].any(1)
    assert -ts.reward[legal, -1].max() == find_optimal_makespan(shop)


def test_mask_permits_only_active_schedules():
    for seed in range(10):
        shop = make_random_shop(seed, JOBS, MACHINES)
        for starts in np.unique(run_plans(shop)[0].start, axis=0):
            ends = starts + to_instance(shop).duration
            for index, earlier in itertools.product(np.ndindex(starts.shape), [0, *ends.ravel()]):
                if earlier < starts[index]:
                    shifted = starts.copy()
                    shifted[index] = earlier
                    with pytest.raises(AssertionError, match=r"order|overlap"):
                        validate_schedule(shop, shifted, ends.max())


@few_examples
@given(shops)
def test_potential_is_negative_lower_bound_and_exact_at_termination(shop):
    _, ts, potential = run_plans(shop)
    assert (potential >= ts.reward[:, -1:]).all()
    assert (potential[:, -1] == ts.reward[:, -1]).all()
    machine, duration = to_instance(shop)
    max_load = np.bincount(machine.ravel(), duration.ravel()).max()
    assert (-potential >= max(duration.sum(1).max(), max_load)).all()


def test_step_flags_and_replaces_illegal_action():
    shop, plans = make_random_shop(0, JOBS, MACHINES), ALL_PLANS.copy()
    plans[0], plans[1] = -1, JOBS
    state, ts, _ = run_plans(shop, plans)
    allowed = (ts.mask[:, :-1] & (plans[:, 1:, None] == np.arange(JOBS))).any(-1)
    assert (ts.info["illegal"][:, 1:] == ~allowed).all()
    validate_schedule(shop, state.start[0], -ts.reward[0, -1])


@few_examples
@given(shops)
def test_features_are_bounded_and_invariant_to_time_unit(shop):
    rescaled = [[(machine, 60 * duration) for machine, duration in job] for job in shop]
    # Illegal actions are replaced by legal ones, so the legal plans visit every reachable state.
    legal_plans = ALL_PLANS[~run_plans(shop)[1].info["illegal"].any(1)]
    for offset in range(0, len(legal_plans), BATCH_SIZE):
        plans = np.resize(legal_plans[offset:], (BATCH_SIZE, STEPS))
        observations = (run_plans(x, plans, with_obs=True)[1].obs for x in (shop, rescaled))
        for original_features, rescaled_features in zip(*observations, strict=True):
            assert np.abs(original_features).max() <= 2
            np.testing.assert_allclose(original_features, rescaled_features, atol=1e-4)


@pytest.mark.parametrize("rule", DISPATCH_RULES)
def test_follow_rule_matches_reference(rule):
    for seed in range(10):
        shop = make_random_shop(seed, 8, 5)
        schedule = jax.device_get(follow_rule(to_instance(shop), rule))
        validate_schedule(shop, schedule.start, compute_rule_makespan(shop, rule))


def test_reset_samples_new_instance_per_key():
    sample_durations = jax.jit(
        lambda seed: JobShop(4, 3).reset(jax.random.key(seed))[0].instance.duration
    )
    assert (sample_durations(0) == sample_durations(0)).all()
    assert (sample_durations(0) != sample_durations(1)).any()
