"""Passes structs to csrc/plan as JSON, so that their fields are matched by name.

Each struct is a NamedTuple here. csrc/plan refuses one with a missing or an unknown field, and so does a
NamedTuple that is built from the fields of a result.
"""

import json
import operator
from collections.abc import Iterable
from enum import Enum
from typing import Any, TypeVar

Member = TypeVar("Member", bound=Enum)

# This is faster than `encode`, for values that hold no NamedTuple or enum. It takes numpy's integers too.
encode_plain = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=operator.index).encode


def encode(value: object) -> str:
    """Returns JSON in which NamedTuples are objects, and enums are their members' names in lower case."""
    return encode_plain(_as_plain(value))


def integer_template(names: Iterable[str]) -> str:
    """Returns a `%` template for an object of integers. It is the fastest way to encode one."""
    return "{" + ",".join(f'"{name}":%d' for name in names) + "}"


def members_by_name(enum: type[Member]) -> dict[str, Member]:
    """Returns an enum's members under the names that csrc/plan gives them."""
    return {_name(member): member for member in enum}


def _name(member: Enum) -> str:
    return member.name.lower()


def _as_plain(value: Any) -> object:
    if isinstance(value, Enum):
        return _name(value)
    if isinstance(value, tuple):
        value = value._asdict()  # type: ignore[attr-defined]
    if isinstance(value, dict):
        return {name: _as_plain(field) for name, field in value.items()}
    return list(map(_as_plain, value)) if isinstance(value, list) else value
