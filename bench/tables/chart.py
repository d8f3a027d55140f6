"""The bar chart of docs/benchmarks.md. It is written as plain SVG, so its text depends on no library."""

from collections.abc import Iterator, Mapping

from tables.markdown import rounded
from tables.runs import find
from tables.training import HEADLINE, NAMES, as_defined

_PANEL_WIDTH, _PANEL_HEIGHT = 450, 170
_LABEL_WIDTH, _LONGEST_BAR, _ROW_HEIGHT = 125, 250, 20
_COLOURS = {"Tigon": "#d9730d", "Limit": "#dddddd"}


def speed_svg() -> str:
    """Draws one panel for each headline workload, with every peer and the limit."""
    width, height = 2 * _PANEL_WIDTH, -(-len(HEADLINE) // 2) * _PANEL_HEIGHT
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
    ]
    for index, workload in enumerate(HEADLINE):
        results = sorted(as_defined(workload), key=lambda result: -result["tokens_per_second"])
        bars = {NAMES.get(r["system"], r["system"]): r["tokens_per_second"] for r in results}
        ours = find(results, system="tigon")
        limit = ours["tokens_per_second"] / ours["share_of_limit"]
        lines.append(f'<g transform="translate({index % 2 * _PANEL_WIDTH} {index // 2 * _PANEL_HEIGHT})">')
        lines += _panel(f"{workload}, tokens/s", {"Limit": limit} | bars)
        lines.append("</g>")
    return "\n".join([*lines, "</svg>\n"])


def _panel(title: str, bars: Mapping[str, float]) -> Iterator[str]:
    yield f'<text x="{_LABEL_WIDTH}" y="20" font-size="14" font-weight="bold">{title}</text>'
    for row, (name, value) in enumerate(bars.items()):
        top, length = 30 + row * _ROW_HEIGHT, round(_LONGEST_BAR * value / max(bars.values()))
        colour = _COLOURS.get(name, "#7f8c99")
        yield f'<text x="{_LABEL_WIDTH - 6}" y="{top + 12}" text-anchor="end">{name}</text>'
        yield f'<rect x="{_LABEL_WIDTH}" y="{top}" width="{length}" height="16" fill="{colour}"/>'
        yield f'<text x="{_LABEL_WIDTH + length + 4}" y="{top + 12}">{rounded(value)}</text>'
