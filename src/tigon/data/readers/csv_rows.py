"""The rows of CSV and TSV files."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from tigon.data.readers.text_rows import NOT_UTF8, Span, TextFile
from tigon.errors import TigonError
from tigon.runtime.files import MAX_ROW_BYTES, format_suffix

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_HEAD_BYTES = 2**24  # A file's first lines, up to this size, show whether it quotes its cells.
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


class _Header(NamedTuple):
    line: int  # Lines count from 0 here.
    delimiter: str
    skips_spaces: bool
    names: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))


class Csv(TextFile):
    """A CSV or TSV file.

    Its header names the columns and shows the separator, and a title may stand above it.
    """

    def __init__(self, path: Path, column_names: Collection[str]) -> None:
        """`column_names` are those by which a header is told from a title."""
        super().__init__(path)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        with self._open_as_latin1() as file:
            head = io.StringIO(file.read(_HEAD_BYTES), newline="").readlines()
            head = head[:-1] if len(head) > 1 and file.read(1) else head  # The last line may be cut short.
        self._header = header = self._find_header(head, {name.lower() for name in column_names})
        for name, count in Counter(header.names).items():
            if name and count > 1:
                raise TigonError(
                    f"{path}, line {header.line + 1}: two columns are named {name!r}. Rename one."
                )
        is_plain = header.delimiter == "\t" and _is_unquoted(head[header.line + 1 :], len(header.names))
        self._records = partial(
            csv.reader,
            delimiter=header.delimiter,
            skipinitialspace=header.skips_spaces,
            quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        )

    def _find_header(self, head: list[str], known: set[str]) -> _Header:
        """The line that names the most known columns, unless a line above it is as full as a row."""
        lines = [self._as_header(*each) for each in enumerate(head[:_MOST_TITLE_LINES])]
        # Excel may put "sep=;" first.
        if not (lines := [line for line in lines if line.filled and not line.names[0].startswith("sep=")]):
            return _Header(0, ",", False, [])
        best = max(lines, key=lambda line: len(known.intersection(map(str.lower, line.names))))
        above = (line for line in lines if line.line < best.line and line.delimiter == best.delimiter)
        return next((line for line in above if line.filled >= best.filled > 1), best)

    def _as_header(self, number: int, line: str) -> _Header:
        text = line.encode("latin-1").decode(errors="replace")
        try:
            dialect = csv.Sniffer().sniff(text[:4096].replace('"', "").rstrip("\r\n"), _DELIMITERS)
        except csv.Error:  # A single column has no separator.
            dialect = csv.excel_tab if format_suffix(self.path) == ".tsv" else csv.excel
        # A space after the separator is part of the cell, unless the header has one too.
        names = next(csv.reader([text], delimiter=dialect.delimiter, skipinitialspace=True), [])
        return _Header(number, dialect.delimiter, dialect.skipinitialspace, [name.strip() for name in names])

    def _scan(self, file: TextIO) -> Iterator[Span]:
        if any("\ufffd" in name for name in self._header.names):
            raise TigonError(f"{self.path} is {NOT_UTF8}")
        remaining = iter(partial(file.readline, MAX_ROW_BYTES + 1), "")
        above = self._header.line + 1
        start = stop = self._first_byte + sum(map(len, islice(remaining, above)))
        lines: list[str] = []  # The lines of the current row.

        def counted() -> Iterator[str]:
            nonlocal stop
            for line in remaining:
                stop += len(line)
                if stop - start > MAX_ROW_BYTES:
                    raise csv.Error(f"it is larger than the limit of {MAX_ROW_BYTES >> 20} MiB")
                lines.append(line)
                yield line

        records, first = self._records(counted(), strict=True), above + 1
        try:
            for cells in records:
                if len(lines) > 1 and self._may_be_several_rows(lines):
                    raise csv.Error("a quote joins lines that each look like a whole row")
                if any(map(str.strip, cells)):
                    yield Span(first, start, stop)
                start, first = stop, first + len(lines)
                lines.clear()
        except csv.Error as error:
            raise TigonError(
                f"{self.path}, line {first}: the row is not valid CSV ({error}). Check its quotes."
            ) from error

    def _may_be_several_rows(self, lines: list[str]) -> bool:
        return self._header.delimiter == "\t" and _is_unquoted(lines, len(self._header.names))

    def _parse(self, text: str) -> object:
        cells, names = next(self._records(io.StringIO(text, newline=None))), self._header.names
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise TigonError(
                f"the row has {len(cells)} cell(s), but the header names {len(names)} column(s). "
                "Put quotes around any cell that holds the separator."
            )
        # Several columns may lack a name, and none may hide another's cell.
        keys = (name or f"Unnamed: {place}" for place, name in enumerate(names))
        return {key: cell for key, name, cell in zip(keys, names, cells, strict=False) if name or cell}


def _is_unquoted(lines: list[str], columns: int) -> bool:
    """Whether each line is a whole row, and some cell has a quote that no CSV writer would have left so.

    Many programs write TSV by joining cells with tabs. A quote is then text, and must not join lines.
    """
    has_bare_quote = False
    for line in lines:
        if not line.strip():
            continue
        cells = line.rstrip("\r\n").split("\t")
        if columns < 2 or len(cells) != columns or (not cells[0] and cells[-1].endswith('"')):
            return False
        has_bare_quote |= any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    return has_bare_quote
