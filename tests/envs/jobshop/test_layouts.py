"""All file layouts parse to the same instance, and ambiguous files are rejected."""

import csv
import re
from io import StringIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlx_envs.jobshop import follow_rule
from rlx_envs.jobshop.env import make_timetable
from rlx_envs.jobshop.output import write_csv
from tests.envs.jobshop.test_instance import CLEAN, read_from_text

SHOP = [[(0, 5), (1, 2), (2, 7)], [(2, 1), (0, 30), (1, 4)]]
HEADER = "Nb of jobs, Nb of Machines, Time seed, Machine seed, Upper bound, Lower bound"
TIMES, MACHINES = "5 2 7\n1 30 4\n", "1 2 3\n3 1 2\n"
TAILLARD = f"{HEADER}\n 2 3 840612802 398197754 37 35\nTimes\n{TIMES}Machines\n{MACHINES}"
BLOCK = f" ++++\n\n instance xy02\n\n ++++\n A 2x3 instance, alternate name (xy2)\n{CLEAN} ++++\n"
TABLE = "job,operation,machine,duration\n0,0,0,5\n0,1,1,2\n0,2,2,7\n1,0,2,1\n1,1,0,30\n1,2,1,4\n"
NAMED = """\
Order No.;Step;Work centre;Processing time (min);Note
#9;10;Drill;5,0;"two
lines; one cell"
#10;Op 3;lathe #1;4
#9;30;Säge;7
#9;20;Lathe #1;2
#10;Op 1;Sa\u0308ge;1
#10;Op 2;DRILL;30
Total;;;49
"""


def parse_shop(directory, text):
    machine, duration = (np.asarray(part).tolist() for part in read_from_text(directory, text))
    return [list(zip(*job, strict=True)) for job in zip(machine, duration, strict=True)]


@pytest.mark.parametrize(
    "text",
    [
        TAILLARD,
        TAILLARD.replace("Times\n", "").replace("Machines\n", ""),
        f"2 3\nMachines:\n{MACHINES}Times:\n{TIMES}",
        f"2 3\n{TIMES}0 1 2\n2 0 1\n",
        "2 3\n1 5 2 2 3 7\n3 1 1 30 2 4\n",
        BLOCK + " +++ EOF +++\n",
        CLEAN + "Optimum: 37\n",
        'A title with a " in it\n' + CLEAN.replace(" ", ","),
        CLEAN.replace(" ", ", "),
        CLEAN.replace(" ", ",0;"),
        CLEAN.replace("30", "3.000000000000000000e+01"),
        "job,machine,duration\n1,2,3,4,5,6\n1,5\nsep=;\nTimes\n1e3\n" + CLEAN,
        TABLE.replace(",", " "),
        "# " + TABLE.replace(",", " "),
        "# " + TABLE,
        "# job, machine, duration\nJobs, machines, times\n2027\n" + TABLE + "# 1,2,3,4\nBy Ann\n",
        "job,machine,time\n0,0,5\n1,2,1\n0,1,2\n0,2,7\n1,0,30\n1,1,4\n",
        TABLE.replace("operation", "order"),
        TABLE.replace("\n1,", "\nSum,") + "Total,,,49\n",
        NAMED,
    ],
)
def test_read_instance_accepts_each_layout(tmp_path, text):
    assert parse_shop(tmp_path, text) == SHOP


def test_read_instance_accepts_written_schedule(tmp_path):
    write_csv(
        make_timetable(follow_rule(read_from_text(tmp_path, CLEAN), "SPT")),
        path := tmp_path / "play.csv",
    )
    assert parse_shop(tmp_path, path.read_bytes()) == SHOP


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BLOCK * 2, "line 17: a second instance starts with '2 3': save each"),
        (TAILLARD * 2, "line 10: a second instance starts with '2 3 840612802"),
        (TABLE * 2, "line 8: a second table starts here"),
        (TABLE + "0,1,1,2\n", "line 8: operation '1' of job '0' duplicates line 3"),
        (
            f"2 3\n{MACHINES}{TIMES}",
            "line 2: '1 2 3' looks like machine numbers, expected durations",
        ),
        (f"2 3\n{TIMES}", "the file ends after 0 of its 2 rows of machines"),
        (TAILLARD.replace("3 1 2", "4 1 2"), "line 8: machine must be from 1 to 3, got 4"),
        (TAILLARD.replace("30", "-30"), "line 5: expected an integer of at least 0, got '-30'"),
        (TABLE.replace("30", "-30"), "line 6: expected an integer of at least 0, got '-30'"),
        (NAMED.replace("5,0", "5,5"), "line 2: expected an integer of at least 0, got '5,5'"),
        (TABLE.replace("30", "1.300"), "line 6: '1.300' is ambiguous, because its separator"),
        (TABLE.replace("30", "1,300"), "line 6: '300' is outside the 4 columns of the header"),
        (
            TABLE.replace("30", "99999999"),
            "line 6: the sum of durations must be at most 16,777,216",
        ),
        (TABLE.replace("30", ""), "line 6: the duration cell is empty"),
        (TABLE.replace("1,1,0,30\n", ""), "line 6: job '1' has 2 operations, but another"),
        (NAMED.replace("DRILL", "Dril"), "'Drill' on line 2 brings the machine count to 4"),
        (NAMED.replace("Op 3", "Polish"), "line 7: the order of operations 'Polish' and 'Op 1'"),
        (NAMED.replace("Note", "Time"), "line 1: both 'Processing time (min)' and 'Time' match"),
        (TABLE.replace("operation", "rang"), "line 1: no column is named `operation`, and 'rang'"),
        (TABLE.replace("duration", "dauer"), "has no duration column: name one `duration`"),
        (TABLE.replace("\n1,", "\n#1,"), "line 5: '#1' may be a name or a comment"),
        (TABLE.partition("\n")[2], "line 1: expected the 2 numbers `jobs machines`, got 4"),
        pytest.param(
            "job,machine,time\n" + "".join(f"{job},0,1\n" for job in range(301)),
            "line 302: jobs=301 and machines=1 exceed the limit",
            id="many jobs",
        ),
        pytest.param(TABLE + "x" * 200_000, "line 8: field larger than", id="huge cell"),
    ],
)
def test_read_instance_reports_malformed_or_ambiguous_input(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"shop.txt, .*{re.escape(message)}"):
        read_from_text(tmp_path, text)


@st.composite
def draw_shop(draw):
    jobs, machines = draw(st.sampled_from([(1, 1), (3, 1), (2, 2), (1, 3), (2, 4), (11, 3)]))
    orders = [draw(st.permutations(range(machines))) for _ in range(jobs)]
    return [[(machine, draw(st.integers(0, 2000))) for machine in order] for order in orders]


@st.composite
def draw_layout(draw, shop):
    size = [len(shop), len(shop[0])]
    pairs = [[number for operation in job for number in operation] for job in shop]
    times = [[duration for _, duration in job] for job in shop]
    machines = [[machine + 1 for machine, _ in job] for job in shop]

    label = st.sampled_from([lambda n: n, lambda n: n + 1, "X{}".format, lambda n: 10 * n + 10])
    job_label, step_label, machine_label = draw(label), draw(label), draw(label)
    operations = [
        [job_label(j), step_label(step), machine_label(machine), duration, 7]
        for j, job in enumerate(shop)
        for step, (machine, duration) in enumerate(job)
    ]
    header = draw(st.sampled_from(["job operation machine duration end", "Job_ID Op M Time cost"]))
    columns = draw(st.permutations(range(5)))
    table = [header.split(), *draw(st.permutations(operations))]
    return draw(
        st.sampled_from(
            [
                [size, *pairs],
                [["++++"], ["instance xy02"], ["++++"], size, *pairs, ["++++"]],
                [size, *times, *machines],
                [
                    HEADER.split(", "),
                    [*size, 8, 9, 7, 6],
                    ["Times"],
                    *times,
                    ["Machines"],
                    *machines,
                ],
                [[row[column] for column in columns] for row in table],
            ]
        )
    )


@st.composite
def draw_file_text(draw, rows):
    number_format = draw(st.sampled_from(["{}", "{}.0", "{}.00"]))
    title = draw(st.sampled_from([[], [["Week 12, hall 3"], []]]))
    rows = [
        [number_format.format(x) if isinstance(x, int) else x for x in row] for row in title + rows
    ]
    separator, newline = draw(st.sampled_from(" ,;\t")), draw(st.sampled_from(["\n", "\r\n"]))
    if separator == " ":
        return newline.join(map(" ".join, rows))
    width = draw(st.sampled_from([0, max(map(len, rows)) + 1]))
    text = StringIO()
    text.write(draw(st.sampled_from(["", "\ufeff", f"sep={separator}{newline}"])))
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer = csv.writer(text, delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerows(row + [""] * (width - len(row)) for row in [*rows, []])
    return text.getvalue()


@settings(derandomize=True, deadline=None, max_examples=200)
@given(shop=draw_shop(), data=st.data())
def test_read_instance_round_trips_random_layouts(tmp_path_factory, shop, data):
    text = data.draw(draw_layout(shop).flatmap(draw_file_text))
    assert parse_shop(tmp_path_factory.getbasetemp(), text) == shop
