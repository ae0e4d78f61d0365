import jax
import pytest

import rlx
from tests.ppo.constraints.problems import PythonThrottle

KEY = jax.random.key(0)


@pytest.mark.parametrize("workers", [0, 2])
def test_python_env_learns_feasible_policy_at_cost_limit(workers):
    env = rlx.adapters.adapt(PythonThrottle)
    env = rlx.adapters.in_workers(env, workers) if workers else env
    ppo = rlx.PPO(env, **env.preset | {"total_steps": 40_000}, cost_limits={"fuel": 1.0})
    result = rlx.evaluate(env, ppo.policy(ppo.train(KEY)[0]), KEY, 500)
    assert result.feasible.mean() > 0.97
    assert result.counters["fuel"].mean() == pytest.approx(1, abs=0.2)
    assert (result.returns == result.counters["fuel"])[result.feasible].all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"declares": False}, "reset must declare"), ({"key": "petrol"}, "counters lists 'fuel'")],
)
def test_check_reports_undeclared_flag_and_missing_counter(arguments, message):
    with pytest.raises(rlx.CheckError, match=message):
        rlx.check(rlx.adapters.adapt(PythonThrottle, **arguments))
