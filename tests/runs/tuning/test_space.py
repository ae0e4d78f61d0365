"""The search space, the sampler and the history, none of which train."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlx
from rlx.runs.config.building import build_trainer
from rlx.runs.config.resolution import resolve_config
from rlx.runs.tuning.history import START, Candidate, History, TrialRecord
from rlx.runs.tuning.networks import list_network_points
from rlx.runs.tuning.program import shorten_schedules
from rlx.runs.tuning.ranges import Interval, NumberList
from rlx.runs.tuning.sampling import propose_numbers
from rlx.runs.tuning.space import SearchSpace, apply_point
from tests.runs.tiny import ENV


def make_space(fixed_keys=(), ranges=None, env="gymnax:CartPole-v1", **options):
    start = resolve_config({}, {"env": env} | options)
    return SearchSpace(start, set(fixed_keys), ranges or {}), build_trainer(start)


def make_record(variant, score, round=0, steps=10, stage="settings", numbers=None):
    status = "pruned" if score is None else "complete"
    return TrialRecord(stage, round, Candidate(variant, numbers or {}), 0, steps, status, score, 0)


@given(st.floats(0, 1), st.sampled_from(["linear", "log", "horizon"]))
def test_interval_stays_within_bounds_and_inverts(unit, scale):
    interval = Interval(0.01234, 0.9876, scale)
    value = interval.from_unit(unit)
    assert interval.low <= value <= interval.high
    assert interval.to_unit(value) == pytest.approx(unit, abs=0.005)


def test_number_list_inverts_each_value():
    values = NumberList((0.0, 0.1, 5.0))
    assert tuple(values.from_unit(values.to_unit(x)) for x in values.values) == values.values
    assert (values.from_unit(0), values.from_unit(1)) == (0.0, 5.0)


def test_propose_numbers_finds_optimum_outside_first_trust_region():
    ranges = {"rate": Interval(1e-5, 1.0, "log"), "weight": Interval(0, 1)}

    def compute_score(point):
        return -abs(np.log10(point["rate"]) + 1) / 5 - abs(point["weight"] - 0.8)

    start = {"rate": 1e-5, "weight": 0.0}
    observations = [(start, compute_score(start))]
    for seed in range(15):
        points = propose_numbers(ranges, observations, 4, seed)
        observations += [(point, compute_score(point)) for point in points]
    assert max(score for _, score in observations) > -0.08


def test_fixed_keys_have_no_range_and_no_change():
    space, ppo = make_space({"gamma", "num_epochs", "network.hidden"})
    assert "gamma" not in space.get_numeric_ranges(space.start, ppo)
    assert "learning_rate" in space.get_numeric_ranges(space.start, ppo)
    changed_keys = {key for _, variant in space.iterate_changes({}, ppo) for key in variant}
    assert changed_keys == {"num_envs", "rollout_length", "normalize_advantages"}


def test_slower_changes_can_be_skipped():
    space, ppo = make_space()
    changes = dict(space.iterate_changes({}, ppo, allows_slower=False))
    assert list(changes) == ["longer rollout", "advantages", "fewer epochs"]


def test_user_ranges_replace_default_ranges():
    ranges = {"learning_rate": (1e-4, 1e-2), "gamma": [0.9, 0.5], "num_epochs": [3, 5]}
    space, ppo = make_space(ranges=ranges | {"target_kl": (0.01, 0.02)})
    numeric = space.get_numeric_ranges(space.start, ppo)
    assert numeric["learning_rate"] == Interval(1e-4, 1e-2, "log")
    assert numeric["gamma"] == NumberList((0.5, 0.9))
    assert space.root == {"num_epochs": 3, "target_kl": 0.02}
    variants = [variant for _, variant in space.iterate_changes(space.root, ppo)]
    assert {variant["num_epochs"] for variant in variants} == {3, 5}


def test_potential_is_tried_on_and_off_with_its_scale():
    space, ppo = make_space(env=ENV)
    assert next(space.iterate_changes({}, ppo))[1] == {"potential": "cell"}
    assert "shaping_scale" not in space.get_numeric_ranges(space.start, ppo)
    space, ppo = make_space(env=ENV, potential="cell")
    assert next(space.iterate_changes({}, ppo))[1] == {"potential": None}
    assert "shaping_scale" in space.get_numeric_ranges(space.start, ppo)


def test_potential_flag_is_compared_only_with_no_shaping():
    space, ppo = make_space({"potential"}, env=ENV)
    assert all("potential" not in variant for _, variant in space.iterate_changes({}, ppo))


def test_list_untried_choices_counts_starting_value_as_tried():
    space, _ = make_space(ranges={"num_epochs": [2, 4, 8]})
    assert space.list_untried_choices([{}, {"num_epochs": 8}]) == ["num_epochs=4"]


def test_default_changes_build_valid_trainers_for_recurrent_network():
    space, ppo = make_space(network="recurrent", num_envs=24)
    variants = [variant for _, variant in space.iterate_changes({}, ppo)]
    assert len(variants) >= 5
    for variant in variants:
        assert build_trainer(apply_point(space.start, variant)) != ppo


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gymnax:CartPole-v1", []),
        ("jumanji:TSP-v1", [{"network": "entities"}]),
        ("gymnax:Asterix-MinAtar", [{"network": "board", "network.focus": 0}]),
        ("pgx:connect_four", [{"network": "board", "network.actions": "columns"}]),
    ],
)
def test_list_network_points_fits_observation(name, expected):
    points = list_network_points(rlx.make(name))
    assert len(points) == len(expected)
    for point, entries in zip(points, expected, strict=True):
        assert point.items() >= entries.items()
        config = apply_point(resolve_config({}, {"env": name, "network": "mlp"}), point)
        assert jax.eval_shape(build_trainer(config).init, jax.random.key(0)).params


def test_shorten_schedules_equals_shorter_run():
    settings = {"learning_rate_decay": 1.0, "entropy_decay": 0.5, "kl_limit": 0.1}
    short = rlx.PPO(rlx.make(ENV), total_steps=10 * 2048, entropy_floor=0.8, **settings)
    shortened = shorten_schedules(short.replace(total_steps=40 * 2048), 0.25)
    assert shortened.shaping_span * 40 == short.shaping_span * 10
    assert shortened.entropy_span * 40 == short.entropy_span * 10
    for name in ("learning_rate", "entropy_weight", "kl_limit"):
        actual, expected = (getattr(x.anneal_settings(7), name) for x in (shortened, short))
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
        assert actual < getattr(short, name)


def test_find_best_variant_uses_newest_round_of_each_variant():
    wide = {"network.hidden": (128,)}
    records = [make_record({}, 9.0), make_record(wide, 5.0, 1), make_record(wide, None, 1)]
    history = History({}, [*records, make_record({}, 4.0, 2)])
    assert history.find_best_variant() == wide
    assert history.rank_candidates() == [START, Candidate(wide, {})]


def test_history_ranks_only_trials_of_newest_length():
    long = make_record({}, 1.0, 1, steps=20, numbers={"gamma": 0.5})
    assert History({}, [make_record({}, 9.0), long]).rank_candidates() == [long.candidate]


def test_history_round_trips_and_rejects_corrupt_file(tmp_path):
    history = History({"env": "x"}, [make_record({"network.hidden": (1, 2)}, None)], ["a"], 3)
    history.write_to(tmp_path)
    assert History.from_directory(tmp_path) == history
    (tmp_path / "history.json").write_text('{"records": [{}]}')
    with pytest.raises(ValueError, match=r"history\.json is corrupt"):
        History.from_directory(tmp_path)
