"""The manual's Python blocks execute, its relative links resolve, and its index lists every page."""

import re
import sys
from types import ModuleType

import pytest

from tests.manual import ROOT, extract_python

INDEX = ROOT / "docs/README.md"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def extract_anchors(page):
    """Return the ids that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)$", read_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def extract_links(page):
    """Yield the target file and the anchor, which may be empty, of each relative link."""
    prose = re.sub(r"`[^`\n]*`", "", read_prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield ((page.parent / path).resolve() if path else page), anchor


@pytest.mark.parametrize("page", [page for page in PAGES if extract_python(page)], ids=get_page_id)
def test_page_python_blocks_execute_and_their_tests_pass(page, monkeypatch):
    module = ModuleType("service")  # so that a block's `from service import app` gets the page's own app
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(extract_python(page), str(page), "exec"), vars(module))
    for name, function in vars(module).items():
        if name.startswith("test_"):
            function()


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_page_links_resolve_to_files_and_headings(page):
    broken_links = [
        f"{target}#{anchor}"
        for target, anchor in extract_links(page)
        if not target.exists() or (anchor and anchor not in extract_anchors(target))
    ]
    assert broken_links == []


def test_index_links_to_every_page():
    linked_pages = {target for target, _ in extract_links(INDEX)}
    assert set(ROOT.glob("docs/**/*.md")) - linked_pages == {INDEX}
