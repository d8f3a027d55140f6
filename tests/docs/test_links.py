"""Every relative link in the manual leads to a file, and every anchor to a heading."""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from write_config import anchor

REPOSITORY = Path(__file__).parents[2]
PAGES = sorted(page for pattern in ("*.md", "docs/*.md", "bench/*.md") for page in REPOSITORY.glob(pattern))


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def links(page: Path) -> list[str]:
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def broken_links(page: Path) -> Iterator[str]:
    for link in links(page):
        name, _, fragment = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (fragment and fragment not in anchors(target)):
            yield link


def anchors(page: Path) -> set[str]:
    return set(map(anchor, re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## `auto` in a run\n[a](#auto-in-a-run) [b](page.md#gone) [c](gone.md) `[d](code.md)`")
    assert list(broken_links(page)) == ["page.md#gone", "gone.md"]


def test_the_readme_lists_every_page():
    pages = {f"docs/{page.name}" for page in REPOSITORY.glob("docs/*.md")}
    assert pages - set(links(REPOSITORY / "README.md")) == set()
