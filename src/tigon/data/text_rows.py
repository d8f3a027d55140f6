"""The rows of JSON, JSON Lines, CSV and text files, found by their byte offsets and parsed when read.

Files are scanned as Latin-1, in which a character is a byte. UTF-8 never uses an ASCII byte inside a longer
character, so quotes, brackets and line ends lie where they seem to, and a bad byte spoils only its own row.
"""

import codecs
import csv
import io
import json
import os
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TextIO

from tigon.data.files import MAX_ROW_BYTES, TOO_DEEP, Origin, parse_json, wide_encoding
from tigon.errors import TigonError

_BLOCK_BYTES = 2**20
_TOO_LARGE = f"larger than the limit of {MAX_ROW_BYTES >> 20} MiB. Split it, or move its media into files."
_NOT_UTF8 = "not UTF-8 text. Save the file as UTF-8."
_SPACE = re.compile(r"[ \t\r\n]*")


class Span(NamedTuple):
    number: int  # As in `Origin`.
    start: int
    stop: int


class TextFile(ABC):
    def __init__(self, path: Path) -> None:
        self.path = self._utf8_path = path
        with self._reading(), path.open("rb") as file:
            head = file.read(4)
            if encoding := wide_encoding(head):
                self._transcode(encoding)
            elif b"\0" in head:
                raise TigonError(f"{path} is {_NOT_UTF8}")
            self._first_byte = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
            self._size = self._utf8_path.stat().st_size

    @abstractmethod
    def _scan(self, file: TextIO) -> Iterator[Span]: ...

    @abstractmethod
    def _parse(self, text: str) -> object:
        """`text` starts with a row, and may go on to where the next one starts."""

    def spans(self) -> Iterator[Span]:
        with self._reading(), self._utf8_path.open("rb") as raw:
            raw.seek(self._first_byte)
            yield from self._scan(io.TextIOWrapper(raw, encoding="latin-1", newline=""))

    def read(self, start: int, stop: int) -> object:
        if stop - start > MAX_ROW_BYTES:
            raise TigonError(f"the row is {_TOO_LARGE}")
        # Opened for each row: threads share no position, and a folder of many files holds none open.
        with self._reading(), self._utf8_path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != self._size:
                raise TigonError("the file has changed since it was opened. Start again.")
            data = os.pread(file.fileno(), stop - start, start)
        try:
            # Files that were joined with `cat` have a byte-order mark at each seam.
            return self._parse(data.decode().removeprefix("\ufeff"))
        except UnicodeDecodeError as error:
            raise TigonError(f"the row is {_NOT_UTF8}") from error

    def stream(self) -> Iterator[tuple[Origin, object]]:
        for number, start, stop in self.spans():
            try:
                row = self.read(start, stop)
            except TigonError as error:
                row = error
            yield Origin(self.path, number), row

    def _transcode(self, encoding: str) -> None:
        self._copy = tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="")  # noqa: SIM115
        try:
            with self.path.open(encoding=encoding, newline="") as file:
                shutil.copyfileobj(file, self._copy)
        except UnicodeDecodeError as error:
            raise TigonError(f"{self.path} is not valid {encoding} text. Save it as UTF-8.") from error
        self._copy.flush()
        self._utf8_path = Path(self._copy.name)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TigonError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _lines(self, file: TextIO) -> Iterator[Span]:
        """Those that are not blank."""
        read_block, number, start = partial(file.readline, _BLOCK_BYTES), 1, self._first_byte
        following = read_block()
        while block := following:
            stop, blank, following = start + len(block), block.isspace(), read_block()
            # A long line comes in several blocks, which may even part "\r" from "\n".
            while following and block[-1] != "\n" and (block[-1] != "\r" or following == "\n"):
                block, following = following, read_block()
                stop, blank = stop + len(block), blank and block.isspace()
            if not blank:
                yield Span(number, start, stop)
            number, start = number + 1, stop


class PlainText(TextFile):
    """Each line is a document."""

    def _scan(self, file: TextIO) -> Iterator[Span]:
        return self._lines(file)

    def _parse(self, text: str) -> object:
        return {"text": text.partition("\n")[0].partition("\r")[0]}


class Json(TextFile):
    """An array, a row on each line, or indented rows one after another. Suffixes are often wrong."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._reading(), self._utf8_path.open(encoding="utf-8-sig", errors="replace") as file:
            head = file.read(_BLOCK_BYTES).lstrip()
        self._is_array = head.startswith("[")
        self._by_line = not self._is_array and not re.match(r"\{[ \t]*\n", head)

    def _parse(self, text: str) -> object:
        return parse_json(text.rstrip(), "the row", whole=self._by_line)

    def _scan(self, file: TextIO) -> Iterator[Span]:
        return self._lines(file) if self._by_line else self._values(file)

    def _values(self, file: TextIO) -> Iterator[Span]:
        cursor = _JsonCursor(file, self._first_byte, self.path)
        if self._is_array:
            cursor.take("[")
        number = 0
        while cursor.peek() not in ("", "]"):
            number += 1
            yield Span(number, *cursor.skip_value())
            if not cursor.take(",") and self._is_array and cursor.peek() not in ("", "]"):
                raise cursor.error("not valid JSON (a comma must follow each row).")
        if self._is_array and not cursor.take("]"):
            raise cursor.error("the file ends before its array does. Was it copied whole?")
        if cursor.peek():
            raise cursor.error("text follows the rows. Write one JSON array, or one object on each line.")


class _JsonCursor:
    """Steps over the values in a file, holding about one block of it."""

    # What is wrong within a string or a number can wait until its row is read.
    _decoder = json.JSONDecoder(strict=False, parse_int=str)

    def __init__(self, file: TextIO, offset: int, path: Path) -> None:
        self._file, self._offset, self._path = file, offset, path
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or none at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def skip_value(self) -> tuple[int, int]:
        while True:
            try:
                _, stop = self._decoder.raw_decode(self._text, self._at)
            except RecursionError as error:
                raise self.error(f"the row is {TOO_DEEP}.") from error
            except json.JSONDecodeError as error:
                # The block may end within a string, or within a word as long as "-Infinity".
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 10
                if cut_short and len(self._text) - self._at > MAX_ROW_BYTES:
                    raise self.error(f"the row is {_TOO_LARGE}") from error
                if not (cut_short and self._read_more()):
                    self._at = error.pos
                    raise self.error(f"not valid JSON ({error.msg.removesuffix(' at')}).") from error
                continue
            if stop < len(self._text) or not self._read_more():
                start, self._at = self._at, stop
                return self._offset + start, self._offset + stop

    def error(self, cause: str) -> TigonError:
        line = self._line + self._text.count("\n", 0, self._at)
        return TigonError(f"{self._path}, line {line} (byte {self._offset + self._at:,}): {cause}")

    def _read_more(self) -> bool:
        if more := self._file.read(max(_BLOCK_BYTES, len(self._text) - self._at)):
            self._line += self._text.count("\n", 0, self._at)
            self._text, self._offset, self._at = self._text[self._at :] + more, self._offset + self._at, 0
        return bool(more)


class Csv(TextFile):
    """The first line names the columns, and shows what separates them."""

    def _scan(self, file: TextIO) -> Iterator[Span]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        start = stop = self._first_byte
        read_line = partial(file.readline, MAX_ROW_BYTES + 1)
        number, header = 1, read_line()
        # Excel may put "sep=;" first.
        while header and (not header.strip(",;\t\r\n ") or header.startswith("sep=")):
            number, stop, header = number + 1, stop + len(header), read_line()
        self._read_header(header, number)
        start = stop = stop + len(header)

        def lines() -> Iterator[str]:
            nonlocal stop
            for line in iter(read_line, ""):
                stop += len(line)
                if stop - start > MAX_ROW_BYTES:
                    raise csv.Error(f"it is larger than the limit of {MAX_ROW_BYTES >> 20} MiB")
                yield line

        records, first = self._records(lines(), strict=True), number + 1
        try:
            for cells in records:
                if any(map(str.strip, cells)):
                    yield Span(first, start, stop)
                start, first = stop, number + records.line_num + 1
        except csv.Error as error:
            raise TigonError(
                f"{self.path}, line {first}: the row is not valid CSV ({error}). Check its quotes."
            ) from error

    def _read_header(self, line: str, number: int) -> None:
        try:
            header = line.encode("latin-1").decode()
        except UnicodeDecodeError as error:
            raise TigonError(f"{self.path} is {_NOT_UTF8}") from error
        delimiter = max(",;\t|", key=re.sub(r'"[^"]*"', "", header).count)
        # A space after the separator is part of the cell, unless the header has one too.
        self._records = partial(csv.reader, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header)
        self._columns = [name.strip() for name in next(self._records([header]), [])]
        for name, count in Counter(self._columns).items():
            if name and count > 1:
                raise TigonError(f"{self.path}, line {number}: two columns are named {name!r}. Rename one.")

    def _parse(self, text: str) -> object:
        cells = next(self._records(io.StringIO(text, newline=None)))
        if len(cells) < len(self._columns) or any(cells[len(self._columns) :]):
            raise TigonError(
                f"the row has {len(cells)} cell(s), but the first line names {len(self._columns)} column(s). "
                "Put the header first, and quotes around any cell that holds the separator."
            )
        return dict(zip(self._columns, cells, strict=False))


class IndexedText:
    """Random access for 8 bytes a row."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._offsets = array("q")
        # A row's number is its index plus a shift, which changes only after a blank or continued line.
        self._shift_starts, self._shifts = array("q"), array("q")
        shift = end = 0
        for index, (number, start, stop) in enumerate(file.spans()):
            self._offsets.append(start)
            end = stop
            if number - index != shift:
                shift = number - index
                self._shift_starts.append(index)
                self._shifts.append(shift)
        self._offsets.append(end)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def origin(self, index: int) -> Origin:
        return Origin(self._file.path, index + self._shifts[bisect_right(self._shift_starts, index) - 1])

    def row(self, index: int) -> object:
        return self._file.read(self._offsets[index], self._offsets[index + 1])

    def sizes(self) -> Iterator[int]:
        return (stop - start for start, stop in pairwise(self._offsets))
