"""Checked access to the values in a row. `name` is what a message calls the value."""

import ast
import json
import reprlib
from collections.abc import Mapping
from decimal import Decimal

from tigon.errors import TigonError
from tigon.runtime.files import is_unicode, parse_json

Row = Mapping[str, object]


def is_given(value: object) -> bool:
    """Whether a cell is filled. Tables write a missing value as null, as blank text or as NaN."""
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    if isinstance(value, list | dict | tuple):
        return bool(value)
    return value is not None and value == value


def keys_of(row: Row) -> str:
    return ", ".join(map(reprlib.repr, list(row)[:20])) or "none"


def wrong(name: str, expected: str, value: object) -> TigonError:
    return TigonError(f"{name} must be {expected}, not {reprlib.repr(value)}.")


def required(row: Row, key: str, name: str = "the row") -> object:
    if key not in row:
        raise TigonError(f"{name} has no `{key}`; its keys are {keys_of(row)}.")
    return row[key]


def as_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise wrong(name, "a string", value)
    if not value.isascii() and not is_unicode(value):
        raise TigonError(f"{name} holds half of a surrogate pair (such as \\ud83d alone). Remove it.")
    return value


def as_written(value: object, name: str) -> str:
    """Returns text as it is, and a number or a boolean as JSON writes it, since answers are often stored as
    those.
    """
    if isinstance(value, int | float | Decimal) and is_given(value):
        return str(value) if isinstance(value, Decimal) else json.dumps(value)
    return as_text(value, name)


def optional_text(row: Row, key: str | None) -> str:
    value = row.get(key) if key else None
    return "" if value is None else as_text(value, f"`{key}`")


def as_list(value: object, name: str, expected: str = "a list") -> list[object]:
    if not isinstance(value := unpacked(value, name), list):
        raise wrong(name, expected, value)
    return value


def as_object(value: object, name: str) -> dict[str, object]:
    if not isinstance(value := unpacked(value, name), dict):
        raise wrong(name, "a JSON object", value)
    return value


def unpacked(value: object, name: str) -> object:
    """Parses a list or an object that is stored as text.

    CSV cells and many Parquet columns hold them as JSON or, from pandas, as Python literals.
    """
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return parse_json(value, name)
    except TigonError as error:
        try:
            # An array of NumPy has a line break where a list has a comma. No quoted text holds a raw one.
            return ast.literal_eval(value.strip().replace("}\n {", "}, {").replace("'\n '", "', '"))
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise error from None
