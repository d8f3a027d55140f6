"""Hides the values of `reward_kwargs` in text that a reward function has produced."""

import json
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus

from tigon.config.secrets import HIDDEN

_KEY_LENGTH = 8  # Shorter text is hidden only as a whole word, or it would garble the words around it.
_URL_PASSWORD = re.compile(r"://[^/\s:]*:([^/\s]+)@")


class Redactor:
    """Masks every string among a reward's arguments, since any of them may be a key or a password."""

    def __init__(self, options: Mapping[str, object]) -> None:
        forms = {form for text in _strings(options) for part in _parts(text) for form in _spellings(part)}
        patterns = [
            re.escape(form) if len(form) >= _KEY_LENGTH else rf"(?<!\w){re.escape(form)}(?!\w)"
            for form in sorted(forms, key=len, reverse=True)
            if re.search(r"\w", form)
        ]
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    @property
    def has_secrets(self) -> bool:
        return self._pattern is not None

    def hide(self, text: str) -> str:
        return self._pattern.sub(HIDDEN, text) if self._pattern else text


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _parts(text: str) -> list[str]:
    """Returns the text and the pieces that an error may quote alone, such as the key in a URL."""
    keys = [
        word
        for word in re.findall(rf"[\w-]{{{_KEY_LENGTH},}}", text)
        if not word.islower() or not word.isalpha()
    ]
    return [text, *map(str.strip, text.splitlines()), *keys, *_URL_PASSWORD.findall(text)]


def _spellings(text: str) -> set[str]:
    data = text.encode(errors="backslashreplace")
    escaped = {repr(text)[1:-1], repr(data)[2:-1], json.dumps(text)[1:-1]}
    return {text, quote(data), quote_plus(data)} | escaped
