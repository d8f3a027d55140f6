"""Shows users' text on a terminal without letting it act there."""

import re

# The control characters but for tab and newline, and those that reverse the direction of writing.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with each control character spelled as its escape, such as \\x1b."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
