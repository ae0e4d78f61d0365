import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.cli import main
from tests.audit import ring
from tests.audit.ring import Ring

KEY = jax.random.key(0)


def replay_actions(env, bonus, state, actions, gamma):
    total = 0.0
    for time, action in enumerate(actions):
        next_state, ts = env.step(KEY, state, action)
        value = bonus(state, action, next_state, gamma, ts.terminated)
        total, state = total + gamma**time * float(value), next_state
    return state, total


def test_audit_env_accepts_shaping_with_durations_and_turns():
    audit = rlx.audit_env(
        Ring(slow_stay=True, players=2), ring.compute_shaping, gamma=0.9, steps=24
    )
    assert audit.fault is None
    assert audit.comparisons > audit.endings > 0
    assert "cannot prove" in str(audit)


@pytest.mark.parametrize(
    ("env", "bonus"),
    [
        (Ring(), ring.reward_progress_only),
        (Ring(), ring.shape_without_gamma),
        (Ring(), ring.shape_with_terminal_potential),
        (Ring(slow_stay=True), ring.shape_with_fixed_gamma),
    ],
)
def test_audit_env_detects_common_errors(env, bonus):
    assert rlx.audit_env(env, bonus, gamma=0.9, steps=8).fault


def test_counterexample_trajectories_can_be_replayed():
    env = Ring(has_terminal=False)
    fault = rlx.audit_env(env, ring.shape_with_action_bias, gamma=0.9, steps=8).fault
    branch_state, _ = replay_actions(
        env, ring.shape_with_action_bias, env.reset(KEY)[0], fault.lead_in, 0.9
    )
    (first_state, higher), (second_state, lower) = (
        replay_actions(env, ring.shape_with_action_bias, branch_state, trajectory.actions, 0.9)
        for trajectory in fault[1:3]
    )
    assert first_state == second_state
    assert (higher, lower) == pytest.approx((fault.richer.total, fault.poorer.total), abs=1e-5)
    assert higher > lower + 0.01


def test_undiscounted_counterexample_is_cycle():
    fault = rlx.audit_env(
        Ring(has_terminal=False), ring.shape_with_action_bias, gamma=1, steps=8
    ).fault
    assert (fault.richer.actions, fault.poorer.actions) == ([2], [])


def test_audit_env_reports_zero_comparisons():
    assert "Nothing was tested" in str(rlx.audit_env(Ring(), ring.reward_progress_only, steps=1))


@pytest.mark.parametrize(
    ("bonus", "message"),
    [
        (ring.get_potential, "must take"),
        (lambda s, a, next_state: jnp.ones(2), "scalar"),
        (lambda s, a, next_state: None, "scalar"),
        (lambda s, a, next_state: 1 if a else 0, "jnp.where"),
        (lambda s, a, next_state: jnp.nan, "not finite"),
    ],
)
def test_audit_env_rejects_malformed_bonus(bonus, message):
    with pytest.raises(ValueError, match=message):
        rlx.audit_env(Ring(), bonus, steps=1)


def reward_progress(state, action, next_state, env):
    return env.potentials["distance"](next_state) > env.potentials["distance"](state)


def shape_distance(state, action, next_state, env, gamma):
    return gamma * env.potentials["distance"](next_state) - env.potentials["distance"](state)


def reward_third_step(state, action, next_state):
    return (state.time == 3) & (action == 0)


def run_audit(bonus, *flags):
    return main(["audit", "Flags-5x5", "--bonus", f"{__file__}:{bonus}", *flags])


def test_audit_command_is_exact_on_grid_and_writes_potential(tmp_path, capsys):
    assert run_audit("reward_progress") == 1
    assert "This cycle collects" in capsys.readouterr().out
    out = tmp_path / "phi.npy"
    assert run_audit("shape_distance", "--out", str(out)) == 0
    assert "exact" in capsys.readouterr().out
    assert run_audit("reward_progress", "--out", str(out)) == 2
    env = rlx.make("Flags-5x5")
    expected = jax.vmap(env.potentials["distance"])(env.states())
    np.testing.assert_allclose(np.load(out), expected, atol=1e-3)


def test_audit_command_samples_if_bonus_reads_step_counter(capsys):
    assert run_audit("reward_third_step", "--steps", "8") == 1
    assert "cannot prove" in capsys.readouterr().out
