"""What to tell the user about a key that is not known. A suggestion never changes what the key asks for."""

import difflib
import inspect
import re
from collections.abc import Collection

from tigon.config.dialects.rules import OFF, Dialect, Renamed, parameters_of
from tigon.config.dialects.translation import DIALECTS


def unknown_key_problem(key: str, value: object, dialect: Dialect, own_keys: Collection[str]) -> str | None:
    """Returns the message for a key that `dialect` lacks, or None if the key plainly asks for nothing."""
    # `tigon export` has a dialect of its own, in which training's arguments are simply unknown.
    others = DIALECTS if dialect in DIALECTS else ()
    other = next((other for other in others if other is not dialect and key in other.arguments), None)
    intended = None if other else _spelling_of(key, dialect.arguments.union(own_keys))
    # `false` alone does not show that a key asks for nothing: `freeze_vit: false` trains the tower.
    is_off = value is None or (key.startswith(("use_", "enable_")) and str(value).lower() in OFF)
    if is_off and intended not in own_keys:
        return None
    if intended:
        return f"unknown key {key!r}. Did you mean {intended}?"
    if other is None:
        return f"unknown key {key!r}. docs/config.md lists the keys."
    return (
        f"{key} is an argument of {other.name}, but these settings are read as {dialect.name}'s. "
        f"{_meaning(key, other)}"
    )


def _meaning(argument: str, dialect: Dialect) -> str:
    if isinstance(rule := dialect.rules.get(argument), Renamed):
        return f"Tigon's key is {rule.key}."
    for conversion in dialect.conversions:
        if argument in parameters_of(conversion):
            return f"In {dialect.name}'s arguments: {' '.join((inspect.getdoc(conversion) or '').split())}"
    return "docs/arguments.md says what becomes of it."


def _spelling_of(key: str, known: Collection[str]) -> str | None:
    """Finds the key of which this is a misspelling. One that differs by a whole word means something else."""
    every_key = {*known, *(name for dialect in DIALECTS for name in dialect.arguments)}
    vocabulary = {word for name in every_key for word in _words(name)}

    def is_misspelled(typed: str, word: str) -> bool:
        if typed.removesuffix("s") == word.removesuffix("s"):
            return True
        is_close = difflib.SequenceMatcher(None, typed, word).ratio() >= 0.7
        return is_close and typed not in vocabulary and re.sub(r"\D", "", typed) == re.sub(r"\D", "", word)

    typed = _words(key)
    for candidate in difflib.get_close_matches(key.lower(), sorted(known), n=5, cutoff=0.7):
        words = _words(candidate)
        if "".join(typed) == "".join(words) or (
            len(typed) == len(words) and all(map(is_misspelled, typed, words))
        ):
            return candidate
    return None


def _words(key: str) -> list[str]:
    return re.split(r"[-_ ]", key.lower())
