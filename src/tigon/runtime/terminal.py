"""Escapes text from a dataset, so that printing it cannot control the terminal."""

import re

# These are the control characters other than tab and newline, and the bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Returns `text` with each control character spelled as its escape, such as \\x1b."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
