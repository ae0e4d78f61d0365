"""Check that the links and source paths in the documentation refer to existing targets."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DOC_PAGES = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOC_PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))]


def read_prose(page):
    """Return the Markdown of the page or notebook `page`, without fenced code blocks."""
    markdown = page.read_text(encoding="utf-8")
    if page.suffix == ".ipynb":
        cells = (cell for cell in json.loads(markdown)["cells"] if cell["cell_type"] == "markdown")
        markdown = "\n\n".join("".join(cell["source"]) for cell in cells)
    return re.sub(r"^```.*?^```", "", markdown, flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    """Return GitHub's heading anchors for `page`. Duplicates get the suffixes -1, -2 and so on."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    duplicate_counts = (slugs[:index].count(slug) for index, slug in enumerate(slugs))
    return {
        f"{slug}-{count}" if count else slug
        for slug, count in zip(slugs, duplicate_counts, strict=True)
    }


def list_links(page):
    """Return a `(path, anchor)` pair for each relative link in `page`."""
    targets = re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", read_prose(page)))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def find_broken_links(page):
    return [
        f"{path.name}#{anchor}"
        for path, anchor in list_links(page)
        if not path.exists() or (anchor and anchor not in list_anchors(path))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page_has_no_broken_links(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_file_and_heading(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# `rlx.runs`, too\n```sh\n# code\n```\n[1](#rlxruns-too) [2](a.md#code) [3](b.md)"
    )
    assert find_broken_links(page) == ["a.md#code", "b.md#"]


def test_index_pages_link_to_every_page():
    index_pages = ROOT / "README.md", ROOT / "docs/results/README.md"
    linked_paths = {path for page in index_pages for path, _ in list_links(page)}
    assert [page for page in DOC_PAGES if page.resolve() not in linked_paths] == []


def test_architecture_page_paths_exist():
    documented_paths = re.findall(
        r"`([\w/]+(?:\.pyi?|/))`", read_prose(ROOT / "docs/architecture.md")
    )
    paths = [path for name in ("rlx", "envs", "scripts") for path in (ROOT / name).rglob("*")]
    existing_paths = tuple(path.as_posix() + "/" * path.is_dir() for path in [ROOT / "rlx", *paths])
    missing_paths = [
        suffix
        for suffix in documented_paths
        if not any(path.endswith(f"/{suffix}") for path in existing_paths)
    ]
    assert documented_paths
    assert missing_paths == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *DOC_PAGES], ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_script_and_config_paths_exist(page):
    paths = re.findall(
        r"\b(?:scripts|configs|tests)/[\w/-]+\.\w+", page.read_text(encoding="utf-8")
    )
    assert [path for path in paths if not (ROOT / path).exists()] == []
