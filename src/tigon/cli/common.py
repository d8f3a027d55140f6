"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path, typer.Argument(help="A YAML config, which uses LLaMA-Factory's keys, or the name of a recipe.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="KEY=VALUE", help="Config keys to override. Each may also be given as --key value."
    ),
]
