"""Reads text and JSON files in any Unicode encoding, with errors that say where the problem is."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tigon.errors import TigonError

MAX_ROW_BYTES = 64 * 2**20
MAX_NESTING = 64
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"

CACHE_DESCRIPTION = "tigon.json"  # This file marks a folder as Tigon's token cache.
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a row came from. Rows count from 1; in a file of lines the number is the line's."""

    file: Path
    row: int

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}"


def expand_home(path: str | Path) -> Path:
    """Expands `~` as a shell does. An unknown `~name` stays as it is, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def format_suffix(path: Path) -> str:
    """Returns the suffix that tells a file's format, such as ".jsonl" for rows.jsonl.gz."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


def read_text(path: Path) -> str:
    """Reads a file in UTF-8, UTF-16 or UTF-32."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TigonError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error
    except OSError as error:
        raise TigonError(f"Cannot read {path}: {error.strerror}.") from error


def is_unicode(text: str) -> bool:
    """Returns whether `text` is free of lone surrogates, which Python allows and UTF-8 does not."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def read_json_object(path: Path) -> dict[str, object]:
    """Reads a file that holds one JSON object."""
    text = read_text(path)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise TigonError(f"{path}, {place}: not valid JSON ({error.msg}).") from error
    except (RecursionError, ValueError) as error:
        raise TigonError(f"{path} cannot be read as JSON ({error}).") from error
    if not isinstance(document, dict):
        raise TigonError(f"{path} must hold one JSON object, {{...}}.")
    return document


def read_cache_description(folder: Path) -> dict[str, Any] | None:
    """The content of a token cache's `tigon.json`. LLaMA-Factory's caches have none."""
    return read_json_object(path) if (path := folder / CACHE_DESCRIPTION).is_file() else None


# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))


def parse_json(text: str, name: str, *, whole: bool = True) -> object:
    """Parses `text`, which errors call `name`. Unless `whole`, anything may follow the value."""
    try:
        value = _DECODER.decode(text) if whole else _DECODER.raw_decode(text)[0]
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        place = f"character {error.pos + 1}: {text[max(0, error.pos - 20) : error.pos + 1]!r}"
        raise TigonError(f"{name} is not valid JSON ({cause} at {place}).") from error
    except RecursionError as error:
        raise TigonError(f"{name} is {TOO_DEEP}.") from error
    except ValueError as error:
        raise TigonError(f"{name} cannot be read as JSON ({error}).") from error
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value):
        raise TigonError(f"{name} is {TOO_DEEP}.")
    return value


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True
