"""Both job shops reject unsupported constraint data with an error that names it."""

import re

import numpy as np
import pytest

import rlx

PLAIN, FJS = "2 2\n0 5 1 2\n1 1 0 3\n", "2 2\n1 1 1 5\n1 2 1 3 2 4\n"
SHOPS = {"JobShop": PLAIN, "FlexibleJobShop": FJS}
ARRAYS = {
    "JobShop": {"machine": [[0, 1]], "duration": [[5, 2]]},
    "FlexibleJobShop": {"duration": [[[5, 2]]], "length": [2]},
}


def make_shop(directory, name, text, encoding="utf-8", **arguments):
    (path := directory / "shop.txt").write_text(text, encoding)
    return rlx.make(name, instance=path, **arguments)


def format_table(heading, value):
    return f"job,operation,machine,duration,{heading}\na,1,x,5,{value}\na,2,y,2,\n"


@pytest.mark.parametrize("name", SHOPS)
@pytest.mark.parametrize(
    ("heading", "value"),
    [
        ("Release No.", "100"),
        ("DueDate", "2027-03-01"),
        ("set-up (min)", "2.5"),
        ("time (setup)", "3"),
        ("deadline", "Friday"),
        ("latest_start", "08:00"),
        ("predecessor", "b"),
    ],
)
def test_read_instance_rejects_constraint_column(tmp_path, name, heading, value):
    with pytest.raises(ValueError, match=f"line 1: .*{re.escape(repr(heading))}"):
        make_shop(tmp_path, name, format_table(heading, value))


def test_read_instance_rejects_unnamed_numeric_column(tmp_path):
    with pytest.raises(ValueError, match="the column ''"):
        make_shop(tmp_path, "JobShop", "job,operation,machine,duration,,note\na,1,x,5,100,urgent\n")


@pytest.mark.parametrize("heading", ["Rüstzeit", "r", "d", "quantity", "start"])
def test_read_instance_rejects_unknown_numeric_column_if_strict(tmp_path, caplog, heading):
    with pytest.raises(ValueError, match=f"the column '{heading}' .* strict_instance=False"):
        make_shop(tmp_path, "JobShop", format_table(heading, 4))
    env = make_shop(tmp_path, "JobShop", format_table(heading, 4), strict_instance=False)
    assert env.instance.duration.tolist() == [[5, 2]]
    assert f"ignoring the column '{heading}'" in caplog.text


@pytest.mark.parametrize(
    ("heading", "value"),
    [("release", "0"), ("due", ""), ("colour", "red"), ("notes", "2 left"), ("Part No.", "17")],
)
def test_read_instance_ignores_informational_column(tmp_path, heading, value):
    env = make_shop(tmp_path, "JobShop", format_table(heading, value))
    assert env.instance.duration.tolist() == [[5, 2]]


@pytest.mark.parametrize("name", SHOPS)
@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("\n0 3\n3 0\n", "line 5: .*setup times"),
        ("Setup times\n0 3 1\n3 0 1\n", "line 5: .*setup times"),
        ("Release of the last job: 100\n", "line 4: 'Release of the last job: 100' would have no"),
    ],
)
def test_read_instance_rejects_trailing_constraints(tmp_path, name, suffix, message):
    with pytest.raises(ValueError, match=message):
        make_shop(tmp_path, name, SHOPS[name] + suffix)


@pytest.mark.parametrize("name", SHOPS)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_read_instance_rejects_utf16(tmp_path, name, encoding):
    with pytest.raises(ValueError, match="UTF-16 or binary: save it as UTF-8"):
        make_shop(tmp_path, name, SHOPS[name], encoding)


@pytest.mark.parametrize("name", SHOPS)
def test_line_limit_excludes_empty_lines(tmp_path, name):
    assert make_shop(tmp_path, name, "\n,,\n" * 30_000 + SHOPS[name]).jobs == 2
    with pytest.raises(ValueError, match="limit of 50,000 nonempty lines"):
        make_shop(tmp_path, name, "title\n" * 50_000 + SHOPS[name])


@pytest.mark.parametrize("name", SHOPS)
def test_from_arrays_rejects_extra_array(name):
    with pytest.raises(ValueError, match="also has 'due'"):
        rlx.make(name, instance=ARRAYS[name] | {"due": [100]})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("JobShop", {"duration": [[5, 2.5]]}, "duration[0, 1] is 2.5"),
        ("JobShop", {"duration": [[np.nan, 2]]}, "duration[0, 0] is nan"),
        ("JobShop", {"duration": [[5, 2j]]}, "duration must be a rectangular array"),
        ("JobShop", {"machine": [[1, 2]]}, "machine[0, 1] is 2, but must be an integer from 0 to"),
        ("JobShop", {"machine": [[0, 1], [0]]}, "machine must be a rectangular array"),
        ("FlexibleJobShop", {"duration": [[[5, -2]]]}, "duration[0, 0, 1] is -2"),
        ("FlexibleJobShop", {"duration": [[[5, -1]]]}, "duration[:, 0, 1] allows no machine"),
        ("FlexibleJobShop", {"length": [3]}, "length[0] is 3"),
        ("FlexibleJobShop", {"length": [0]}, "length is 0 for every job"),
    ],
)
def test_from_arrays_reports_name_and_index_of_invalid_value(name, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        rlx.make(name, instance=ARRAYS[name] | changes)
