import jax
import numpy as np
import pytest

import rlx

KEY = jax.random.key(0)


@pytest.mark.parametrize(("shelf_life", "lead_time"), [(3, 3), (1, 1)])
def test_step_matches_simulation_of_dated_batches(shelf_life, lead_time):
    env = rlx.make("Inventory", shelf_life=shelf_life, lead_time=lead_time, capacity=90.0)
    (state, _), *steps = rlx.ppo.play(env, lambda key, obs, mask: mask.high.clip(0, 37), KEY)
    batches = dict(enumerate([state.stock[-1], *state.orders]))  # by day of delivery
    for day, (_, ts) in enumerate(steps):
        batches[day + lead_time] = min(37, 90 - sum(batches.values()))
        unmet = ts.info["demand"]
        for delivery in sorted(x for x in batches if x <= day):
            sold = min(unmet, batches[delivery])
            unmet, batches[delivery] = unmet - sold, batches[delivery] - sold
        waste = batches.pop(day + 1 - shelf_life, 0)
        held = sum(amount for delivery, amount in batches.items() if delivery <= day)
        actual = ts.info["lost_sales"], ts.info["waste"], ts.reward
        np.testing.assert_allclose(actual, (unmet, waste, -waste - 0.1 * held), atol=1e-3)
    assert len(steps) == 56 and ts.truncated and not ts.terminated


def test_demand_has_declared_mean_and_preset_limits_five_percent():
    env = rlx.make("Inventory")
    result = rlx.evaluate(env, "random", KEY, 2000)
    assert result.counters["demand"].mean() == pytest.approx(20 * 56, rel=0.015)
    assert env.preset["cost_limits"] == {"lost_sales": 56}
    assert not result.illegal_actions.any()


@pytest.mark.parametrize("rule", ["base-stock", "projected-stock"])
def test_rule_defaults_are_tuned_to_cost_limit(rule):
    result = rlx.evaluate(rlx.make("Inventory"), rule, KEY, 4000)
    assert result.counters["lost_sales"].mean() == pytest.approx(56, rel=0.05)
    assert not result.illegal_actions.any()


def test_check_accepts_inventory_and_finds_mask():
    assert rlx.check(rlx.make("Inventory")).mask_source == "ts.mask"


@pytest.mark.parametrize("arguments", [{"lead_time": 0}, {"capacity": -1.0}, {"days": 1.5}])
def test_invalid_argument_is_rejected(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        rlx.make("Inventory", **arguments)
