"""Prints text as it is, and escapes a dataset's so that it cannot control the terminal."""

import re
import sys

from rich.console import Console

# These are the control characters other than tab and newline, and the bidirectional overrides.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Returns `text` with each control character spelled as its escape, such as \\x1b."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


def plain_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    """Returns a console that prints paths and dataset names as they are, never wrapped or read as markup.

    A notebook gets plain lines. Its kernel asks for colour, but it cannot move a cursor as a terminal does.
    """
    return Console(
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=True,
        force_jupyter=False,
        force_terminal=False if in_notebook() else None,
        stderr=stderr,
        quiet=quiet,
    )
