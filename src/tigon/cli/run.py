"""`tigon run`: starts another trainer's command with Tigon activated."""

from typing import Annotated

import typer

from tigon.hosts.launch import launch


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- COMMAND", help="The trainer's command, exactly as it is without Tigon."),
    ],
) -> None:
    """Start another trainer, so that its Liger switch selects Tigon on every rank.

    Example: tigon run -- llamafactory-cli train sft.yaml
    """
    raise typer.Exit(launch(command))
