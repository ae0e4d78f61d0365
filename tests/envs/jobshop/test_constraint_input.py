"""Both job shops read time constraints from tables and dicts, and locate contradictions."""

import re

import chex
import numpy as np
import pytest

import rlx

HEADER = "job,operation,machine,duration,release,fixed_start,down_from,down_until,now\n"
TABLE = f"""{HEADER}\
gear,1,drill,5,,0,,,4
gear,2,lathe,2,,,,,
shaft,1,lathe,1,7,,,,
shaft,2,drill,3,,,,,
,,lathe,,,,10,20,
,,lathe,,,,30,35,
"""
CONSTRAINTS = {
    "release": [[0, 0], [7, 0]],
    "fixed_start": [[0, -1], [np.nan, -1]],
    "downtime": [[1, 10, 20], [1, 30, 35]],
    "now": 4,
}
ARRAYS = {
    "JobShop": {"machine": [[0, 1], [1, 0]], "duration": [[5, 2], [1, 3]], **CONSTRAINTS},
    "FlexibleJobShop": {
        "duration": [[[5, -1], [-1, 3]], [[-1, 2], [1, -1]]],
        "length": [2, 2],
        "fixed_machine": [[0, -1], [-1, -1]],
        **CONSTRAINTS,
    },
}
both_shops = pytest.mark.parametrize("name", ARRAYS)


def make_shop(directory, name, text, **arguments):
    (path := directory / "shop.csv").write_bytes(text.encode())
    return rlx.make(name, instance=path, **arguments)


@both_shops
@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n").replace(",", ";").replace("7", "7,0"),
        re.sub(",+\n", "\n", TABLE).replace(",", "\t"),
        TABLE.replace(",,,,,\n", ",-,-,0,0,4\n"),
        TABLE.replace(",,,4", ",,,") + ",,,,,,,,\n,,,,,,,,4\n",
        TABLE.replace("drill", "1").replace("lathe", "2"),
        TABLE.replace("2,,,,,\n", "2,,,10,20,\n"),
        TABLE.replace(
            "release,fixed_start,down_from,down_until",
            "Release date,Fixed start (min),Downtime start,Down to",
        ),
    ],
)
def test_read_instance_matches_dict_for_each_spelling(tmp_path, name, text):
    env = make_shop(tmp_path, name, text)
    chex.assert_trees_all_equal(env, rlx.make(name, instance=ARRAYS[name]))
    chex.assert_trees_all_equal(env, rlx.make(name, instance=env.instance))
    assert env.instance.constraints.window_start[1].tolist() == [4, 20, 35]


@both_shops
def test_read_instance_returns_pair_for_empty_constraint_columns(tmp_path, name):
    assert len(make_shop(tmp_path, name, HEADER + "a,1,x,5,0\na,2,y,2,,,,,\n").instance) == 2


@both_shops
def test_read_instance_ignores_release_with_warning_unless_strict(tmp_path, caplog, name):
    env = make_shop(tmp_path, name, HEADER + "a,1,x,5,9\na,2,y,2,Friday\n", strict_instance=False)
    assert len(env.instance) == 2
    assert "ignoring the column 'release'" in caplog.text


@both_shops
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("5,,0", "5,3,0", "line 2: fixed_start=0 is before release=3"),
        ("drill,3,,", "drill,3,,9", "line 5: fixed_start=9 requires a fixed_start for the job's"),
        ("lathe,2,,", "lathe,2,,4", "line 3: fixed_start=4 is before the job's previous"),
        ("lathe,2,,", "lathe,2,,9", "line 3: the fixed operation from 9 to 11 overlaps the down"),
        ("lathe,1,7,", "drill,1,,4", "line 4: the fixed operation from 4 to 5 overlaps the fixed"),
        ("10,20", "20,10", "line 6: the downtime ends at 10, before its start at 20"),
        ("10,20", "10,", "line 6: downtime needs both down_from and down_until"),
        ("lathe,,,,10", "lahte,,,,10", "line 6: no operation uses the machine 'lahte'"),
        ("lathe,,,,10", ",,,,10", "line 6: the machine cell is empty"),
        ("lathe,,,,10", "lathe,,5,,10", "line 6: the job cell is empty"),
        ("35,", "35,5", "line 7: now=5 contradicts now=4 on line 2"),
        ("1,7", "1,08:00", "line 4: expected an integer of at least 0, got '08:00' (in the column"),
        ("1,7", "1,16777210", "line 4: release must be at most 16,777,205"),
    ],
)
def test_read_instance_reports_line_of_contradiction(tmp_path, name, old, new, message):
    with pytest.raises(ValueError, match=f"shop.csv, {re.escape(message)}"):
        make_shop(tmp_path, name, TABLE.replace(old, new))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,1,x,5,,0\n", "line 2: every operation has a fixed_start"),
        ("a,1,x,5\na,1,x,6\n", "line 3: operation '1' of job 'a' duplicates line 2"),
        ("a,1,x,5\na,1,y,0\n", "line 3: duration=0 is ambiguous"),
        ("a,1,x,5,1\na,1,y,6,2\n", "line 3: release=2 contradicts release=1 on line 2"),
        ("a,1,x,5,,0\na,1,y,6,,0\n", "line 3: the operation also has a fixed_start on line 2"),
    ],
)
def test_read_instance_reports_line_of_invalid_alternative(tmp_path, rows, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        make_shop(tmp_path, "FlexibleJobShop", HEADER + rows)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("JobShop", {"release": [1, 2, 3]}, "release must have the shape (2,) or (2, 2), got (3,)"),
        ("JobShop", {"release": [1, 0]}, "operation [0, 0]: fixed_start=0 is before release=1"),
        ("JobShop", {"downtime": [[2, 0, 1]]}, "downtime[0, 0] is 2, but must be an integer from"),
        ("JobShop", {"downtime": [0, 1, 2]}, "downtime must have rows (machine, from, until)"),
        ("JobShop", {"downtime": [[0, 4, 6]]}, "the downtime from 4 to 6 (downtime[0])"),
        ("JobShop", {"now": 1.5}, "now is 1.5, but must be an integer"),
        ("FlexibleJobShop", {"fixed_machine": [[1, -1], [-1, -1]]}, "cannot run on fixed_machine"),
        ("FlexibleJobShop", {"fixed_machine": [[-1, -1], [-1, -1]]}, "[0, 0] needs both fixed_st"),
        ("FlexibleJobShop", {"length": [0, 2]}, "has a fixed_start, but is beyond length[0]"),
    ],
)
def test_from_arrays_rejects_invalid_constraint(name, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        rlx.make(name, instance=ARRAYS[name] | changes)
