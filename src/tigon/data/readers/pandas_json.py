"""The rows of a JSON file that holds one object, as `DataFrame.to_json` writes it unless told otherwise."""

import re
from typing import Any

from tigon.errors import TigonError
from tigon.runtime.files import parse_json

_OBJECT_OF_OBJECTS = re.compile(r'\{\s*"(?:[^"\\]|\\.)*"\s*:\s*\{')
_SPLIT_OR_TABLE = re.compile(r'\{\s*"(columns|schema)"\s*:')
_SECOND_VALUE = re.compile(r"[\r\n]\{")


def may_be_data_frame(head: str) -> bool:
    """Whether a file that starts so is worth reading whole. A file of several values is not."""
    return bool(_OBJECT_OF_OBJECTS.match(head) or _SPLIT_OR_TABLE.match(head)) and not _SECOND_VALUE.search(
        head
    )


def rows_of_data_frame(text: str) -> list[Any] | None:
    """The rows under pandas' `orient` of columns, index, split or table, or None for any other document."""
    try:
        frame: Any = parse_json(text, "the file")
    except TigonError:
        return None
    if "schema" in frame and isinstance(frame.get("data"), list):
        return list(frame["data"])
    if isinstance(frame.get("columns"), list) and isinstance(frame.get("data"), list):
        if not all(isinstance(row, list) and len(row) == len(frame["columns"]) for row in frame["data"]):
            return None
        return [dict(zip(map(str, frame["columns"]), row, strict=True)) for row in frame["data"]]
    parts = list(frame.values())
    if not all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return None
    if all(label.isdecimal() for label in frame):
        return parts
    if parts[0].keys() & {"role", "content", "from", "value"}:  # It is one row, whose values are messages.
        return None
    return [{name: column[label] for name, column in frame.items()} for label in parts[0]]
