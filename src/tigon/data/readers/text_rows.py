"""The rows of JSON, JSON Lines and text files, found by their byte offsets and parsed when read.

Files are scanned as Latin-1, in which a character is a byte. UTF-8 never uses an ASCII byte inside a longer
character, so quotes, brackets and line ends lie where they seem to, and a bad byte spoils only its own row.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import re
import shutil
import tempfile
import weakref
import zlib
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO

from xxhash import xxh3_64_intdigest

from tigon.data.readers.pandas_json import may_be_data_frame, rows_of_data_frame
from tigon.errors import TigonError
from tigon.runtime.files import MAX_ROW_BYTES, TOO_DEEP, Origin, parse_json

_BLOCK_BYTES = 2**20
_TOO_LARGE = f"larger than the limit of {MAX_ROW_BYTES >> 20} MiB. Split it, or move its media into files."
NOT_UTF8 = "not UTF-8 text. Save the file as UTF-8."
_SPACE = re.compile(r"[ \t\r\n]*")


class Span(NamedTuple):
    """The byte range of one row."""

    number: int  # Rows are numbered as in `Origin`.
    start: int
    stop: int


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, "zstd"))


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


class TextFile(ABC):
    """A text file of rows.

    Offsets count the bytes of its content in UTF-8. Where the file differs from that, a temporary copy holds
    it.
    """

    def __init__(self, path: Path) -> None:
        self.path = self._content = path
        self._first_byte = 0
        with self._open() as file:
            encoding = json.detect_encoding(file.read(4))
        if encoding == "utf-8-sig":
            self._first_byte = len(codecs.BOM_UTF8)
        elif encoding != "utf-8":
            with self._open() as file, self._copy("w", encoding="utf-8", newline="") as copy:
                shutil.copyfileobj(io.TextIOWrapper(file, encoding, newline=""), copy)

    @abstractmethod
    def _scan(self, file: TextIO) -> Iterator[Span]: ...

    @abstractmethod
    def _parse(self, text: str) -> object:
        """Parses the row that `text` starts with. The text may go on to where the next row starts."""

    def spans(self) -> Iterator[Span]:
        with self._open_as_latin1() as file:
            yield from self._scan(file)

    def allow_random_access(self) -> None:
        """Prepares for `read`, which cannot seek in a compressed file."""
        if self._content.suffix.lower() in _DECOMPRESSORS:
            with self._open() as file, self._copy("wb") as copy:
                shutil.copyfileobj(file, copy, _BLOCK_BYTES)
        with self._reading():
            self._size = self._content.stat().st_size

    def read(self, start: int, stop: int) -> object:
        if stop - start > MAX_ROW_BYTES:
            raise TigonError(f"the row is {_TOO_LARGE}")
        return self._parse(self._decode(self.read_bytes(start, stop)))

    def read_bytes(self, start: int, stop: int) -> bytes:
        # Opened for each row: threads share no position, and a folder of many files holds none open.
        with self._reading(), self._content.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != self._size:
                raise TigonError("the file has changed since it was opened. Start again.")
            return os.pread(file.fileno(), stop - start, start)

    def stream(self) -> Iterator[tuple[Origin, object]]:
        """A second reader follows the scan, so that a compressed file needs no copy."""
        with self._open() as file:
            position = 0
            for number, start, stop in self.spans():
                is_too_large = stop - start > MAX_ROW_BYTES
                for skipped in range(position, target := stop if is_too_large else start, _BLOCK_BYTES):
                    file.read(min(_BLOCK_BYTES, target - skipped))
                try:
                    if is_too_large:
                        raise TigonError(f"the row is {_TOO_LARGE}")
                    row = self._parse(self._decode(file.read(stop - start)))
                except TigonError as error:
                    row = error
                position = stop
                yield Origin(self.path, number), row

    @staticmethod
    def _decode(data: bytes) -> str:
        try:
            # Files that were joined with `cat` have a byte-order mark at each seam.
            return data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise TigonError(f"the row is {NOT_UTF8}") from error

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        opener = _DECOMPRESSORS.get(self._content.suffix.lower(), partial(Path.open, mode="rb"))
        with self._reading(), opener(self._content) as file:
            yield file

    @contextmanager
    def _open_as_latin1(self) -> Iterator[TextIO]:
        with self._open() as file:
            file.read(self._first_byte)
            yield io.TextIOWrapper(file, encoding="latin-1", newline="")

    @contextmanager
    def _copy(self, mode: str, **options: Any) -> Iterator[IO[Any]]:
        """A temporary file that takes the content's place, and lasts as long as this object."""
        with tempfile.NamedTemporaryFile(
            mode, prefix="tigon-", suffix=".rows", delete=False, **options
        ) as copy:
            weakref.finalize(self, Path(copy.name).unlink, missing_ok=True)
            try:
                yield copy
            except OSError as error:
                raise TigonError(
                    f"Cannot unpack {self.path} into {tempfile.gettempdir()}: {error.strerror or error}. "
                    "Check that the file is whole, and that TMPDIR has room."
                ) from error
        self._content = Path(copy.name)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            raise TigonError(f"{self.path} is {NOT_UTF8}") from error
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or error
            raise TigonError(f"Cannot read {self.path}: {cause}.") from error

    def _lines(self, file: TextIO) -> Iterator[Span]:
        """Yields the spans of the lines that are not blank."""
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
    """A text file in which each line is a document."""

    def _scan(self, file: TextIO) -> Iterator[Span]:
        return self._lines(file)

    def _parse(self, text: str) -> object:
        return {"text": text.partition("\n")[0].partition("\r")[0]}


class Json(TextFile):
    """A JSON file with an array, a row on each line, or indented rows one after another.

    Its content decides, since suffixes are often wrong.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._open_as_latin1() as file:
            head = file.read(_BLOCK_BYTES).lstrip()
        self._is_array = head.startswith("[")
        self._by_line = not self._is_array and not re.match(r"\{[ \t]*[\r\n]", head)
        if may_be_data_frame(head) and not (self._by_line and any(islice(self.spans(), 1, 2))):
            self._unpack_data_frame()

    def _unpack_data_frame(self) -> None:
        """Rewrites a file that pandas saved column by column, so that it has a row on each line."""
        with self._open() as file:
            document = self._decode(file.read())
        if (rows := rows_of_data_frame(document)) is not None:
            with self._copy("w") as copy:
                copy.writelines(json.dumps(row) + "\n" for row in rows)
            self._first_byte, self._by_line = 0, True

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


class IndexedText:
    """Gives random access to a text file's rows, for 8 bytes of index a row."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        file.allow_random_access()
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

    def digests(self) -> Iterator[int]:
        for start, stop in pairwise(self._offsets):
            stored = self._file.read_bytes(start, min(stop, start + MAX_ROW_BYTES))
            yield xxh3_64_intdigest(stored.rstrip(b", \t\r\n"))
