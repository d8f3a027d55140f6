"""Text, JSON and JSON Lines files, however an editor saved them."""

import codecs
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from tigon.errors import TigonError

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_ENCODING_OF_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a row came from. Rows count from 1; in JSON Lines the number is the line's."""

    file: Path
    row: int

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}"


def expand_home(path: str | Path) -> Path:
    """As in a shell, `~name` stays as it is unless there is such a user. `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, or of a UTF-16 or UTF-32 file with a byte-order mark."""
    try:
        with path.open("rb") as raw:
            head = raw.read(4)
        marked = (name for mark, name in _ENCODING_OF_MARK.items() if head.startswith(mark))
        # Decoding runs a block ahead of the lines, so bad bytes are let through and found by line.
        with path.open(encoding=next(marked, "utf-8-sig"), errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                if "\0" in line or not is_unicode(line):
                    raise TigonError(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8.")
                yield line
    except UnicodeDecodeError as error:
        raise TigonError(f"{path} is not valid {error.encoding} text. Save it as UTF-8.") from error
    except OSError as error:
        raise TigonError(f"Cannot read {path}: {error.strerror}.") from error


def is_unicode(text: str) -> bool:
    """Whether `text` is free of lone surrogates, which Python's strings allow and UTF-8 does not."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_json_object(path: Path) -> dict[str, object]:
    document = _parse("".join(read_lines(path)), path)
    if not isinstance(document, dict):
        raise TigonError(f"{path} must hold one JSON object, {{...}}.")
    return document


def read_rows(path: Path) -> Iterator[tuple[Origin, object]]:
    """The rows of a JSON array or of JSON Lines. The content decides which, as suffixes are often wrong."""
    lines = enumerate(read_lines(path), start=1)
    filled = ((number, line) for number, line in lines if line.strip())
    first = next(filled, None)
    if first is None:
        return
    first_number, first_line = first
    if first_line.lstrip().startswith("["):
        rows = _parse(first_line + "".join(line for _, line in lines), path, first_number)
        assert isinstance(rows, list)
        for number, row in enumerate(rows, start=1):
            yield Origin(path, number), row
    else:
        advice = " A dataset is a JSON array of rows, or one whole row on each line."
        for number, line in chain([first], filled):
            yield Origin(path, number), _parse(line.rstrip(), path, number, advice)


def _parse(text: str, path: Path, first_line: int = 1, advice: str = "") -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise TigonError(f"{path}, {place}: not valid JSON ({error.msg}).{advice}") from error
    except (RecursionError, ValueError) as error:
        raise TigonError(f"{path}, line {first_line}: cannot be read as JSON ({error}).") from error
