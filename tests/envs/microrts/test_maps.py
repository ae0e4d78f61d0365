import chex
import pytest

import rlx
from rlx_envs import microrts
from tests.envs.microrts.recordings import DATA_DIRECTORY

PATH = DATA_DIRECTORY / "maps" / "basesWorkers8x8Obstacle.xml"
TEXT = PATH.read_text(encoding="utf-8")
WORKER = 'type="Worker" ID="4" player="0" x="1" y="1" resources="0" hitpoints="1"'


def add_declaration(encoding):
    return f'<?xml version="1.0" encoding="{encoding}"?>\n<!-- café -->\n{TEXT}'


@pytest.mark.parametrize("size", [8, 16])
def test_built_in_map_matches_xml_file(size):
    from_file = rlx.make(
        "MicroRTS-8x8", map=DATA_DIRECTORY / "maps" / f"basesWorkers{size}x{size}.xml"
    )
    chex.assert_trees_all_equal(rlx.make(f"MicroRTS-{size}x{size}").start, from_file.start)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        add_declaration("windows-1252").encode("cp1252"),
        f"\n  {add_declaration('UTF-8')}".encode(),
        TEXT.replace("00111100", "\n 0 0 1 1 1 1 0 0 \n").encode(),
        TEXT.replace('"', "'").replace("Worker", "worker").replace("'20'", "' 20.0 '").encode(),
        TEXT.replace(' width="8"', ' xmlns="urn:maps" width="8"').encode(),
        f"My map\n<!-- -- <old> Ontañón -- -->\n{add_declaration('UTF-16')}\x1a".encode("cp1252"),
    ],
    ids=["notepad", "utf-16", "cp1252", "pasted", "terrain in rows", "typed", "namespace", "title"],
)
def test_read_map_accepts_formatting_variants(tmp_path, content):
    (tmp_path / "map.xml").write_bytes(content)
    chex.assert_trees_all_equal(microrts.read_map(tmp_path / "map.xml"), microrts.read_map(PATH))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT, "", "not well-formed XML"),
        ("</units>", "", "not well-formed XML: .* line 15"),
        ("rts.PhysicalGameState", "rts.Trace", "root element must be .* got <rts.Trace>"),
        ('width="8"', 'width="129"', "width of the map .* from 1 to 128"),
        ('height="8"', 'height="7"', "must have 56 digits .* got 64"),
        ("<terrain>0", "<terrain>x", "only 0 and 1, got 'x'"),
        ("terrain>", "ground>", "must have one <terrain>"),
        ('Player ID="1"', 'Player ID="0"', "IDs 0 and 1"),
        ('resources="20"', 'resources="1.000"', "integer from 0 to 100000, got '1.000'"),
        ("rts.units.Unit", "rts.units.Light", "may contain only <rts.units.Unit>"),
        ("Worker", "Peasant", "type of unit 5 must be one of"),
        (WORKER, WORKER.replace('x="1"', 'x="8"'), r"x of unit 5 \(Worker\) .* from 0 to 7"),
        (WORKER, WORKER.replace('x="1"', 'x="2"'), "unit 5 overlaps another unit at x=2, y=1"),
        (WORKER, WORKER.replace('x="1" y="1"', 'x="2" y="3"'), "unit 5 overlaps a wall"),
        (WORKER, WORKER.replace(' hitpoints="1"', ""), "has no attribute hitpoints"),
        ('player="1"', 'player="0"', "player 1 has no unit"),
    ],
    ids=lambda text: text[:12],
)
def test_read_map_reports_cause_of_invalid_map(tmp_path, old, new, message):
    assert old in TEXT
    (tmp_path / "map.xml").write_text(TEXT.replace(old, new), encoding="utf-8")
    with pytest.raises(ValueError, match=f"map.xml.*{message}"):
        microrts.read_map(tmp_path / "map.xml")
