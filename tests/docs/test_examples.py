"""Run the notebooks and the Python examples of the README and the docs, with `pytest -m docs`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def extract_examples(page):
    markdown = page.read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)


@pytest.mark.docs
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if extract_examples(page)],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_page_examples_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(extract_examples(page)), encoding="utf-8")
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)


@pytest.mark.docs
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebook_runs_and_outputs_image(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbclient.execute(nbformat.read(path, as_version=4), cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
