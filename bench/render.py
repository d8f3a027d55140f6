"""Draws the docs' tables and chart from bench/results: python bench/render.py [--check] [PAGE ...]"""

import argparse
import importlib
import re
import sys
from pathlib import Path

from tables.chart import speed_svg

REPOSITORY = Path(__file__).parents[1]
_BLOCK = re.compile(r"^<!-- table: (\w+)\.(\w+) -->\n.*?^<!-- /table -->$", re.MULTILINE | re.DOTALL)


def render_page(text: str) -> str:
    """Fills each `<!-- table: MODULE.FUNCTION -->` block from that function of bench/tables."""

    def fill(block: re.Match[str]) -> str:
        module, function = block.groups()
        table = getattr(importlib.import_module(f"tables.{module}"), function)()
        return f"<!-- table: {module}.{function} -->\n\n{table}\n\n<!-- /table -->"

    return _BLOCK.sub(fill, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, help="by default README.md, docs/ and the chart")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")
    arguments = parser.parse_args()
    pages = arguments.pages or [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]
    rendered = {page: render_page(page.read_text(encoding="utf-8")) for page in pages}
    if not arguments.pages:
        rendered[REPOSITORY / "docs/speed.svg"] = speed_svg()
    stale = [path for path, text in rendered.items() if path.read_text(encoding="utf-8") != text]
    if arguments.check and stale:
        sys.exit(f"Out of date: {', '.join(map(str, stale))}. Run `python bench/render.py`.")
    for path in stale:
        path.write_text(rendered[path], encoding="utf-8")
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
