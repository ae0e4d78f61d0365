"""Check that docs/reference.md matches the public API."""

import ast
import dataclasses
import importlib
import operator
import re
from pathlib import Path

import pytest

import rlx

REFERENCE = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")
SUBPACKAGES = ("runs", "spaces", "networks", "tabular", "adapters", "ppo", "extensions")


def parse_default(cell):
    return ast.literal_eval(cell.strip("`").replace(",", ""))


@pytest.mark.parametrize("module", ["rlx", *(f"rlx.{name}" for name in SUBPACKAGES)])
def test_reference_lists_every_public_name(module):
    names = [f"{module}.{name}" for name in importlib.import_module(module).__all__]
    assert [name for name in names if not re.search(rf"`{re.escape(name)}\b", REFERENCE)] == []


def test_reference_names_exist():
    for name in re.findall(r"`rlx\.([\w.]+)", REFERENCE):
        operator.attrgetter(name)(rlx)


def test_settings_table_matches_dataclass_fields():
    table = REFERENCE.partition("### Settings")[2].partition("###")[0]
    rows = re.findall(r"^\| `(\w+)` \| (\S+) \| (yes )?\|", table, re.MULTILINE)
    documented = {name: (parse_default(default), bool(static)) for name, default, static in rows}
    assert documented == {
        field.name: (field.default, not field.metadata.get("pytree_node", True))
        for field in dataclasses.fields(rlx.ppo.Settings)
    }
