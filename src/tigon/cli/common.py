"""The arguments and the console that several commands share."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

ConfigFile = Annotated[
    Path, typer.Argument(help="A YAML config, which uses LLaMA-Factory's keys, or the name of a recipe.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="KEY=VALUE", help="Config keys to override. Each may also be given as --key value."
    ),
]


def plain_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    """Returns a console that prints paths and dataset names as they are, never wrapped or read as markup."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr, quiet=quiet)
