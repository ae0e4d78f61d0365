"""An explicit setting must have an effect."""

import pytest

import rlx
from tests.runs.tiny import ENV


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    """A function that runs `rlx.runs.train` up to compilation, and returns the config."""
    monkeypatch.setattr(
        "rlx.runs.training.job.TrainingJob.train_groups", lambda job, *_, **__: job.config
    )

    def train_without_compiling(text="", env=ENV, **options):
        (tmp_path / "options.toml").write_text(text)
        return rlx.runs.train(env, tmp_path / "run", config=tmp_path / "options.toml", **options)

    return train_without_compiling


@pytest.mark.parametrize(
    ("name", "value", "unused_with", "used_with"),
    [
        ("learning_rate_decay", 0.5, {"schedule": "cosine"}, {}),
        ("learning_rate_decay", 1, {"optimizer": "rprop"}, {"optimizer": "sm3"}),
        ("penalty", 0.1, {}, {"masking": "none"}),
        ("legality_weight", 2, {"masking": "naive"}, {"masking": "off-policy"}),
        ("shaping_scale", 2, {}, {"potential": "cell"}),
        ("shaping_decay", 1, {}, {"sweep": {"potential": [None, "cell"]}}),
        ("shaping_span", 0.9, {}, {"potential": "cell"}),
        ("normalize_integers", "always", {"normalize_obs": False}, {}),
        ("imitation_steps", 64, {}, {"imitate": "random"}),
        ("validation_points", 2, {}, {"validate": True}),
        ("validation_episodes", 2, {}, {"validate": True}),
    ],
)
def test_setting_is_rejected_only_where_it_has_no_effect(
    dry_run, name, value, unused_with, used_with
):
    with pytest.raises(ValueError, match=f"^{name} has no effect"):
        dry_run(**{name: value}, **unused_with)
    config = dry_run(**{name: value}, **used_with)
    assert (vars(config) | config.settings)[name] == value


def test_pool_size_requires_past_opponent(dry_run):
    with pytest.raises(ValueError, match='pool_size has no effect without the opponent "past"'):
        dry_run(env="pgx:kuhn_poker", pool_size=2, opponents=["random"])
    assert dry_run(env="pgx:kuhn_poker", pool_size=2, opponents=["past"]).settings["pool_size"] == 2


@pytest.mark.parametrize("text", ["learning-rate-decay = 1", "sweep.learning_rate_decay = [0, 1]"])
def test_unused_setting_in_file_is_rejected(dry_run, text):
    with pytest.raises(ValueError, match="learning_rate_decay has no effect"):
        dry_run(f'schedule = "cosine"\n{text}')


def test_option_may_disable_file_setting_but_not_file_sweep(dry_run):
    with pytest.raises(ValueError, match="learning_rate_decay has no effect"):
        dry_run("sweep.learning_rate_decay = [0, 1]", schedule="cosine")
    assert dry_run("learning_rate_decay = 1", schedule="cosine").schedule == "cosine"
