"""`tigon run`."""

from typing import Annotated

import typer

from tigon.hosts.launch import launch


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="As you would type it without Tigon.")
    ],
) -> None:
    """Start another trainer, so that its Liger switches select Tigon in every rank."""
    raise typer.Exit(launch(command))
