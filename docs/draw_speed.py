"""Draws speed.svg from the tables in benchmarks.md: python docs/draw_speed.py"""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

DOCS = Path(__file__).parent
PANELS = {
    "`moe-full`": "moe-full, tokens/s",
    "`moe-lora`": "moe-lora, tokens/s",
    "`vl-dense`": "vl-dense, tokens/s",
    "`llama-1b`": "llama-1b, tokens/s",
    "8,192 tokens": "Experts at 8,192 tokens, ms (less is better)",
    "32,768 tokens": "Experts at 32,768 tokens, ms (less is better)",
}
COLOURS = {"Tigon": "#d9730d", "Limit": "#dddddd", "Six bare products": "#dddddd"}


def figures(row_name: str) -> dict[str, str]:
    """That row of the first table in which it is set beside the peers."""
    for table in (DOCS / "benchmarks.md").read_text().split("\n\n"):
        header, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in rows if "Liger" in header else ():
            if row[0] == row_name:
                return {
                    name: cell.split()[0].strip("*") for name, cell in zip(header[1:6], row[1:], strict=False)
                }
    raise LookupError(f"benchmarks.md has no row {row_name}")


def main() -> None:
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tigon", "font.size": 9})
    figure = Figure(figsize=(9, 5), layout="constrained")
    for axes, (row_name, title) in zip(figure.subplots(3, 2).flat, PANELS.items(), strict=True):
        cells = {name: text for name, text in figures(row_name).items() if "portable" not in name}
        values = [float(text.replace(",", "")) for text in cells.values()]
        bars = axes.barh(list(cells), values, color=[COLOURS.get(name, "#7f8c99") for name in cells])
        axes.bar_label(bars, list(cells.values()), padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.18 * max(values)), frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
