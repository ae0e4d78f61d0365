import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlx
from rlx_envs.jobshop import read_instance, sample_instance

CLEAN = "2 3\n0 5 1 2 2 7\n2 1 0 30 1 4\n"


def read_from_text(directory, text):
    path = directory / "shop.txt"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_instance(path)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.strip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace("\n", " \t\n\n  "),
        CLEAN.replace("\n", " # 1 2\n"),
        "\ufeff" + CLEAN,
        "\ufeff# 4 4\n" + CLEAN,
        "Week 12\n=======\n\n" + CLEAN,
        "2 jobs on 3 machines\n2027-01-02\n" + CLEAN,
        ("Atelier d'été\n" + CLEAN).encode("cp1252"),
    ],
)
def test_read_instance_accepts_formatting_variants(tmp_path, text):
    instance = read_from_text(tmp_path, text)
    assert instance.machine.tolist() == [[0, 1, 2], [2, 0, 1]]
    assert instance.duration.tolist() == [[5, 2, 7], [1, 30, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the file ends without a line `jobs machines`"),
        ("# note\n\n2 3 4\n", "line 3: expected the 2 numbers"),
        (CLEAN.replace("2 3", "2 x"), "(line 1 was parsed as a title)"),
        (CLEAN.replace("2 3", "0 3"), "line 1: jobs must be an integer of at least 1"),
        (CLEAN.replace("2 3", "2 -3"), "line 1: expected an integer of at least 0, got '-3'"),
        (CLEAN.replace("2 3", "99999 3"), "line 1: jobs=99999 and machines=3 exceed the limit"),
        (CLEAN.replace("2 3", "3 3"), "line 3: the file ends after 2 of its 3 jobs"),
        (CLEAN.replace("2 3", "1 3"), "line 3: unexpected data '2 1 0 30 1 4' after 1 jobs"),
        (CLEAN.replace(" 7", ""), "line 2: expected 3 `machine duration` pairs"),
        (CLEAN.replace(" 7", " 7 0 1"), "line 2: expected 3 `machine duration` pairs"),
        (CLEAN.replace("2 7", "3 7"), "line 2: machine must be from 0 to 2, got 3"),
        (CLEAN.replace("30", "-30"), "line 3: expected an integer of at least 0, got '-30'"),
        (CLEAN.replace("30", "3.5"), "line 3: expected an integer of at least 0, got '3.5'"),
        (CLEAN.replace("30", "3O").replace("\n", "\r\n\r\n"), "line 5: expected an integer"),
        (
            CLEAN.replace("30", "99999999999"),
            "line 3: the sum of durations must be at most 16,777,216",
        ),
        pytest.param(CLEAN + "#" * 1_000_000, "limit of 1,000,000 characters", id="huge"),
    ],
)
def test_read_instance_reports_line_of_malformed_input(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"shop.txt.*{re.escape(message)}"):
        read_from_text(tmp_path, text)


@settings(derandomize=True, deadline=None)
@given(
    offset=st.integers(0, len(CLEAN)),
    deleted_count=st.integers(0, 3),
    inserted=st.binary(max_size=3),
)
def test_read_instance_parses_or_reports_line_of_corrupt_file(
    tmp_path_factory, offset, deleted_count, inserted
):
    text = CLEAN[:offset].encode() + inserted + CLEAN[offset + deleted_count :].encode()
    try:
        machine, duration = map(np.asarray, read_from_text(tmp_path_factory.getbasetemp(), text))
    except ValueError as error:
        assert re.fullmatch(r".*, line \d+: .*", str(error))
    else:
        assert set(machine.ravel()) <= set(range(machine.shape[1]))
        assert duration.min() >= 0


@pytest.mark.parametrize("size", [{"jobs": 0}, {"machines": 2.5}, {"jobs": "9"}, {"jobs": 301}])
def test_job_shop_rejects_invalid_size(size):
    with pytest.raises(ValueError, match=next(iter(size))):
        rlx.make("JobShop", **size)


def test_sample_instance_follows_taillard_distribution():
    machine, duration = jax.device_get(
        jax.jit(sample_instance, static_argnums=(1, 2))(jax.random.key(0), 2000, 3)
    )
    orders, counts = np.unique(machine, axis=0, return_counts=True)
    assert (np.sort(orders) == [0, 1, 2]).all()
    assert counts == pytest.approx([2000 / 6] * 6, rel=0.2)
    assert set(duration.ravel()) == set(range(1, 100))


def test_job_shop_warns_that_instance_overrides_size(tmp_path, caplog):
    (path := tmp_path / "shop.txt").write_text(CLEAN)
    assert rlx.make("JobShop", instance=path, jobs=20).action_space.sizes == (2,)
    assert "jobs and machines are ignored" in caplog.text
