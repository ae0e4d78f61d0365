from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rlx
from rlx.checks.findings import CheckError
from rlx.cli import main


def get_report(*args, **options):
    try:
        return rlx.check(*args, **options)
    except rlx.CheckError as error:
        return error.report


class State(NamedTuple):
    position: jax.Array
    time: jax.Array


class Corridor(rlx.Env):
    """A valid environment, unless `fault` names a bug to inject."""

    fault: str = rlx.static("")
    size: int = 5
    action_space = rlx.spaces.Discrete(2)

    def get_mask(self, state):
        legal = jnp.array([state.position > 0, True])
        match self.fault:
            case "short mask":
                return legal[:1]
            case "indices":
                return jnp.array([1, 2])
            case "three indices":
                return jnp.array([0, 1, 1])
            case "additive":
                return jnp.where(legal, 0.0, -jnp.inf)
            case "no mask":
                return None
            case "dead end":
                return legal & (state.position != 3)
            case "permissive mask":
                return jnp.ones(2, bool)
            case "integer mask":
                return legal.astype(jnp.int8)
        return legal

    def reset(self, key):
        state = State(0, 0)
        obs = jnp.zeros(self.size if self.fault == "leaf as shape" else 1)
        return state, rlx.TimeStep(obs, self.get_mask(state), player=self.fault == "second player")

    def step(self, key, state, action):
        fault, position = self.fault, state.position + 2 * action - 1
        new = State(jnp.maximum(position, 0), state.time + 1)
        obs, won = new.position * jnp.ones(1), new.position == self.size
        ts = rlx.TimeStep(obs, self.get_mask(new), won * 1.0, won, new.time >= 40)
        match fault:
            case "obs grows":
                ts = ts.replace(obs=jnp.zeros(2))
            case "obs type":
                ts = ts.replace(obs=obs.astype(int))
            case "obs nests":
                ts = ts.replace(obs={"position": obs})
            case "vector reward":
                ts = ts.replace(reward=obs)
            case "branch" if won:
                pass
            case "numpy":
                np.asarray(action)
            case "callback":
                jax.pure_callback(lambda x: x, action, action)
            case "raises":
                raise KeyError("injected")
            case "gym tuple":
                return obs, new, 0.0, won
            case "lag":
                ts = ts.replace(mask=self.get_mask(state))
            case "permissive mask":
                ts = ts.replace(info={"illegal": position < 0})
            case "endless":
                ts = ts.replace(terminated=False, truncated=False)
            case "nan reward":
                ts = ts.replace(reward=jnp.where(new.time == 7, jnp.nan, 0.0))
            case "infinite obs":
                ts = ts.replace(obs=1 / (obs - 3))
            case "no reward":
                ts = ts.replace(reward=0.0)
        return new, ts


@pytest.mark.parametrize(
    ("fault", "category", "message"),
    [
        ("obs grows", "shape", "obs changes shape from (1,) to (2,)"),
        ("obs nests", "shape", "obs['position'] must be set by both reset and every step"),
        ("vector reward", "shape", "ts.reward must be a scalar"),
        ("obs type", "dtype", "obs changes dtype from float32 to int32"),
        ("branch", "jit", "test_environment.py, line"),
        ("numpy", "jit", "step cannot be jitted"),
        ("leaf as shape", "jit", "rlx.static"),
        ("callback", "vmap", "step under vmap"),
        ("raises", "error", "KeyError: 'injected' (test_environment.py, line"),
        ("gym tuple", "error", "must return (state, rlx.TimeStep)"),
        ("short mask", "mask form", "(1,), but the actions need shape (2,)"),
        ("three indices", "mask form", "list of indices"),
        ("indices", "mask form", "list of indices"),
        ("additive", "mask form", "additive"),
        ("no mask", "mask form", "is None"),
        ("dead end", "dead end", "no action is legal"),
        ("lag", "mask lag", "compute the mask from the new state"),
        ("permissive mask", "illegal action", "allowed action 0"),
        ("endless", "endless episode", "has not ended"),
        ("nan reward", "non-finite", "step 7): ts.reward"),
        ("infinite obs", "non-finite", "ts.obs"),
        ("second player", "player", "must start at 0"),
    ],
)
def test_check_reports_only_expected_category(fault, category, message):
    with pytest.raises(CheckError) as raised:
        rlx.check(Corridor(fault), max_steps=50)
    assert {finding.kind for finding in raised.value.report.errors} == {category}
    assert message in str(raised.value)


@pytest.mark.parametrize("fault", ["", "integer mask"])
def test_check_accepts_valid_env(fault):
    report = rlx.check(Corridor(fault), lambda state: state.position)
    assert not report.warnings and len(report.lengths) == 64
    assert set(report.returns) == {0, 1} and min(report.lengths) >= 5 and max(report.lengths) == 40


def test_reported_seed_and_step_reproduce_error():
    (finding,) = get_report(Corridor("dead end"), seed=100).errors
    assert finding.step == 3 and finding.seed >= 100
    assert get_report(Corridor("dead end"), seed=finding.seed, episodes=1).errors == (finding,)


@pytest.mark.parametrize(
    ("potential", "message"),
    [
        (lambda state: jnp.log(state.position), "step 0): <lambda> is NaN or infinite"),
        (lambda state: {"far": 1000.0 * state.position}, "reaches a magnitude of 5e+03, but"),
        (lambda state: jnp.ones(2), "must give a scalar"),
        (lambda state: float(state.position), "cannot be jitted"),
    ],
)
def test_check_reports_invalid_potential(potential, message):
    (finding,) = get_report(Corridor(), potential).errors
    assert message in str(finding)


def test_large_potential_is_warning_if_no_reward_was_observed():
    report = rlx.check(Corridor("no reward"), lambda state: 100.0 * state.position)
    assert [warning.kind for warning in report.warnings] == ["potential"]


class Cart(rlx.Env):
    """An action sets the next step's speed, so the valid mask changes one step later."""

    action_space = rlx.spaces.Discrete(3)

    def make_time_step(self, position, speed, time):
        mask = jnp.array([position > 0, True, True])
        return (position, speed, time), rlx.TimeStep(position, mask, truncated=time == 20)

    def reset(self, key):
        return self.make_time_step(1, 0, 0)

    def step(self, key, state, action):
        return self.make_time_step(state[0] + state[1], action - 1, state[2] + 1)


class StalePicks(rlx.Env):
    """Pick 6 of 30 items. The state stores a mask that is computed from the previous state."""

    action_space = rlx.spaces.Discrete(30)

    def reset(self, key):
        mask = jnp.ones(30, bool)
        return (jnp.zeros(30), mask), rlx.TimeStep(0.0, mask)

    def step(self, key, state, action):
        picks, mask = state[0].at[action].add(1), state[0] == 0
        return (picks, mask), rlx.TimeStep(0.0, mask, terminated=picks.sum() == 6)


def test_check_distinguishes_momentum_from_mask_lag():
    assert [warning.kind for warning in rlx.check(Cart()).warnings] == ["mask lag"]
    assert [error.kind for error in get_report(StalePicks()).errors] == ["mask lag"]


class PrivilegedCorridor(Corridor):
    """A corridor whose critic sees the step counter, unless `critic_fault` injects a bug."""

    critic_fault: str = rlx.static("")

    def reset(self, key):
        state, ts = super().reset(key)
        time = jnp.full(1, jnp.nan if self.critic_fault == "nan at reset" else 0.0, jnp.float32)
        return state, ts.replace(critic_obs=None if self.critic_fault == "step only" else time)

    def step(self, key, state, action):
        state, ts = super().step(key, state, action)
        time = jnp.full(1, state.time, jnp.float32)
        variants = {
            "reset only": None,
            "grows": jnp.zeros(2),
            "integer": time.astype(int),
            "string": "three",
            "infinite": 1 / (time - 3),
        }
        return state, ts.replace(critic_obs=variants.get(self.critic_fault, time))


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("step only", "shape (seed 0, step 1): critic_obs must be set by both reset and every"),
        ("reset only", "shape (seed 0, step 1): critic_obs must be set by both reset and every"),
        ("grows", "shape (seed 0, step 1): critic_obs changes shape from (1,) to (2,)"),
        ("integer", "dtype (seed 0, step 1): critic_obs changes dtype from float32 to int32"),
        ("string", "jit (seed 0, step 1): critic_obs is a str, not an array"),
        ("nan at reset", "non-finite (seed 0, step 0): ts.critic_obs is NaN or infinite"),
        ("infinite", "non-finite (seed 0, step 3): ts.critic_obs is NaN or infinite"),
    ],
)
def test_check_reports_invalid_critic_obs(fault, expected):
    (finding,) = get_report(PrivilegedCorridor(critic_fault=fault)).errors
    assert str(finding).startswith(expected)


def test_check_accepts_valid_critic_obs():
    report = rlx.check(PrivilegedCorridor(), lambda state: state.time / 40)
    assert not report.warnings and len(report.lengths) == 64


def test_check_requires_non_numeric_field_to_be_static():
    class Named(Corridor):
        label: str = "mine"

    assert "the field label is not a number" in str(get_report(Named()).errors[0])


class PythonCorridor(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(5), gymnasium.spaces.Discrete(2)

    def __init__(self, fault=""):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return 0, {"action_mask": [0, 1]}

    def step(self, action):
        before, self.position = self.position, max(self.position + 2 * action - 1, 0)
        if self.fault == "raises" and self.position == 3:
            raise KeyError("injected")
        mask = [(before if self.fault == "lag" else self.position) > 0, self.fault != "dead end"]
        mask = [0, 0] if self.fault == "dead end" else mask
        return self.position, 0.0, self.position == 4, False, {"action_mask": mask}


@pytest.mark.parametrize(
    ("fault", "categories"),
    [("", []), ("lag", ["mask lag"]), ("dead end", ["dead end"]), ("raises", ["error"])],
)
def test_check_supports_host_env(fault, categories):
    errors = get_report(PythonCorridor(fault)).errors
    assert [finding.kind for finding in errors] == categories
    if fault == "raises":
        assert "KeyError: 'injected'" in errors[0].message and errors[0].step >= 3


@pytest.mark.parametrize("name", ["Flags-5x5", "GridWorld-10x10", "JobShop", "Mining-4x4"])
def test_check_accepts_builtin_envs_with_potentials(name):
    env = rlx.make(name, **({"jobs": 4, "machines": 3} if name == "JobShop" else {}))
    assert env.potentials and not rlx.check(env).warnings


@pytest.mark.parametrize("setting", [{"episodes": 0}, {"seed": -1}, {"max_steps": 0}])
def test_check_rejects_invalid_arguments(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        rlx.check(Corridor(), **setting)


def compute_huge_potential(state):
    return 1e6 * state.position


def test_check_command_exits_nonzero_on_error(capsys):
    name = f"{__name__}:Corridor"
    assert main(["check", name]) == 0
    assert "no errors in 64 episodes" in capsys.readouterr().out
    assert main(["check", name, "--env-arg", "fault=obs grows"]) == 1
    assert capsys.readouterr().out.startswith("error: shape (seed 0, step 1): obs changes")
    assert main(["check", name, "--potential", f"{__name__}:compute_huge_potential"]) == 1
    assert main(["check", name, "--potential", "missing"]) == 2
