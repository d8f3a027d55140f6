"""Formats figures and tables as Markdown."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Lays out a table whose first `text_columns` are aligned left, and the rest right."""
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    first, *rest = ("|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (header, *rows))
    return "\n".join([first, rule, *rest])


def cell(value: float | None, form: str) -> str:
    """Formats a figure, and leaves the cell empty if it was not measured."""
    return "" if value is None else format(value, form)


def rounded(value: float | None) -> str:
    """Formats a figure to three significant digits, or to the nearest hundred from 100,000 on."""
    if value is None:
        return ""
    if value < 100:
        return f"{value:.1f}" if value >= 10 else f"{value:.2f}"
    return f"{round(value, -2 if value >= 10_000 else -1 if value >= 1_000 else 0):,.0f}"


def bold(text: str) -> str:
    return text and f"**{text}**"
